"""The dashboard's pages.

To add some, write a module here whose functions have `@page`, import it below, and give each a template that extends
`base.html`. `ui.html` has the macros for statuses, times, tables and plots.
"""

from actorflow.web._pages import cluster, runs, serve, trials
from actorflow.web._render import routes

__all__ = ["cluster", "routes", "runs", "serve", "trials"]

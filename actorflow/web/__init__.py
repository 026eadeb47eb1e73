"""actorflow in an aiohttp application: its node, and a sub-application with the dashboard and the JSON API."""

from actorflow.web._app import dashboard, setup

__all__ = ["dashboard", "setup"]

"""The workflows that the JSON API can start: those of this process."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from actorflow.workflow import _registry
from actorflow.workflow._definition import Workflow


def registered() -> dict[str, Workflow[..., Any]]:
    """This process's workflows by name, or as MODULE:NAME where several have one name."""
    by_name: dict[str, list[Workflow[..., Any]]] = {}
    for workflow in list(_registry.defined.values()):
        # Our own, such as Tune's, trust their arguments.
        if isinstance(workflow, Workflow) and not workflow.__module__.startswith("actorflow."):
            by_name.setdefault(workflow.name, []).append(workflow)
    return {
        name if len(same) == 1 else f"{workflow.__module__}:{workflow.__qualname__}": workflow
        for name, same in by_name.items()
        for workflow in same
    }


def named(name: str) -> Workflow[..., Any]:
    if name not in (known := registered()):
        have = f"it has {', '.join(sorted(known)[:50])}" if known else "start the dashboard with `--app MODULE`"
        raise web.HTTPNotFound(text=f"this process has no workflow named {name!r}; {have}")
    return known[name]

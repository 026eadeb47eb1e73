"""The pages of nodes, actors, queues and schedules."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from contextlib import suppress
from typing import Any

from aiohttp import web

from actorflow._api import context
from actorflow._cluster import survey
from actorflow._cluster.links import Links
from actorflow._node.node import LocalNode
from actorflow._store.queries import overview
from actorflow._store.records import NodeRow
from actorflow.exceptions import NodeDiedError
from actorflow.web._render import page, read
from actorflow.workflow._bridge import on_node
from actorflow.workflow._schedule import Schedule

MOST_ACTORS = 500
MOST_COUNTED = 10_000
_PATIENCE = 2.0


async def _reserved_by(node: LocalNode, row: NodeRow) -> Counter[str] | None:
    """What a node has reserved on its own machine. None if it cannot be asked, as another application cannot."""
    views = [context.describe_node(node)] if row.id == node.node_id else []
    if row.role == "context" and not views:
        with suppress(NodeDiedError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                views = await (await node.part(Links).to(row.id, row)).ask(context._nodes)
    own = (view for view in views if len(views) == 1 or view["NodeID"] == row.details.get("manager"))
    return next((Counter(view["Resources"]) - Counter(view["Available"]) for view in own), None)


async def _reserved(node: LocalNode, live: list[NodeRow]) -> dict[str, Counter[str]]:
    """By node id. A manager's are those of its code contexts together."""
    found = {row.id: Counter[str]() for row in live if row.role in ("manager", "server")}
    for row, amounts in zip(live, await asyncio.gather(*(_reserved_by(node, row) for row in live)), strict=True):
        if amounts is not None:
            found[row.id] = amounts
            found.get(row.details.get("manager", ""), Counter[str]()).update(amounts)
    return found


@page("nodes", "nodes.html", nav="Nodes", place=90)
async def nodes(request: web.Request) -> dict[str, Any]:
    live = await on_node(survey.live_nodes)
    loaded: dict[str, int] = await read({}, overview.loaded_runs, [node.id for node in live])
    return {"nodes": live, "loaded": loaded, "reserved": await on_node(_reserved, live)}


@page("actors", "actors.html", nav="Actors", place=20)
async def actors(request: web.Request) -> dict[str, Any]:
    found, durable = await on_node(survey.actors), await on_node(survey.durable_classes, MOST_COUNTED)
    return {"actors": found[:MOST_ACTORS], "total": len(found), "durable": durable, "most": MOST_COUNTED}


@page("queues", "queues.html", nav="Queues", place=30)
async def queues(request: web.Request) -> dict[str, Any]:
    return {"queues": await read([], overview.queue_loads, MOST_COUNTED), "most": MOST_COUNTED}


@page("schedules", "schedules.html", nav="Schedules", place=40)
async def schedules(request: web.Request) -> dict[str, Any]:
    rows = []
    for name, cron, zone, done_until, last in await read([], overview.schedules):
        due = Schedule(cron, zone).next_after(done_until)
        rows.append((name, cron, zone, due if math.isfinite(due) else None, last))
    return {"schedules": rows}

"""Looking at a store's nodes and their actors, from any node, and marking those that are about to be killed."""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress
from typing import Any

from actorflow._cluster.links import Links
from actorflow._cluster.remote_node import RemoteActor
from actorflow._execution.worker import Worker
from actorflow._model.call_state import Call
from actorflow._node.node import LocalNode
from actorflow._store.records import NodeRow
from actorflow.exceptions import NodeDiedError

_ANSWER_TIMEOUT = 5.0


async def live_nodes(node: LocalNode) -> list[NodeRow]:
    if not (store := await node.storage.existing()):
        return []
    from actorflow._store.queries import nodes

    return (await store.read(nodes.list_nodes))[0]


async def note_stop(node: LocalNode, node_ids: list[str]) -> None:
    """Record that these nodes are being stopped on purpose, so that their end does not count as a crash."""
    from actorflow._store.queries import nodes

    await (await node.storage.open()).write(nodes.note_stop, node_ids)


def _own_actors(node: LocalNode, request: Call | None) -> list[dict[str, Any]]:
    return [
        {
            "id": actor.id,
            "name": actor.options.name,
            "namespace": actor.options.namespace,
            "class": actor.label,
            "state": actor.state.name,
            "lifetime": actor.options.lifetime,
            "pid": actor.backend.process.pid if isinstance(actor.backend, Worker) else os.getpid(),
            "restarts": actor.restarts,
            "pending": actor.pending,
            "node": node.node_id,
        }
        for actor in node.actors
        if not actor.death and not isinstance(actor.backend, RemoteActor)  # The node that runs it lists it.
    ]


async def actors(node: LocalNode) -> list[dict[str, Any]]:
    """The actors of this node and of the others that take links."""

    async def of(row: NodeRow) -> list[dict[str, Any]]:
        with suppress(NodeDiedError, TimeoutError):
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                return list(await (await node.part(Links).to(row.id, row)).ask(_own_actors))
        return []

    others = await asyncio.gather(*(of(row) for row in await live_nodes(node) if row.id != node.node_id))
    found = [actor for some in (_own_actors(node, None), *others) for actor in some]
    return sorted(found, key=lambda actor: (actor["name"] is None, actor["name"], actor["class"]))


async def durable_classes(node: LocalNode, most: int = 1 << 62) -> list[tuple[str, int, int]]:
    if not (store := await node.storage.existing()):
        return []
    from actorflow._store.queries import overview

    return await store.read(overview.durable_classes, most)

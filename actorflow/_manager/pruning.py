"""Deleting the runs that ended long ago."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from actorflow._node.node import LocalNode
from actorflow.exceptions import StoreError

_BATCH = 200
_PERIOD = 600.0


async def prune(node: LocalNode, older_than: float) -> int:
    """In small transactions, so that other work goes on. Gives the number of runs deleted."""
    if not (store := await node.storage.existing()):
        return 0
    from actorflow._store.queries import actors, control

    count, after, before = 0, 0, store.now() - older_than
    while keys := await store.write(control.prune, before, after, _BATCH):
        count, after = count + len(keys), keys[-1]
    if count:
        await store.write(actors.prune)
    return count


async def keep_pruning(node: LocalNode, retention: float) -> None:
    while True:
        with suppress(StoreError):
            await prune(node, retention)
        await asyncio.sleep(min(max(retention / 2, 1), _PERIOD))

"""Stopping this machine's managers of a store, from outside."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from contextlib import suppress

from actorflow._manager.client import live_nodes
from actorflow._manager.network import is_here
from actorflow._store.connection import StoreConnection
from actorflow._store.location import machine_id
from actorflow._store.queries import nodes
from actorflow._store.records import Role
from actorflow.exceptions import NodeDiedError

_KILL_AFTER, _GIVE_UP_AFTER = 30.0, 45.0


async def stop_managers(storage: StoreConnection, force: bool) -> list[str]:
    """Signal them, and wait until they and their nodes are gone. Gives their ids."""
    live = await live_nodes(storage)
    here = [row for row in live if row.machine == machine_id() or is_here(storage.url, row.id)]
    ids = [row.id for row in here if row.role in Role.MANAGERS]
    began = time.monotonic()
    while live := [row for row in live if row.id in ids or row.manager in ids]:
        waited = time.monotonic() - began
        if waited > _GIVE_UP_AFTER:
            raise NodeDiedError(f"the node {live[0].id} (pid {live[0].pid}) does not stop")
        if force:  # So that their end does not count as a crash.
            await (await storage.open()).write(nodes.note_stop, [row.id for row in live])
        for row in live:
            if row.id in ids:
                with suppress(ProcessLookupError):
                    os.kill(row.pid, signal.SIGKILL if force or waited > _KILL_AFTER else signal.SIGTERM)
        await asyncio.sleep(0.05)
        live = await live_nodes(storage)
    return ids

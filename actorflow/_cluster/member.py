"""Being one of the nodes of a store: showing that this one lives, and clearing up after those that do not."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, BinaryIO

from actorflow._cluster.access import Access
from actorflow._core.node import LocalNode
from actorflow._core.resources import try_lock
from actorflow._store import nodes
from actorflow._store.records import NodeRow, Topic
from actorflow._store.sql import Tx
from actorflow._store.store import Store
from actorflow._version import __version__
from actorflow._wire.naming import PYTHON
from actorflow.exceptions import StoreError

RENEWAL = nodes.LEASE / 5
# A node whose loop has been stuck this long stops renewing its lease, so that others take over its runs.
STUCK_LIMIT = 60.0
log = logging.getLogger("actorflow")


class Member:
    store: Store

    def __init__(self, node: LocalNode) -> None:
        self.node, self.access = node, node.part(Access)
        settings = node.settings
        role = settings.role or ("app" if settings.adopt or settings.client else "script")
        details: dict[str, Any] = {"version": __version__, "python": PYTHON, "manager": settings.manager}
        details["resources"] = node.dispatcher.scheduler.totals()
        self.row = NodeRow(node.node_id, role, socket.gethostname(), os.getpid(), time.time(), details)
        self.live: list[NodeRow] = []
        self.on_change: list[Callable[[], object]] = []
        self.on_replaced: list[Callable[[], object]] = []
        self.joined = False
        self._joining = asyncio.Lock()
        self._lock: BinaryIO | None = None
        self._homes: dict[object, list[str]] = {}
        self._stopped = threading.Event()
        self._trusted_from = 0.0  # Lapsed leases are believed only once this node has seen the store up for a lease.

    async def join(self) -> Store:
        if not self.joined:
            async with self._joining:
                if not self.joined:
                    await self._join()
        return self.store

    async def _join(self) -> None:
        store = self.store = await self.access.open()
        self._lock = self._lock or try_lock(str(nodes.lock_path(self.access.url, self.row.id, create=True)))
        store.node = self.row.id
        await store.write(nodes.join, self.row)
        self.joined = True
        if store.database.leases:
            self._trusted_from = float("inf")
            threading.Thread(target=self._keep_lease, name="actorflow-lease", daemon=True).start()
        self._watching = self.node.spawn(self._watch())

    async def describe(self, **details: Any) -> None:
        """Say more about this node to the others."""
        if self.row.details | details != self.row.details:
            self.row = self.row._replace(details=self.row.details | details)
            if self.joined:
                await self.store.write(nodes.describe, self.row)

    async def serve(self, who: object, homes: list[str]) -> None:
        """Say which ownerless runs this node will carry on."""
        self._homes[who] = homes
        await self.describe(homes=sorted(home for homes in self._homes.values() for home in homes))

    async def look(self) -> list[NodeRow]:
        """The nodes that are alive now. What the dead ones owned is handed back."""
        live, dead = await self.bury_dead(self.store)
        if self.row.id not in (*dead, *(node.id for node in live)):
            await self._rejoin()
        changed, self.live = live != self.live, live
        for listener in self.on_change if changed else ():
            listener()
        return live

    async def bury_dead(self, store: Store) -> tuple[list[NodeRow], dict[str, bool]]:
        live, dead = await store.read(nodes.census)
        for node_id, certain in dead.items():
            if node_id != self.row.id and (certain or time.monotonic() >= self._trusted_from):
                await store.write(nodes.bury, node_id, certain, True)
                nodes.lock_path(self.access.url, node_id).unlink(missing_ok=True)
        return live, dead

    async def is_known(self) -> bool:
        live, dead = await self.store.read(nodes.census)
        return self.row.id in (*dead, *(node.id for node in live))

    async def _rejoin(self) -> None:
        """The epoch of all it owned has risen, so the store refuses whatever it still writes for those."""
        if not self._stopped.is_set():
            log.warning("this node was taken for dead, and its work has gone to others; it is joining again")
            for listener in self.on_replaced:
                listener()
            self._lock = try_lock(str(nodes.lock_path(self.access.url, self.row.id, create=True))) or self._lock
            await self.store.write(nodes.join, self.row)

    async def _watch(self) -> None:
        with closing(self.access.pulse(Topic.NODES)) as pulse:
            while True:
                with suppress(StoreError):
                    await self.look()
                await pulse.wait()

    def _keep_lease(self) -> None:
        """On its own thread and connection, so that neither a busy loop nor a long commit lets the lease lapse."""
        database, renewed_at = self.store.database, None
        while not self._stopped.is_set():
            with suppress(database.errors), closing(database.connect()) as connection:
                while not self._stopped.is_set():
                    now = database.clock(connection) or 0
                    self.store.offset = now - time.time()
                    if renewed_at is None:
                        self._trusted_from = time.monotonic() + nodes.LEASE - database.uptime(connection)
                    elif time.monotonic() - renewed_at > 2 * RENEWAL:
                        self._trusted_from = time.monotonic() + nodes.LEASE
                    renewed_at = time.monotonic()
                    if self.node.watchdog.stuck_for() < STUCK_LIMIT:
                        nodes.renew(Tx(database, connection.cursor(), None, now), self.row.id)
                    self._stopped.wait(RENEWAL)
            self._trusted_from, renewed_at = float("inf"), 0.0
            self._stopped.wait(0.25)

    async def stop(self, grace: float) -> None:
        self._stopped.set()
        if self.joined:
            self._watching.cancel()
            self.store.send(nodes.bury, (self.row.id, True, False))
            await self.store.flush(max(grace, 3))
        if self._lock:
            nodes.lock_path(self.access.url, self.row.id).unlink(missing_ok=True)
            self._lock.close()

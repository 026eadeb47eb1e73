"""Being one of the nodes of a store: showing that this one lives, and clearing up after those that do not."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, BinaryIO

from actorflow._format.naming import PYTHON
from actorflow._node.node import LocalNode
from actorflow._store.driver.sql import Tx
from actorflow._store.driver.store import Store
from actorflow._store.queries import nodes
from actorflow._store.records import NodeRow, Topic
from actorflow._system import sigterm
from actorflow._system.machine import try_lock
from actorflow._version import __version__
from actorflow.exceptions import StoreError

# A node whose loop has been stuck this long stops renewing its lease, so that others take over its runs.
STUCK_LIMIT = 60.0
log = logging.getLogger("actorflow")


class Membership:
    store: Store

    def __init__(self, node: LocalNode) -> None:
        self.node, self.access = node, node.storage
        settings = node.settings
        role = settings.role or ("app" if settings.kind.adopts_work or settings.kind.only_starts else "script")
        details: dict[str, Any] = {"version": __version__, "python": PYTHON, "manager": settings.manager}
        details["resources"] = node.dispatcher.scheduler.totals()
        self.row = NodeRow(node.node_id, role, socket.gethostname(), os.getpid(), time.time(), details)
        self.live: list[NodeRow] = []
        self.on_change: list[Callable[[], object]] = []
        self.on_replaced: list[Callable[[], object]] = []
        self.joined = False
        self._joining = asyncio.Lock()
        self._lock: BinaryIO | None = None
        self._routes: dict[object, list[str]] = {}
        self._stopped = threading.Event()
        self._told = self.row  # As the store has it.
        self._dead: dict[str, bool] = {}
        # When lapsed leases can be believed: once this node has seen the store up for a lease, and while it still does.
        self._trusted = (0.0, math.inf)
        node.before_stop.insert(0, self._note_stop)

    async def join(self) -> Store:
        if not self.joined:
            async with self._joining:
                if not self.joined:
                    await self._join()
        return self.store

    async def _join(self) -> None:
        store = self.store = await self.access.open()
        store.node = self.row.id
        await self._enter()
        self.joined = True
        if store.database.leases:
            self._trusted = (0.0, 0.0)
            threading.Thread(target=self._keep_lease, name="actorflow-lease", daemon=True).start()
        self._watching = self.node.spawn(self._watch())
        await self.describe()

    async def _enter(self) -> None:
        try:
            lock = try_lock(str(path := nodes.lock_path(self.access.url, self.row.id, create=True)))
            if not self.node.settings.kind.uses_manager:
                sigterm.watch(path, self._report_stop if self.store.database.leases else None)
        except OSError as error:
            raise StoreError(f"cannot make a lock file for the store at {self.store.database.name}: {error}") from None
        if lock and self._lock:  # Its file was removed when this node was taken for dead.
            self._lock.close()
        self._lock = lock or self._lock
        await self.store.write(nodes.join, row := self.row)
        self._told = row

    async def describe(self, **details: Any) -> None:
        """Say more about this node to the others."""
        row = self.row = self.row._replace(details=self.row.details | details)
        if self.joined and row != self._told:
            self._told = row._replace(details={})  # Unknown until the write is answered.
            await self.store.write(nodes.describe, row)
            self._told = row if row == self.row else self._told

    async def serve(self, who: object, routes: list[str]) -> None:
        """Say which ownerless runs this node will carry on."""
        self._routes[who] = routes
        served = sorted(route for routes in self._routes.values() for route in routes)
        await self.describe(homes=served, routes=served)

    async def look(self) -> list[NodeRow]:
        """The nodes that are alive now. What the dead ones owned is handed back."""
        live, dead = await self.bury_dead(self.store)
        changed, self.live, self._dead = (live, dead) != (self.live, self._dead), live, dead
        if self.row.id not in self.known():
            await self._rejoin()
        for listener in self.on_change if changed else ():
            listener()
        return live

    def known(self) -> set[str]:
        """The nodes that had not been taken for dead at the last look."""
        return {*self._dead, *(node.id for node in self.live)}

    async def bury_dead(self, store: Store) -> tuple[list[NodeRow], dict[str, bool]]:
        trusted = self._trusted[0] <= store.now() <= self._trusted[1]
        live, dead = await store.read(nodes.list_nodes)
        for node_id, certain in dead.items():
            if node_id != self.row.id and (certain or (trusted and store.now() <= self._trusted[1])):
                await store.write(nodes.release_node, node_id, certain, True)
                nodes.lock_path(self.access.url, node_id).unlink(missing_ok=True)
        return live, dead

    async def is_known(self) -> bool:
        live, dead = await self.store.read(nodes.list_nodes)
        return self.row.id in (*dead, *(node.id for node in live))

    async def _rejoin(self) -> None:
        """The epoch of all it owned has risen, so the store refuses whatever it still writes for those."""
        if not self._stopped.is_set():
            log.warning("this node was taken for dead, and its work has gone to others; it is joining again")
            for listener in self.on_replaced:
                listener()
            await self._enter()

    async def _watch(self) -> None:
        with closing(self.access.subscribe(Topic.NODES)) as subscription:
            while True:
                with suppress(StoreError):
                    await self.look()
                    await self.describe()
                await subscription.wait()

    def _keep_lease(self) -> None:
        """On its own thread and connection, so that neither a busy loop nor a long commit lets the lease lapse."""
        database, first = self.store.database, True
        lease, renewal = database.lease, database.lease / 5
        while not self._stopped.is_set():
            with suppress(database.errors), closing(database.connect()) as connection:
                while not self._stopped.is_set():
                    now = database.clock(connection)
                    self.store.offset = now - time.time()
                    since, until = self._trusted
                    if now > until:  # What kept this node from the store may have kept the others too.
                        since = now + lease - (database.uptime(connection) if first else 0)
                    self._trusted, first = (since, now + 3 * renewal), False
                    if self.node.watchdog.stuck_for() < STUCK_LIMIT:
                        nodes.renew(Tx(database, connection.cursor(), None, now), self.row.id)
                    self._stopped.wait(renewal)
            self._trusted = (0.0, 0.0)
            self._stopped.wait(0.25)

    def _report_stop(self) -> None:
        """Tell other machines, on a connection of its own, since the loop may be blocked."""
        database = self.store.database
        with suppress(database.errors), closing(database.connect()) as connection:
            nodes.note_stop(Tx(database, connection.cursor(), None, self.store.now()), [self.row.id])

    async def _note_stop(self, grace: float) -> None:
        """Whoever stops this node may not wait as long as its steps take."""
        if self._lock:
            with suppress(OSError):
                self._lock.write(b"stopping\n")
        if self.joined and self.store.database.leases:
            self.store.send(nodes.note_stop, ([self.row.id],))

    async def stop(self, grace: float) -> None:
        self._stopped.set()
        sigterm.unwatch()
        if self.joined:
            self._watching.cancel()
            self.store.send(nodes.release_node, (self.row.id, True, False))
            await self.store.flush(max(grace, 3))
        if self._lock:
            nodes.lock_path(self.access.url, self.row.id).unlink(missing_ok=True)
            self._lock.close()

"""A manager's code contexts: it starts a node for each one that has work, and shares out the CPUs among them."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import json
import logging
import os
import socket
import time
from collections import deque
from contextlib import closing, suppress
from typing import Any

from actorflow._manager.contexts import Context, launch_variables
from actorflow._manager.membership import Membership
from actorflow._model.settings import NodeKind
from actorflow._node.node import LocalNode
from actorflow._scheduling.scheduler import UNIT
from actorflow._store.connection import POLL
from actorflow._store.driver.sql import Row, Tx
from actorflow._store.queries import control, lookups, moves, nodes, queues, runs
from actorflow._store.records import MANAGER_ROUTE, Topic
from actorflow._system import imports, janitor
from actorflow._transport.link import Link, Message
from actorflow.exceptions import NodeDiedError, StoreError

MAX_TRIALS = 4  # A code context's processes for suspect runs, which take turns in them.
FAILED_STARTS = 3
log = logging.getLogger("actorflow")


def _orphans(tx: Tx, own: list[str]) -> list[Row]:
    """The nodes are counted again afterwards, since a manager announces a home before any run is given to it."""
    found = control.orphans(tx, [*own, *lookups.Coverage(tx).routes])
    served = lookups.Coverage(tx).routes
    return [row for row in found if row[0] not in served]


class Child:
    """The node of a code context, or one that tries suspect runs one at a time."""

    def __init__(self, homes: Homes, home: Home, alone: bool) -> None:
        self.homes, self.home, self.alone = homes, home, alone
        self.node_id = os.urandom(8).hex()
        self.busy = True
        self.failure: str | None = None
        self.ready: asyncio.Future[bool] = homes.node.loop.create_future()
        self.exited: asyncio.Future[None] = homes.node.loop.create_future()
        self._orders: Message = ()
        self._unheard: deque[asyncio.Future[bool]] = deque()  # One for each order that it has not yet answered.
        self.missed_at: float | None = None  # Since when it has been absent from the store's nodes.
        node = homes.node
        context = self.context = home.context_now()
        node.janitor.start()
        self.import_log = os.path.join(node.janitor.scratch, f"{self.node_id}.imports")
        job = dataclasses.replace(context.job, id=context.job.id or self.node_id)
        settings = dataclasses.replace(node.settings, job=job, role="context", manager=node.node_id, retention=None)
        settings = dataclasses.replace(
            settings,
            kind=NodeKind.MANAGED_APP if context.app else NodeKind.MANAGED,
            joined=node.settings.role == "server",
        )
        settings = dataclasses.replace(settings, symlinks=context.symlinks)
        if node.settings.role != "server":
            sizes = {name: getattr(context, name) for name in ("num_cpus", "num_gpus", "resources")}
            settings = dataclasses.replace(settings, **sizes)
        variables = launch_variables(settings, self.node_id, home.id, context.app, alone, context.decimal)
        self.link = Link(self._receive, lambda: None)
        ours, theirs = socket.socketpair()
        self.link.attach(ours)
        with theirs:
            try:
                self.process = janitor.start_python(
                    "actorflow._managed_node",
                    [str(theirs.fileno())],
                    python=context.python,
                    path=context.path,
                    cwd=context.folder,
                    env=dict(context.environment) | variables | {imports.VARIABLE: self.import_log},
                    pass_fds=[theirs.fileno()],
                )
            except OSError as error:
                self.failure = str(error)
                node.post(functools.partial(self._exited, 1))
            else:
                node.janitor.adopt(self.process, lambda code: node.post(functools.partial(self._exited, code)))

    def _receive(self, messages: list[Message]) -> None:
        for kind, value in messages if not self.exited.done() else ():
            if kind == "ready":
                self.home.failed_starts = 0
                self.ready.set_result(True)
            elif kind == "heard":
                self._unheard.popleft().set_result(True)
            elif kind == "failed":
                self.failure = value
            else:
                self.busy = value
                self.homes.give_orders()

    def order(self, *orders: Any) -> None:
        if orders != self._orders:
            self._orders = orders
            self._unheard.append(self.homes.node.loop.create_future())
            self.link.send(orders)

    async def obeys(self) -> bool:
        """False if it was already leaving when its latest orders came."""
        return await asyncio.shield(self._unheard[-1]) if self._unheard else not self.exited.done()

    def _exited(self, code: int) -> None:
        if not self.ready.done():
            self.ready.set_result(False)
            self.failure = self.failure or f"its process {janitor.describe_exit(code)}"
            self.home.failed_starts += 1
            self.home.failure, self.home.failed_at = self.failure, time.monotonic()
        if code:
            log.warning("the node %s of %s %s", self.node_id, self.context.folder, janitor.describe_exit(code))
        self.exited.set_result(None)
        self.link.abort()
        while self._unheard:
            self._unheard.pop().set_result(False)
        with suppress(FileNotFoundError):
            os.unlink(self.import_log)
        self.home.children.remove(self)
        self.homes.changed()


class Home:
    def __init__(self, name: str, context: Context) -> None:
        self.id, self.context = name, context
        self.children: list[Child] = []
        self.clients: set[object] = set()
        self.stale = False  # Its node has loaded files that have since been edited, so new work goes elsewhere.
        self.failed_starts = 0
        self.failure, self.failed_at = "", 0.0
        self.used_at = time.monotonic()

    @property
    def child(self) -> Child | None:
        return next((child for child in self.children if not child.alone), None)

    def context_now(self) -> Context:
        """What a new node gets: the latest release, unless it must match a script that is sending it tasks."""
        return self.context if self.context.job.id and self.clients else self.context.latest()

    def has_old_code(self) -> bool:
        child = self.child
        return child is not None and (child.context != self.context_now() or imports.is_stale(child.import_log))

    def may_start(self) -> bool:
        return time.monotonic() - self.failed_at >= min(self.failed_starts, 10)


class Homes:
    def __init__(self, node: LocalNode) -> None:
        self.node, self.member = node, node.part(Membership)
        self.homes: dict[str, Home] = {}
        self._numbers = itertools.count(1)
        self._stopping = False
        self._seek_orphans = False

    def start(self) -> None:
        self._subscription = self.member.access.subscribe(Topic.WORK)
        self._tending = self.node.spawn(self._tend())
        if self.node.settings.role == "server":
            self._seek_orphans = True
            self.member.on_change.append(lambda: setattr(self, "_seek_orphans", True))

    async def home_for(self, context: Context) -> Home:
        for home in self.homes.values():
            if home.context == context and not home.stale:
                home.stale = not context.app and home.has_old_code()
                if not home.stale:
                    break
        else:
            home = Home(f"{MANAGER_ROUTE}{self.node.node_id}/{next(self._numbers)}", context)
            self.homes[home.id] = home
        home.used_at, home.failed_starts = time.monotonic(), 0
        await self.member.serve(self, list(self.homes))
        return home

    async def attach(self, client: Any, context: Context, wait: bool) -> tuple[str, str | None]:
        if self._stopping:
            client.link.close()
            raise NodeDiedError("the manager is stopping")
        home = await self.home_for(context)
        if client not in home.clients and not client.link.closed:
            for other in self.homes.values():
                if other.stale:
                    other.clients.discard(client)
            home.clients.add(client)
            client.on_close += [functools.partial(home.clients.discard, client), self.give_orders]
        self._ensure(home)
        return home.id, await self.ready_node(home) if wait else None

    async def ready_node(self, home: Home) -> str:
        while not self._stopping:
            child = self._ensure(home)
            if not await asyncio.shield(child.ready):
                raise NodeDiedError(
                    f"the node for {home.context.app or home.context.folder} could not start: {child.failure}"
                )
            if await child.obeys():
                return child.node_id
        raise NodeDiedError("the manager is stopping")

    def _ensure(self, home: Home) -> Child:
        if not (child := home.child):
            home.children.append(child := Child(self, home, alone=False))
        self.give_orders()
        return child

    def changed(self) -> None:
        self.give_orders()
        self.member.access.notify_here(Topic.WORK | Topic.NODES)

    def give_orders(self) -> None:
        """Tell each node its share of the CPUs, and whether to stay although it is idle."""
        children = [child for home in self.homes.values() for child in home.children]
        busy, cpus = sum(child.busy for child in children), self.node.dispatcher.scheduler.cpus
        for child in children:
            rivals = busy - child.busy
            share = max(cpus // (rivals + 1) // UNIT, 1) * UNIT if rivals else None
            wanted = not child.alone and bool(child.home.clients or child.home.context.app)
            child.order(share, wanted, self._stopping)

    async def _tend(self) -> None:
        with closing(self._subscription) as subscription:
            while True:
                wait = POLL
                with suppress(StoreError):
                    if self._seek_orphans:
                        await self._adopt_orphans()
                    for home in list(self.homes.values()):
                        wait = min(wait, await self._look_after(home))
                await asyncio.sleep(0.05)  # Its nodes hear the same bells and do the work, so there is no hurry.
                await subscription.wait(wait)

    async def _look_after(self, home: Home) -> float:
        """Start the nodes that a home's runs need. Gives the time until it may need more."""
        store = self.member.store
        due = await store.read(runs.due, "", [home.id], 2 * POLL)
        if due.next_time is not None and due.next_time <= store.now():
            await store.write(queues.admit_due)
        self._end_lost(home)
        await self._leave_deleted_release(home)
        if home.failed_starts >= FAILED_STARTS and not home.context.app:
            home.failed_starts = 0
            why = (
                f"no process could be started for it: {home.failure}. See the manager's log, check that "
                f"{home.context.python} has this release of actorflow, then resume it"
            )
            await store.write(control.block_route, home.id, why)
        elif not home.child and (due.claimable or due.next_time or home.context.app) and home.may_start():
            self._ensure(home)
        trials = [child for child in home.children if child.alone]
        if due.quarantined and len(trials) < MAX_TRIALS and all(child.ready.done() for child in trials):
            home.children.append(Child(self, home, alone=True))
            self.give_orders()
        if home.children or home.clients:
            home.used_at = time.monotonic()
        elif time.monotonic() - home.used_at > 2:
            checked_at = home.used_at = time.monotonic()
            if not await store.read(runs.has_work, home.id) and home.used_at == checked_at:
                del self.homes[home.id]
                await self.member.serve(self, list(self.homes))
        return 0.1 if due.quarantined else POLL

    async def _leave_deleted_release(self, home: Home) -> None:
        """A node whose release is gone can import nothing and start no worker, so its runs go to the new release."""
        if not (child := home.child) or all(os.path.isdir(link.target) for link in child.context.symlinks):
            return
        if not home.context.app and (latest := child.context.latest()) != child.context:
            home.stale = True
            if await self.member.store.read(runs.has_work, home.id):
                await self.member.store.write(moves.move_route, home.id, (await self.home_for(latest)).id)

    def _end_lost(self, home: Home) -> None:
        """A node that was taken for dead, and has not joined again, is frozen. Another must start in its place."""
        now, known = time.monotonic(), self.member.known()
        for child in home.children:
            if child.node_id in known or not child.ready.done():
                child.missed_at = None
            elif now - (missed_at := child.missed_at or now) <= self.member.store.database.lease:
                child.missed_at = missed_at
            else:
                log.warning("the node %s of %s has stopped answering", child.node_id, child.context.folder)
                janitor.kill_group(child.process.pid)

    async def _adopt_orphans(self) -> None:
        """Take up the runs of scripts whose manager is gone. They get this manager's environment."""
        self._seek_orphans = False
        store = self.member.store
        try:
            await self.member.look()
            for old_home, digest in await store.read(_orphans, list(self.homes)):
                details = json.loads((await store.read(runs.program, digest)).details)
                home = await self.home_for(Context.revived(details["context"]))
                await store.write(control.move, old_home, digest, home.id)
        except StoreError:
            self._seek_orphans = True

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._tending.cancel()
        self.give_orders()
        if children := [child for home in self.homes.values() for child in home.children]:
            # One whose loop is blocked cannot say so itself.
            self.member.store.send(nodes.note_stop, ([child.node_id for child in children],))
            await asyncio.wait([child.exited for child in children], timeout=grace + 10)
        for home in self.homes.values():
            for child in home.children:
                janitor.kill_group(child.process.pid)

"""The nodes that run one job: its script, and a node of its own under each server. Each can send the others work.

Nothing is linked or started until there is work that this node cannot start at once.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import socket
import time
from collections.abc import Awaitable
from contextlib import closing, suppress
from typing import Any

from actorflow._cluster.links import Connection, Links
from actorflow._cluster.messages import REPORT, WANT
from actorflow._cluster.remote_node import RemoteActor, RemoteNode, note_wait_of
from actorflow._cluster.shipping import Modules
from actorflow._manager import jobs
from actorflow._manager.contexts import Context
from actorflow._manager.membership import Membership
from actorflow._model.calls import Call
from actorflow._node.actors import EXIT_GRACE
from actorflow._node.node import LocalNode
from actorflow._scheduling.deadlocks import Wait
from actorflow._store.queries import nodes
from actorflow._store.records import NodeRow, Topic
from actorflow._system import decimals
from actorflow._system.output import Printed
from actorflow._system.tasks import back_off
from actorflow._transport.peer import OUTPUT, Peer
from actorflow.exceptions import NodeDiedError, StoreError

_REPORT_GAP = 0.02
_WANTED_FOR = 3.0
_SEARCH_LIMIT = 20.0  # The longest that a server which is slow to start the job's node holds up placing elsewhere.
_JOIN_LIMIT = 60.0
_LOOK_LIMIT = 5.0
log = logging.getLogger("actorflow")


@dataclasses.dataclass
class _Route:
    """The way back to the run of a step that was sent here."""

    home: str
    connection: Connection
    calls: int = 0


def _team_up(node: LocalNode, request: Call, site_id: str) -> None:
    assert isinstance(request.caller, Connection)
    node.part(JobPeers).add(request.caller, site_id)


def _nothing(node: LocalNode, request: Call) -> None:
    return None


class JobPeers:
    draining = False

    def __init__(self, node: LocalNode) -> None:
        self.node, self._placer, self._access, self._links = (
            node,
            node.placer,
            node.storage,
            node.part(Links),
        )
        self.is_script = not node.settings.role
        self.servers: dict[str, NodeRow] = {}
        self.absent: dict[str, str] = {}
        self.modules = Modules()
        self._mates: dict[RemoteNode, tuple[Any, ...]] = {}  # With the last report that each was sent.
        self._routes: dict[Any, _Route] = {}
        self._job = node.job.id
        self._context: Context | None = None
        self._tending: asyncio.Task[None] | None = None
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._sought: dict[str, float] = {}  # Until when each server that is being tried for the first time is awaited.
        self._tried: set[str] = set()
        self._reporter: asyncio.TimerHandle | None = None
        self._wanted_at = self._drained_by = 0.0
        self._placer.remote_nodes, self._placer.engaged = self, True
        if self.is_script:
            del self._placer.here.pools[None]
            node.place = self._placer.place
        else:
            member = node.part(Membership)
            member.on_change.append(lambda: self._note_servers(member.live))
        node.before_stop.append(self._drain)

    def want(self) -> None:
        self._wanted_at = time.monotonic()
        if not self._tending and not self.draining:
            self._tried, self._sought[""] = set(), self._wanted_at + _SEARCH_LIMIT
            self._tending = self.node.spawn(self._tend())

    def is_searching(self) -> bool:
        return bool(self._sought) and max(self._sought.values()) > time.monotonic()

    def is_busy(self) -> bool:
        recently = time.monotonic() - _WANTED_FOR
        return any(mate.guests.is_busy() or mate.guests.wanted_at > recently for mate in self._mates)

    async def _tend(self) -> None:
        try:
            await self._access.open()
            with closing(self._access.subscribe(Topic.NODES)) as subscription:
                await self._read_servers()
                while self.is_script or time.monotonic() - self._wanted_at < _WANTED_FOR or self._placer.groups.owned:
                    self._join_all()
                    self._sought.pop("", None)
                    self.node.dispatcher.wake()
                    for mate in self._mates if not self.is_script else ():
                        mate.connection.link.send((WANT,))
                    await subscription.wait()
                    if self.is_script:
                        await self._read_servers()
        finally:
            self._tending = None

    async def _read_servers(self) -> None:
        """Without the store, the nodes that are linked go on working together."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LOOK_LIMIT):
                self._note_servers((await (await self._access.open()).read(nodes.list_nodes))[0])

    def _note_servers(self, live: list[NodeRow]) -> None:
        self.servers = {row.id: row for row in live if row.role == "server"}
        self.absent = {name: why for name, why in self.absent.items() if name in self.servers}

    async def look(self) -> None:
        await self._read_servers()
        if not self._leads():  # Linking to the job's other nodes starts nothing, and brings their reports.
            self.want()
        if self._tending:
            self._join_all()
        while self.is_searching() and not self._leads():
            await asyncio.sleep(0.005)

    async def enter(self) -> bool:
        """For a script: whether there is a cluster to join. It counts as being on a server of its own machine."""
        self._note_servers((await store.read(nodes.list_nodes))[0] if (store := await self._access.existing()) else [])
        here = [row.id for row in self.servers.values() if row.host == socket.gethostname()]
        self.node.site_id = here[0] if here else self.node.site_id
        return bool(self.servers)

    def _leads(self) -> bool:
        """While a script is linked, it alone starts the job's nodes: it has the variables for those on its machine."""
        return self.is_script or not any(mate.connection.is_script for mate in self._mates)

    def _join_all(self) -> None:
        for name, row in self.servers.items():
            if name != self._placer.here.id and name not in self._placer.others and name not in self._joining:
                if name not in self._tried:
                    self._tried.add(name)
                    self._sought[name] = time.monotonic() + _SEARCH_LIMIT
                self._joining[name] = self.node.spawn(self._keep_joining(row))

    async def _keep_joining(self, server: NodeRow) -> None:
        name, failures = server.id, 0
        try:
            while self._tending and name in self.servers and name not in self._placer.others:
                try:
                    async with asyncio.timeout(_JOIN_LIMIT):
                        await self._join(server)
                except (NodeDiedError, StoreError, TimeoutError) as error:
                    self.absent[name] = str(error) or f"the node {name} does not answer"
                    failures += 1
                    if failures == 6:  # One that has died is gone from the store by now.
                        log.warning("%s", self.absent[name])
                self._sought.pop(name, None)
                self.node.dispatcher.wake()
                if name not in self._placer.others:
                    await asyncio.sleep(back_off(0.25, 4, failures + 1))
        finally:
            del self._joining[name]
            self._sought.pop(name, None)

    async def _ask_server(self, server: str, service: Any, *args: Any) -> Any:
        manager = await self._links.open(server, self.servers.get(server))
        manager.shared = False
        self._links.watch(manager)
        try:
            return await manager.ask(service, *(a.sent(manager.local) if isinstance(a, Context) else a for a in args))
        finally:
            manager.link.close()

    async def _join(self, server: NodeRow) -> None:
        node = self.node
        if not self._context and self.is_script:
            self._context = Context.here(node.settings)
        elif not self._context:
            self._job, own = await self._ask_server(node.site_id, jobs.context_of, node.node_id, node.job.id)
            self._context = own._replace(job=node.job, app=None, decimal=decimals.settings)
        node_id = await self._ask_server(server.id, jobs.node_for, self._job, self._context, self._leads())
        if node_id and server.id not in self._placer.others:
            connection = await self._links.to(node_id, server)
            answer = connection.tell(_team_up, self._placer.here.id).ref  # Ahead of this node's first report.
            self.add(connection, server.id)
            await answer

    def add(self, connection: Connection, site_id: str) -> None:
        if connection.mate or connection.ended:
            return
        if self._relay not in self.node.printers:
            self.node.printers.append(self._relay)
        mate = connection.mate = RemoteNode(self, connection, site_id)
        self._mates[mate] = ()
        self._placer.others.setdefault(site_id, mate)
        self.absent.pop(site_id, None)
        connection.on_close.append(lambda: self._lose(mate))
        self._links.watch(connection)
        self.report_to(mate)

    def _lose(self, mate: RemoteNode) -> None:
        del self._mates[mate]
        if self._placer.others.get(mate.id) is mate:
            del self._placer.others[mate.id]
            for twin in self._mates:  # The two may have linked to each other at the same moment.
                self._placer.others.setdefault(twin.id, twin)
        mate.lost()
        self._placer.groups.site_lost()
        self.node.dispatcher.wake()

    def report(self) -> None:
        """At once to a node that has just had an answer. The others reckon with what they sent, and can wait."""
        for mate in self._mates:
            if mate.guests.owes_report:
                self.report_to(mate)
        if self._mates and not self._reporter:
            self._reporter = self.node.loop.call_later(_REPORT_GAP, self._report_to_all)

    def _report_to_all(self) -> None:
        self._reporter = None
        for mate in self._mates:
            self.report_to(mate)

    def report_to(self, mate: RemoteNode, force: bool = False) -> None:
        here, mate.guests.owes_report = self._placer.here, False
        loads = {} if self.draining else {key: pool.scheduler.load() for key, pool in here.pools.items()}
        report = (REPORT, mate.guests.seen, loads, dict(here.groups))
        if force or report != self._mates[mate]:
            self._mates[mate] = report
            mate.connection.link.send(report)

    def home_of(self, tag: Any) -> str:
        return route.home if (route := self._routes.get(tag)) else self.node.node_id

    def step_came(self, tag: Any, home: str, connection: Connection) -> Any:
        if home != self.node.node_id:
            self._routes.setdefault(tag, _Route(home, connection)).calls += 1
        return tag

    def step_left(self, tag: Any) -> None:
        if route := self._routes.get(tag):
            route.calls -= 1
            if not route.calls:
                del self._routes[tag]

    def origin_of(self, tag: Any) -> Peer | None:
        return route.connection.peer if (route := self._routes.get(tag)) else None

    def tell_of_wait(self, call: Call, wait: Wait | None) -> Awaitable[None] | None:
        for mate in self._mates:
            for number, guest in mate.guests.calls.items():
                if guest is call:
                    return mate.connection.ask(note_wait_of, number, wait)
        return None

    def _relay(self, printed: Printed) -> None:
        if printed.tag is not None and (origin := self.origin_of(printed.tag)):
            origin.send((OUTPUT, *printed))

    def nodes(self) -> list[dict[str, Any]]:
        if self.is_script and not self._tending:
            self.node.spawn(self.look())  # Code on the loop cannot wait for it, but its next call gets what this finds.
        free = {s.id: s.pools[None].room().available() if None in s.pools else {} for s in self._placer.sites()}
        return [
            {
                "NodeID": name,
                "Alive": True,
                "NodeManagerHostname": row.host,
                "NodeManagerAddress": row.details.get("address", ["127.0.0.1"])[0],
                "Pid": row.pid,
                "Resources": row.details["resources"],
                "Available": free.get(name, row.details["resources"]),
            }
            for name, row in self.servers.items()
        ]

    async def _drain(self, grace: float) -> None:
        """Take no more work from the others. What is running has until the node's own steps have had their grace."""
        self.draining, self._drained_by = True, time.monotonic() + grace
        for mate in self._mates:
            mate.guests.return_queued(mate.guests.seen)
            self.report_to(mate)

    async def stop(self, grace: float) -> None:
        for task in filter(None, [self._tending, *self._joining.values(), self._reporter]):
            task.cancel()
        running = [call.ref._done() for mate in self._mates for call in mate.guests.calls.values()]
        if running and grace:
            await asyncio.wait(running, timeout=max(self._drained_by - time.monotonic(), 0))
        for actor in list(self.node.actors):
            if isinstance(actor.backend, RemoteActor):
                actor.end("ended with its node", EXIT_GRACE if actor.options.is_async or not actor.running else 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_GRACE + 1):
                while any(mate.actors and not mate.is_doubtful() for mate in self._mates):
                    await asyncio.sleep(0.005)
        # What a task's children printed on other nodes may still be on its way.
        if flushed := [mate.connection.tell(_nothing).ref._done() for mate in self._mates if self.is_script]:
            await asyncio.wait(flushed, timeout=1)

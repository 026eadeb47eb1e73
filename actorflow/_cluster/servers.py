"""Finding a cluster's servers, and joining the job's node under each.

Nothing is linked or started until there is work that this node cannot start at once.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Protocol

from actorflow._cluster import messages
from actorflow._cluster.job_state import JobState
from actorflow._cluster.links import Connection, Links
from actorflow._manager import jobs
from actorflow._manager.contexts import Context
from actorflow._manager.membership import Membership
from actorflow._node.node import LocalNode
from actorflow._store.queries import nodes
from actorflow._store.records import NodeRow, Topic
from actorflow._system import decimals
from actorflow._system.tasks import back_off
from actorflow.exceptions import NodeDiedError, StoreError

WANTED_FOR = 3.0  # How long the other nodes are kept after the last work that they might have taken.
_SEARCH_LIMIT = 20.0  # The longest that a server which is slow to start the job's node holds up placing elsewhere.
_JOIN_LIMIT = 60.0
_READ_LIMIT = 5.0
log = logging.getLogger("actorflow")


class Peers(Protocol):
    """The job's nodes that are linked."""

    def connections(self) -> list[Connection]: ...

    async def join(self, connection: Connection, server_id: str) -> None:
        """Start working with the job's node under this server."""


class Servers:
    """Knows the live servers and, while they are wanted, keeps trying to link to the job's node under each."""

    def __init__(self, node: LocalNode, state: JobState, peers: Peers) -> None:
        self.node, self._state, self._peers = node, state, peers
        self._placer, self._storage, self._links = node.placer, node.storage, node.part(Links)
        self.is_script = not node.settings.role
        self.live: dict[str, NodeRow] = {}
        self.absent: dict[str, str] = {}  # Why each one that could not be joined could not.
        self._job = node.job.id
        self._context: Context | None = None
        self._following: asyncio.Task[None] | None = None
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._awaited_until: dict[
            str, float
        ] = {}  # Until when each server that is being tried for the first time is awaited.
        self._tried: set[str] = set()
        self._wanted_at = 0.0
        if not self.is_script:
            membership = node.part(Membership)
            membership.on_change.append(lambda: self._note_servers(membership.live))

    def want(self) -> None:
        """Start or go on joining the servers, since there is work for them."""
        self._wanted_at = time.monotonic()
        if not self._following and not self._state.draining:
            self._tried = set()
            self._awaited_until[""] = self._wanted_at + _SEARCH_LIMIT  # Until the servers themselves are known.
            self._following = self.node.spawn(self._follow())

    def is_searching(self) -> bool:
        """Whether a server is being tried for the first time."""
        return bool(self._awaited_until) and max(self._awaited_until.values()) > time.monotonic()

    async def _follow(self) -> None:
        """Join each server as it appears, for as long as they are wanted."""
        try:
            await self._storage.open()
            with closing(self._storage.subscribe(Topic.NODES)) as subscription:
                await self._read_servers()
                while self.is_script or time.monotonic() - self._wanted_at < WANTED_FOR or self._placer.groups.owned:
                    self._join_all()
                    self._awaited_until.pop("", None)
                    self.node.dispatcher.wake()
                    if not self.is_script:
                        for connection in self._peers.connections():
                            connection.link.send(messages.want())
                    await subscription.wait()
                    if self.is_script:
                        await self._read_servers()
        finally:
            self._following = None

    async def _read_servers(self) -> None:
        """Read the live servers. Without the store, the nodes that are linked go on working together."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_LIMIT):
                self._note_servers((await (await self._storage.open()).read(nodes.list_nodes))[0])

    def _note_servers(self, live: list[NodeRow]) -> None:
        self.live = {row.id: row for row in live if row.role == "server"}
        self.absent = {name: why for name, why in self.absent.items() if name in self.live}

    async def refresh(self) -> None:
        """Bring `nodes` up to date."""
        await self._read_servers()
        if not self._starts_nodes():  # Linking to the job's other nodes starts nothing, and brings their reports.
            self.want()
        if self._following:
            self._join_all()
        while self.is_searching() and not self._starts_nodes():
            await asyncio.sleep(0.005)

    async def enter(self) -> bool:
        """Say whether there is a cluster for this script to join. It then counts as being on its machine's server."""
        self._note_servers((await store.read(nodes.list_nodes))[0] if (store := await self._storage.existing()) else [])
        here = [row.id for row in self.live.values() if row.host == socket.gethostname()]
        self.node.site_id = here[0] if here else self.node.site_id
        return bool(self.live)

    def _starts_nodes(self) -> bool:
        """Whether this node starts the job's other nodes. A linked script alone does, as it has their variables."""
        return self.is_script or not any(connection.is_script for connection in self._peers.connections())

    def _join_all(self) -> None:
        for name, row in self.live.items():
            if name != self._placer.here.id and name not in self._placer.others and name not in self._joining:
                if name not in self._tried:
                    self._tried.add(name)
                    self._awaited_until[name] = time.monotonic() + _SEARCH_LIMIT
                self._joining[name] = self.node.spawn(self._keep_joining(row))

    async def _keep_joining(self, server: NodeRow) -> None:
        """Try to join a server, with back-off, until that works or it is no longer wanted."""
        name, failures = server.id, 0
        try:
            while self._following and name in self.live and name not in self._placer.others:
                try:
                    async with asyncio.timeout(_JOIN_LIMIT):
                        await self._join(server)
                except (NodeDiedError, StoreError, TimeoutError) as error:
                    self.absent[name] = str(error) or f"the node {name} does not answer"
                    failures += 1
                    if failures == 6:  # One that has died is gone from the store by now.
                        log.warning("%s", self.absent[name])
                self._awaited_until.pop(name, None)
                self.node.dispatcher.wake()
                if name not in self._placer.others:
                    await asyncio.sleep(back_off(0.25, 4, failures + 1))
        finally:
            del self._joining[name]
            self._awaited_until.pop(name, None)

    async def _ask_server(self, server: str, service: Callable[..., object], *args: Any) -> Any:
        """Run a service on a server, over a link made for that alone."""
        manager = await self._links.open(server, self.live.get(server))
        manager.shared = False
        self._links.watch(manager)
        try:
            return await manager.ask(service, *(a.sent(manager.local) if isinstance(a, Context) else a for a in args))
        finally:
            manager.link.close()

    async def _join(self, server: NodeRow) -> None:
        """Ask a server for the job's node there, and link to that."""
        node = self.node
        if not self._context and self.is_script:
            self._context = Context.here(node.settings)
        elif not self._context:
            self._job, own = await self._ask_server(node.site_id, jobs.context_of, node.node_id, node.job.id)
            self._context = own._replace(job=node.job, app=None, decimal=decimals.settings)
        node_id = await self._ask_server(server.id, jobs.node_for, self._job, self._context, self._starts_nodes())
        if node_id and server.id not in self._placer.others:
            await self._peers.join(await self._links.to(node_id, server), server.id)

    def nodes(self) -> list[dict[str, Any]]:
        """What `af.nodes()` gives."""
        if self.is_script and not self._following:
            self.node.spawn(
                self.refresh()
            )  # Code on the loop cannot wait for it, but its next call gets what this finds.
        free = {s.id: s.pools[None].capacity().available() if None in s.pools else {} for s in self._placer.views()}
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
            for name, row in self.live.items()
        ]

    def stop(self) -> None:
        for task in filter(None, [self._following, *self._joining.values()]):
            task.cancel()

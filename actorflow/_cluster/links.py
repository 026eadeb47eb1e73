"""Links to other nodes, over which they share refs and calls: unix sockets on one machine, and TLS between machines."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from actorflow._format.naming import PYTHON
from actorflow._model.calls import Call, service_call
from actorflow._model.objects import Failure, value_of
from actorflow._node.node import LocalNode
from actorflow._store.records import NodeRow
from actorflow._system.janitor import private, socket_path
from actorflow._system.output import Printed
from actorflow._transport import tls
from actorflow._transport.link import Link, Message
from actorflow._transport.peer import HEARTBEAT, OUTPUT, READY, Peer
from actorflow._version import __version__
from actorflow.exceptions import NodeDiedError

_KIND = "link"
BEATS_IN_A_LEASE = 10
# A node that only gives us work may just be blocking its loop, and nothing here waits for it.
_LEASES_FORGIVEN = 6


class _CountingLink(Link):
    silence = 0  # In heartbeats. Counted, not timed, so that a node that was itself held up blames nobody.

    def data_received(self, data: bytes) -> None:
        self.silence = 0
        super().data_received(data)


class Connection:
    """One link to another node. Each side begins by saying who it is."""

    python, is_script, pid = PYTHON, False, 0
    watched = ended = False
    shared = True  # Else whoever made it will close it.
    mate: Any = None  # Set when the two nodes run one job together.

    def __init__(self, links: Links, other: str = "", *, local: bool = True) -> None:
        self.node, self.other, self.local, self._links = links.node, other, local, links
        self.link = _CountingLink(self._receive, self._closed)
        self.peer = Peer(self.link.send, self.node.post, self.node.post, self.node.segments, is_node=True)
        self.peer.on_call = self._accept
        self.on_close: list[Callable[[], object]] = []
        self.handlers: dict[int, Callable[..., object]] = {
            READY: self._on_ready,
            OUTPUT: lambda *printed: self.node.print(Printed(*printed)),
            HEARTBEAT: lambda: None,
        }
        self._why = "is gone, or the link to it was lost"
        self.link.send((READY, self.node.node_id, __version__, PYTHON, not self.node.settings.role, os.getpid()))
        links.connections.add(self)

    def tell(self, service: Callable[..., Any], *args: Any) -> Call:
        """Run `service(node, request, *args)` on the other node."""
        self.peer.submit(call := service_call(service, *args))
        return call

    async def ask(self, service: Callable[..., Any], *args: Any) -> Any:
        await (ref := self.tell(service, *args).ref)._done()
        return value_of(ref._outcome)

    def _accept(self, call: Call, parent: int) -> None:
        call.caller = self
        self.node.calls.accept(call)

    def _receive(self, messages: list[Message]) -> None:
        handlers = self.handlers
        with self.node.turn:
            for message in messages:
                if self.link.closed:
                    break
                if handler := handlers.get(message[0]):
                    handler(*message[1:])
                else:
                    self.peer.receive(message)

    def _on_ready(self, other: str, version: str, *facts: Any) -> None:
        if version == __version__:
            self.other, (self.python, self.is_script, self.pid) = other, facts
        else:
            self.cut(f"runs actorflow {version}, and this is {__version__}; `actorflow stop` ends it")

    def cut(self, why: str) -> None:
        self._why = why
        self.link.abort()

    def beat(self, lease: float) -> None:
        self.link.send((HEARTBEAT,))
        self.link.silence += 1
        if self.local and self.link.silence > 2 and (self.is_script or not _is_stopped(self.pid)):
            self.link.silence = 0  # A unix socket is never cut, so it is only busy, or held in a debugger.
        forgiven = self.is_script or (self.mate and self.mate.only_serves() and not self.peer.is_waiting())
        leases = _LEASES_FORGIVEN if forgiven else 1
        if self.link.silence > leases * BEATS_IN_A_LEASE:
            self.cut(f"has been silent for {leases * lease:g} s: it is frozen, or the link to it is cut")

    def _closed(self) -> None:
        self.ended = True
        self._links.connections.discard(self)
        with self.node.turn:
            self.peer.close(Failure.of(NodeDiedError(self.loss()), Failure.CRASH))
            for listener in self.on_close:
                listener()
        self.on_close, self.handlers = [], {}

    def loss(self) -> str:
        return f"the node {self.mate.id if self.mate else self.other} {self._why}"

    async def made_by(self, connecting: Awaitable[object]) -> None:
        try:
            await connecting
        except BaseException:
            self.link.abort()
            if not self.ended:
                self.link.connection_lost(None)
            raise


def _is_stopped(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return not pid or psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


class Links:
    def __init__(self, node: LocalNode) -> None:
        self.node, self._access = node, node.storage
        self.connections: set[Connection] = set()
        self._server: asyncio.Future[asyncio.Server] | None = None
        self._door: socket.socket | None = None
        self._strangers = tls.PendingHandshakes(node)
        self._keys: tls.Keys | None = None
        self._beat: asyncio.TimerHandle | None = None

    async def listen(self) -> None:
        """Only this user can enter the sockets' folder, so nobody else reaches the unpickler without the secret."""
        if not self._server:
            path = self.node.janitor.socket_path(_KIND)
            self._server = self.node.spawn(self.node.loop.create_unix_server(lambda: Connection(self).link, path))
            door = self._door = private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            door.bind(self.node.janitor.socket_path(tls.DOOR))
            door.setblocking(False)
            self.node.loop.add_reader(door.fileno(), self._open_door, door)
        await asyncio.shield(self._server)

    def _open_door(self, door: socket.socket) -> None:
        with suppress(BlockingIOError):
            for descriptor in socket.recv_fds(door, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                self._strangers.add(self._admit(socket.socket(fileno=descriptor)))

    async def _admit(self, sock: socket.socket) -> None:
        try:
            keys, connection = await self._tls(), Connection(self, local=False)
            await connection.made_by(keys.accept(sock, connection.link))
            self.watch(connection)
        except OSError:  # It has not got the secret.
            sock.close()

    async def _tls(self) -> tls.Keys:
        if not self._keys:
            from actorflow._store.driver.database import read_settings

            store = await self._access.open()
            secret = (await store.read(read_settings))["secret"]
            self._keys = await asyncio.to_thread(tls.Keys, secret, store.database.lease)
        return self._keys

    async def to(self, node_id: str, near: NodeRow | None = None) -> Connection:
        """A link to a node: one that there is already, whichever side made it, or else a new one."""
        for connection in self.connections:
            if connection.other == node_id and connection.shared and connection.pid and not connection.link.closed:
                return connection
        return await self.open(node_id, near)

    async def open(self, node_id: str, near: NodeRow | None = None) -> Connection:
        """`near` is the row of the node or of its manager, if the caller has one."""
        path = socket_path(node_id, _KIND)
        local = (not near or near.host == socket.gethostname()) and os.path.exists(path)
        gate = None if local else await self._gate_to(node_id, near)
        keys = gate and await self._tls()
        connection = Connection(self, node_id, local=local)
        try:
            if gate and keys:
                await connection.made_by(keys.connect(gate, node_id, connection.link))
                self.watch(connection)
            else:
                await connection.made_by(self.node.loop.create_unix_connection(lambda: connection.link, path))
        except OSError as error:
            where = f" at {gate[0]}:{gate[1]}" if gate else ""
            why = error.strerror or str(error) or "it does not answer"
            raise NodeDiedError(f"the node {node_id} cannot be reached{where}: {why}") from None
        return connection

    async def _gate_to(self, node_id: str, near: NodeRow | None) -> tuple[str, int]:
        """The address of a server on the node's machine, which passes connections on."""
        rows = [near] if near else []
        if not (near and near.details.get("address")) and (store := await self._access.existing()):
            from actorflow._store.queries import nodes

            live = (await store.read(nodes.list_nodes))[0]
            near = near or next((row for row in live if row.id == node_id), None)
            rows = [row for row in live if near and row.host == near.host and row.details.get("address")]
            rows.sort(key=lambda row: not near or row.id != near.details.get("manager"))
        if not rows:
            elsewhere = near and near.host != socket.gethostname()
            why = f"no node on {near.host} was started with --host" if near and elsewhere else "it is gone"
            raise NodeDiedError(f"the node {node_id} cannot be reached: {why}")
        host, port = rows[0].details["address"]
        return host, port

    def watch(self, connection: Connection) -> None:
        """Send heartbeats on a link, and cut it when the other side's stop."""
        connection.watched = True
        if not self._beat:
            self._send_beats()

    def _send_beats(self) -> None:
        self._beat = None
        if (watched := [connection for connection in self.connections if connection.watched]) and self._access.store:
            lease = self._access.store.database.lease
            self._beat = self.node.loop.call_later(lease / BEATS_IN_A_LEASE, self._send_beats)
            for connection in watched:
                connection.beat(lease)

    def has_clients(self) -> bool:
        """The nodes of a job do not count, or they would keep one another alive."""
        return any(connection.is_script or not connection.mate for connection in self.connections)

    def show_to_all(self, printed: Printed) -> None:
        for connection in self.connections:
            if connection.is_script:
                connection.link.send((OUTPUT, *printed))

    async def stop(self, grace: float) -> None:
        if self._server and self._server.done() and not self._server.exception():
            self._server.result().close()
        if self._door:
            self.node.loop.remove_reader(self._door.fileno())
            self._door.close()
        for connection in list(self.connections):
            connection.peer.say_goodbye()
            connection.link.close()
        for _ in range(int(max(grace, 5) * 100)):
            if self.connections:
                await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.link.abort()
        if self._beat:
            self._beat.cancel()

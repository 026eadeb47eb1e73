"""Links to other nodes, over which they share refs and calls: unix sockets on one machine, and TLS between machines."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from actorflow._cluster import messages
from actorflow._format.naming import PYTHON
from actorflow._model.call_state import Call
from actorflow._model.calls import service_call
from actorflow._model.objects import Failure, value_of
from actorflow._node.node import LocalNode
from actorflow._store.records import NodeRow
from actorflow._system.janitor import private, socket_path
from actorflow._system.output import Printed
from actorflow._transport import tls
from actorflow._transport.link import Link, Message
from actorflow._transport.messages import HEARTBEAT, OUTPUT, READY
from actorflow._transport.peer import Peer
from actorflow._version import __version__
from actorflow.exceptions import NodeDiedError

_KIND = "link"
BEATS_IN_A_LEASE = 10
# A node that only gives us work may just be blocking its loop, and nothing here waits for it.
_LEASES_FORGIVEN = 6
# How much printed output may wait for a node that does not read, in characters. Each write counts for a little more.
OUTPUT_BACKLOG = 1 << 20
_WRITE_OVERHEAD = 100


class JobPeer(Protocol):
    """The node at the other end of a link, when the two run one job together."""

    id: str

    def only_serves(self) -> bool:
        """Whether this node runs work for it, and waits for none from it."""


class _CountingLink(Link):
    """A link that counts the heartbeats for which the other side has been silent."""

    silence = 0  # In heartbeats. Counted, not timed, so that a node that was itself held up blames nobody.

    def data_received(self, data: bytes) -> None:
        self.silence = 0
        super().data_received(data)


class Connection:
    """One link to another node. Each side begins by saying who it is."""

    python, is_script, pid = PYTHON, False, 0
    watched = ended = False
    shared = True  # Else whoever made it will close it.
    job_peer: JobPeer | None = None
    _output_backlog = 0  # Sent since the link became congested.
    _dropped_lines = 0
    _last_dropped: Printed | None = None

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
        self.link.on_drain.append(self._report_dropped)
        self.link.send(messages.ready(self.node.node_id, __version__, PYTHON, not self.node.settings.role, os.getpid()))
        links.connections.add(self)

    def send_output(self, printed: Printed) -> None:
        """Pass on printed output. If the other node does not read, all past `OUTPUT_BACKLOG` is dropped."""
        if self.link.congested:
            self._output_backlog += len(printed.text) + _WRITE_OVERHEAD
        if self._output_backlog <= OUTPUT_BACKLOG:
            self.link.send(messages.output(printed))
        else:
            self._dropped_lines += printed.text.count("\n") or 1
            self._last_dropped = printed

    def _report_dropped(self) -> None:
        if self._last_dropped:
            text = f"[{self._dropped_lines:,} lines of output were dropped, because they were not read in time]\n"
            self.link.send(messages.output(self._last_dropped._replace(descriptor=2, text=text)))
        self._output_backlog = self._dropped_lines = 0
        self._last_dropped = None

    def tell(self, service: Callable[..., Any], *args: Any) -> Call:
        """Run `service(node, request, *args)` on the other node."""
        self.peer.submit(call := service_call(service, *args))
        return call

    async def ask(self, service: Callable[..., Any], *args: Any) -> Any:
        """Run a service on the other node, and give its reply."""
        await (ref := self.tell(service, *args).ref)._done()
        return value_of(ref._outcome)

    def _accept(self, call: Call, parent: int) -> None:
        call.caller = self
        self.node.calls.accept(call)

    def _receive(self, received: list[Message]) -> None:
        handlers = self.handlers
        with self.node.turn:
            for message in received:
                if self.link.closed:
                    break
                if handler := handlers.get(message[0]):
                    handler(*message[1:])
                else:
                    self.peer.receive(message)

    def _on_ready(self, other: str, version: str, *details: Any) -> None:
        if version == __version__:
            self.other = other
            self.python, self.is_script, self.pid = details
        else:
            self.cut(f"runs actorflow {version}, and this is {__version__}; `actorflow stop` ends it")

    def cut(self, why: str) -> None:
        """Abort the link. `why` completes a sentence about the other node."""
        self._why = why
        self.link.abort()

    def send_heartbeat(self, lease: float) -> None:
        """Send a heartbeat, and cut the link if the other side has been silent for too long."""
        if not self.link.congested:  # What waits there will show just as well that this node lives.
            self.link.send(messages.heartbeat())
        self.link.silence += 1
        if self.local and self.link.silence > 2 and (self.is_script or not _is_stopped(self.pid)):
            self.link.silence = 0  # A unix socket is never cut, so it is only busy, or held in a debugger.
        forgiven = self.is_script or (self.job_peer and self.job_peer.only_serves() and not self.peer.is_waiting())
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
        """What to tell those whose calls were lost with this link."""
        return f"the node {self.job_peer.id if self.job_peer else self.other} {self._why}"

    async def made_by(self, connecting: Awaitable[object]) -> None:
        """Await the connecting of this link, and close it if that fails."""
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
    """A node's links to other nodes, and its ends of new ones."""

    def __init__(self, node: LocalNode) -> None:
        self.node, self._storage = node, node.storage
        self.connections: set[Connection] = set()
        self._server: asyncio.Future[asyncio.Server] | None = None
        self._handoff: socket.socket | None = None
        self._handshakes = tls.PendingHandshakes(node)
        self._keys: tls.Keys | None = None
        self._heartbeat_timer: asyncio.TimerHandle | None = None

    async def listen(self) -> None:
        """Start taking links. Only this user can enter the sockets' folder, and anybody else needs the secret."""
        if not self._server:
            path = self.node.janitor.socket_path(_KIND)
            self._server = self.node.spawn(self.node.loop.create_unix_server(lambda: Connection(self).link, path))
            handoff = self._handoff = private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            handoff.bind(self.node.janitor.socket_path(tls.DOOR))
            handoff.setblocking(False)
            self.node.loop.add_reader(handoff.fileno(), self._receive_handoff, handoff)
        await asyncio.shield(self._server)

    def _receive_handoff(self, handoff: socket.socket) -> None:
        """Take a connection that this machine's server has accepted for this node."""
        with suppress(BlockingIOError):
            for descriptor in socket.recv_fds(handoff, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                self._handshakes.add(self._admit(socket.socket(fileno=descriptor)))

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

            store = await self._storage.open()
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
        """Make a new link. `near` is the row of the node or of its manager, if the caller has one."""
        path = socket_path(node_id, _KIND)
        local = (not near or near.host == socket.gethostname()) and os.path.exists(path)
        address = None if local else await self._address_of(node_id, near)
        keys = address and await self._tls()
        connection = Connection(self, node_id, local=local)
        try:
            if address and keys:
                await connection.made_by(keys.connect(address, node_id, connection.link))
                self.watch(connection)
            else:
                await connection.made_by(self.node.loop.create_unix_connection(lambda: connection.link, path))
        except OSError as error:
            where = f" at {address[0]}:{address[1]}" if address else ""
            why = error.strerror or str(error) or "it does not answer"
            raise NodeDiedError(f"the node {node_id} cannot be reached{where}: {why}") from None
        return connection

    async def _address_of(self, node_id: str, near: NodeRow | None) -> tuple[str, int]:
        """The address of a server on the node's machine, which passes connections on."""
        rows = [near] if near else []
        if not (near and near.details.get("address")) and (store := await self._storage.existing()):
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
        if not self._heartbeat_timer:
            self._send_heartbeats()

    def _send_heartbeats(self) -> None:
        self._heartbeat_timer = None
        if (watched := [connection for connection in self.connections if connection.watched]) and self._storage.store:
            lease = self._storage.store.database.lease
            self._heartbeat_timer = self.node.loop.call_later(lease / BEATS_IN_A_LEASE, self._send_heartbeats)
            for connection in watched:
                connection.send_heartbeat(lease)

    def has_clients(self) -> bool:
        """Whether anybody is linked. The nodes of a job do not count, or they would keep one another alive."""
        return any(connection.is_script or not connection.job_peer for connection in self.connections)

    def show_to_all(self, printed: Printed) -> None:
        """Send printed output to every linked script."""
        for connection in self.connections:
            if connection.is_script:
                connection.send_output(printed)

    async def stop(self, grace: float) -> None:
        if self._server and self._server.done() and not self._server.exception():
            self._server.result().close()
        if self._handoff:
            self.node.loop.remove_reader(self._handoff.fileno())
            self._handoff.close()
        for connection in list(self.connections):
            connection.peer.send_unfetched()
            connection.link.close()
        for _ in range(int(max(grace, 5) * 100)):
            if self.connections:
                await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.link.abort()
        if self._heartbeat_timer:
            self._heartbeat_timer.cancel()

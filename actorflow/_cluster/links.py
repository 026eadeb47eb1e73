"""Links to other nodes, over which they share refs and calls."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from actorflow._core.calls import Call, service_call
from actorflow._core.janitor import socket_path
from actorflow._core.node import LocalNode
from actorflow._core.objects import Failure, value_of
from actorflow._core.output import Printed
from actorflow._core.peer import OUTPUT, READY, Peer
from actorflow._version import __version__
from actorflow._wire.link import Link, Message
from actorflow._wire.naming import PYTHON
from actorflow.exceptions import NodeDiedError

_KIND = "link"


class Connection:
    """One link to another node. Each side begins by saying who it is."""

    def __init__(self, links: Links, other: str = "") -> None:
        self.node, self.other, self._links = links.node, other, links
        self.link = Link(self._receive, self._closed)
        self.peer = Peer(self.link.send, self.node.post, self.node.post, self.node.segments, is_node=True)
        self.peer.on_call = self._accept
        self.on_close: list[Callable[[], object]] = []
        self._why = "is gone, or the link to it was lost"
        self.link.send((READY, self.node.node_id, __version__, PYTHON))
        links.connections.add(self)

    async def ask(self, service: Callable[..., Any], *args: Any) -> Any:
        """Run `service(node, request, *args)` on the other node."""
        self.peer.submit(call := service_call(service, *args))
        await call.ref._done()
        return value_of(call.ref._outcome)

    def _accept(self, call: Call, parent: int) -> None:
        call.caller = self
        self.node.calls.accept(call)

    def _receive(self, messages: list[Message]) -> None:
        with self.node.turn:
            for message in messages:
                if message[0] == OUTPUT:
                    self.node.print(Printed(*message[1:]))
                elif message[0] != READY:
                    self.peer.receive(message)
                elif message[2] == __version__:
                    self.other = message[1]
                else:
                    self._why = f"runs actorflow {message[2]}, and this is {__version__}; `actorflow stop` ends it"
                    return self.link.abort()
        return None

    def _closed(self) -> None:
        self._links.connections.discard(self)
        with self.node.turn:
            self.peer.close(Failure.of(NodeDiedError(f"the node {self.other} {self._why}"), Failure.CRASH))
            for listener in self.on_close:
                listener()


class Links:
    def __init__(self, node: LocalNode) -> None:
        self.node = node
        self.connections: set[Connection] = set()
        self._made: dict[str, Connection] = {}
        self._server: asyncio.Future[asyncio.Server] | None = None

    async def listen(self) -> None:
        """Only this user can enter the socket's folder, so nobody else reaches the unpickler."""
        if not self._server:
            path = self.node.janitor.socket_path(_KIND)
            self._server = self.node.spawn(self.node.loop.create_unix_server(lambda: Connection(self).link, path))
        await asyncio.shield(self._server)

    async def to(self, node_id: str) -> Connection:
        if (connection := self._made.get(node_id)) and not connection.link.closed:
            return connection
        connection = self._made[node_id] = Connection(self, node_id)
        connection.on_close.append(lambda: self._made.pop(node_id, None))
        try:
            await self.node.loop.create_unix_connection(lambda: connection.link, socket_path(node_id, _KIND))
        except OSError as error:
            connection.link.connection_lost(error)
            raise NodeDiedError(f"the node {node_id} cannot be reached: {error.strerror}") from None
        return connection

    def show_to_all(self, printed: Printed) -> None:
        for connection in self.connections:
            connection.link.send((OUTPUT, *printed))

    async def stop(self, grace: float) -> None:
        if self._server and self._server.done() and not self._server.exception():
            self._server.result().close()
        for connection in list(self.connections):
            connection.peer.say_goodbye()
            connection.link.close()
        for _ in range(int(max(grace, 5) * 100)):
            if self.connections:
                await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.link.abort()

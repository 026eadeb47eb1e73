"""A server's one port, which hands each connection from another machine to the process that it is for.

The caller first sends the id of the node that it wants, in the clear. The server passes the socket itself to that node,
over the node's hand-off socket, and the node does the TLS handshake.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from actorflow._system.janitor import private, socket_path
from actorflow._system.tasks import TaskSupervisor
from actorflow.exceptions import NodeDiedError

HANDOFF_SOCKET = "handoff"
CONNECT_TIMEOUT = 5.0
_ID_LENGTH = 16
_ID_DIGITS = frozenset(b"0123456789abcdef")
_MOST_PENDING = 256


class PendingHandshakes:
    """Connections that have proved nothing yet. The oldest make way, so idle ones never crowd out real ones."""

    def __init__(self, tasks: TaskSupervisor) -> None:
        self._tasks = tasks
        self._pending: dict[asyncio.Task[None], None] = {}

    def add(self, handshake: Coroutine[Any, Any, None]) -> None:
        if len(self._pending) >= _MOST_PENDING:
            self._pending.pop(oldest := next(iter(self._pending)))
            oldest.cancel()
        self._pending[task := self._tasks.spawn(handshake)] = None
        task.add_done_callback(lambda task: self._pending.pop(task, None))


class Listener:
    """Listens on a server's port. It reads nothing from a connection but the id."""

    def __init__(self, host: str, port: int, tasks: TaskSupervisor) -> None:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = private(socket.create_server(address, family=family, backlog=1024))
        except OSError as error:
            raise NodeDiedError(f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port") from None
        self._socket.setblocking(False)
        self._host = None if address[0] in ("0.0.0.0", "::") else host
        self._loop, self._handshakes = asyncio.get_running_loop(), PendingHandshakes(tasks)
        self._accepting = tasks.supervise("accepting connections", self._accept)

    @property
    def address(self) -> tuple[str, int]:
        """Where other machines should connect. For a server that listens everywhere, it follows the host name."""
        return self._host or socket.gethostname(), self._socket.getsockname()[1]

    async def _accept(self) -> None:
        while True:
            try:
                sock, _ = await self._loop.sock_accept(self._socket)
            except OSError:  # The caller has left already, or this process is out of descriptors.
                await asyncio.sleep(0.05)
                continue
            self._handshakes.add(self._hand_off(sock))

    async def _hand_off(self, sock: socket.socket) -> None:
        with sock, suppress(OSError):
            async with asyncio.timeout(CONNECT_TIMEOUT):
                wanted = b""
                while len(wanted) < _ID_LENGTH and (more := await self._loop.sock_recv(sock, _ID_LENGTH - len(wanted))):
                    wanted += more
                if len(wanted) == _ID_LENGTH and _ID_DIGITS.issuperset(wanted):
                    await _pass_on(sock, socket_path(wanted.decode(), HANDOFF_SOCKET))

    async def stop(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()


async def _pass_on(sock: socket.socket, path: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handoff:
        handoff.setblocking(False)
        handoff.connect(path)
        while True:
            try:
                socket.send_fds(handoff, [b"."], [sock.fileno()])
                return
            except BlockingIOError:  # It holds only a few at a time.
                await asyncio.sleep(0.02)

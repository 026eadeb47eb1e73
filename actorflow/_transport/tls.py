"""Links between machines: mutual TLS, keyed by the store's secret, through one port for each server.

The caller first sends the id of the node that it wants, in the clear. The server hands the socket itself to that node,
which does the handshake. Both ends derive one certificate from the secret, and trust no other.
"""

from __future__ import annotations

import asyncio
import datetime
import hashlib
import re
import socket
import ssl
import tempfile
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from actorflow._node.node import LocalNode
from actorflow._system.janitor import private, socket_path
from actorflow._system.paths import user_folder
from actorflow.exceptions import NodeDiedError

DOOR = "door"  # The kind of unix socket at which a node takes the connections that are handed to it.
PATIENCE = 5.0
_HANDSHAKE_PATIENCE = 15.0
_ID = re.compile(rb"[0-9a-f]{16}")
_ID_LENGTH = 16
_MOST_STRANGERS = 256


def _identity(secret: str) -> tuple[str, bytes]:
    """The certificate and its key. Ed25519 signs without randomness, so every node makes the same one."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(b"actorflow link " + secret.encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "actorflow")])
    period = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *period).sign(key, None)
    pem = formats.Encoding.PEM
    return (
        certificate.public_bytes(pem).decode(),
        key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption()),
    )


class Keys:
    def __init__(self, secret: str, lease: float) -> None:
        self._lease = lease
        self.server, self.client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        certificate, key = _identity(secret)
        with tempfile.NamedTemporaryFile(dir=user_folder(), buffering=0) as file:  # `ssl` reads keys only from files.
            file.write(certificate.encode() + key)
            for context in (self.server, self.client):
                context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.load_cert_chain(file.name)
                context.load_verify_locations(cadata=certificate)
        self.server.num_tickets = 0

    def _tune(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # The kernel can tell a cut link from a peer that is only busy.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(self._lease * 1000))

    async def accept(self, sock: socket.socket, protocol: asyncio.Protocol) -> None:
        self._tune(sock)
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: protocol, sock, ssl=self.server, ssl_handshake_timeout=_HANDSHAKE_PATIENCE
        )

    async def connect(self, gate: tuple[str, int], node_id: str, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        sock = await self._knock(loop, gate, node_id)
        await loop.create_connection(
            lambda: protocol, sock=sock, ssl=self.client, server_hostname="", ssl_handshake_timeout=_HANDSHAKE_PATIENCE
        )

    async def _knock(self, loop: asyncio.AbstractEventLoop, gate: tuple[str, int], node_id: str) -> socket.socket:
        choices = await loop.getaddrinfo(*gate, type=socket.SOCK_STREAM)
        while True:
            family, *_, address = choices.pop(0)
            sock = socket.socket(family)
            try:
                self._tune(sock)
                async with asyncio.timeout(PATIENCE):
                    await loop.sock_connect(sock, address)
                    await loop.sock_sendall(sock, node_id.encode())
                return sock
            except BaseException as error:
                sock.close()
                if not (choices and isinstance(error, OSError)):
                    raise


class PendingHandshakes:
    """Connections that have proved nothing yet. The oldest make way, so idle ones never crowd out real ones."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._tasks: dict[asyncio.Task[None], None] = {}

    def add(self, greeting: Coroutine[Any, Any, None]) -> None:
        if len(self._tasks) >= _MOST_STRANGERS:
            self._tasks.pop(oldest := next(iter(self._tasks)))
            oldest.cancel()
        self._tasks[task := self._node.spawn(greeting)] = None
        task.add_done_callback(lambda task: self._tasks.pop(task, None))


class Listener:
    """A server's port. It reads nothing from a connection but the id."""

    def __init__(self, node: LocalNode) -> None:
        assert node.settings.address
        self._node, (host, port) = node, node.settings.address
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._listener = private(socket.create_server(address, family=family, backlog=1024))
        except OSError as error:
            raise NodeDiedError(f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port") from None
        self._listener.setblocking(False)
        everywhere = address[0] in ("0.0.0.0", "::")
        self.address = [socket.gethostname() if everywhere else host, self._listener.getsockname()[1]]
        self._strangers = PendingHandshakes(node)
        self._accepting = node.spawn(self._accept())

    async def _accept(self) -> None:
        while True:
            try:
                sock, _ = await self._node.loop.sock_accept(self._listener)
            except OSError:  # The caller has left already, or this process is out of descriptors.
                await asyncio.sleep(0.05)
                continue
            self._strangers.add(self._hand_over(sock))

    async def _hand_over(self, sock: socket.socket) -> None:
        with sock, suppress(OSError):
            wanted = b""
            async with asyncio.timeout(PATIENCE):
                while len(wanted) < _ID_LENGTH and (
                    more := await self._node.loop.sock_recv(sock, _ID_LENGTH - len(wanted))
                ):
                    wanted += more
                if _ID.fullmatch(wanted):
                    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as door:
                        door.setblocking(False)
                        door.connect(socket_path(wanted.decode(), DOOR))
                        while not _passed(door, sock):
                            await asyncio.sleep(0.02)

    async def stop(self, grace: float) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()


def _passed(door: socket.socket, sock: socket.socket) -> bool:
    with suppress(BlockingIOError):  # A door holds only a few at a time.
        return bool(socket.send_fds(door, [b"."], [sock.fileno()]))
    return False

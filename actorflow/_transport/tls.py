"""Mutual TLS between machines. Both ends derive one certificate from the store's secret, and trust no other."""

from __future__ import annotations

import asyncio
import datetime
import hashlib
import socket
import ssl
import tempfile

from actorflow._system.paths import user_folder
from actorflow._transport.handoff import CONNECT_TIMEOUT

_HANDSHAKE_TIMEOUT = 15.0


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
    """Makes TLS connections of sockets. One that cannot deliver for a `lease` is closed."""

    def __init__(self, secret: str, lease: float) -> None:
        self.lease = lease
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
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(self.lease * 1000))

    async def accept(self, sock: socket.socket, protocol: asyncio.Protocol) -> None:
        self._tune(sock)
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: protocol, sock, ssl=self.server, ssl_handshake_timeout=_HANDSHAKE_TIMEOUT
        )

    async def connect(self, server: tuple[str, int], node_id: str, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        sock = await self._dial(loop, server, node_id)
        await loop.create_connection(
            lambda: protocol, sock=sock, ssl=self.client, server_hostname="", ssl_handshake_timeout=_HANDSHAKE_TIMEOUT
        )

    async def _dial(self, loop: asyncio.AbstractEventLoop, server: tuple[str, int], node_id: str) -> socket.socket:
        choices = await loop.getaddrinfo(*server, type=socket.SOCK_STREAM)
        while True:
            family, *_, address = choices.pop(0)
            sock = socket.socket(family)
            try:
                self._tune(sock)
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    await loop.sock_connect(sock, address)
                    await loop.sock_sendall(sock, node_id.encode())
                return sock
            except BaseException as error:
                sock.close()
                if not (choices and isinstance(error, OSError)):
                    raise

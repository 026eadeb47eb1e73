"""Messages over a stream: each frame is a length and a pickled list of messages."""

from __future__ import annotations

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

Message = tuple[Any, ...]
HEADER = struct.Struct("!Q")
MAX_FRAME = 16 << 30
_WORTH_A_VIEW = 1 << 14

log = logging.getLogger("actorflow")


class FrameError(Exception):
    """The other side sent something that is not a frame."""


def frame(messages: list[Message]) -> bytes:
    body = pickle.dumps(messages, 5)
    return HEADER.pack(len(body)) + body


def _load(data: bytes | bytearray, start: int, end: int) -> Any:
    if end - start < _WORTH_A_VIEW:
        return pickle.loads(data[start:end])
    with memoryview(data) as whole, whole[start:end] as body:
        return pickle.loads(body)


class Frames:
    """Finds the messages in a stream of bytes, however it is cut up."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[Message]:
        data: bytes | bytearray = chunk
        if self._partial:
            self._partial += chunk
            data = self._partial
        messages: list[Message] = []
        start, size = 0, len(data)
        while size - start >= 8:
            (length,) = HEADER.unpack_from(data, start)
            if length > MAX_FRAME:
                raise FrameError(f"a frame of {length:,} bytes is past the limit of {MAX_FRAME:,}")
            if (end := start + 8 + length) > size:
                break
            try:
                messages += _load(data, start + 8, end)
            except Exception as error:
                raise FrameError(f"a frame cannot be read: {error!r}") from error
            start = end
        if data is self._partial:
            del self._partial[:start]
        elif start < size:
            self._partial += data[start:]
        return messages


class Link(asyncio.Protocol):
    """One end of a connection. All that is sent during one turn of the loop goes out in one write."""

    def __init__(self, on_messages: Callable[[list[Message]], None], on_close: Callable[[], None]) -> None:
        self.on_messages, self.on_close = on_messages, on_close
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._frames = Frames()
        self._outbox: list[Message] = []
        self._transport: asyncio.Transport | None = None

    def attach(self, sock: socket.socket) -> None:
        """Take over a connected socket. Messages can be sent at once."""
        self._attaching = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=sock))

    def send(self, message: Message) -> None:
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def send_now(self, messages: list[Message]) -> None:
        self._outbox += messages
        self.flush()

    def flush(self) -> None:
        if self.closed:
            self._outbox.clear()
        elif self._outbox and self._transport:
            messages, self._outbox = self._outbox, []
            if not self._transport.is_closing():
                self._transport.write(frame(messages))

    def listen(self, wanted: bool) -> None:
        """While it does not, somebody else may read the socket."""
        if self._transport and not self._transport.is_closing():
            self._transport.resume_reading() if wanted else self._transport.pause_reading()

    def close(self) -> None:
        """Close once what was sent has gone out."""
        self.flush()
        self.closed = True
        if self._transport:
            self._transport.close()

    def abort(self) -> None:
        self.closed = True
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        if self.closed:
            self._transport.abort()
        self.flush()

    def data_received(self, data: bytes) -> None:
        try:
            self.on_messages(self._frames.feed(data))
        except Exception:
            log.exception("closing a link after a message that could not be handled")
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self._transport = True, None
        self.on_close()
        del self.on_messages, self.on_close  # They refer to the link's owner, which refers to the link.

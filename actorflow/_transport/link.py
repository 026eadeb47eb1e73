"""Messages over a stream, with back-pressure. Each frame is a length and a pickled list of messages."""

from __future__ import annotations

import asyncio
import logging
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

Message = tuple[Any, ...]
HEADER = struct.Struct("!Q")
MAX_FRAME = 16 << 30
_WORTH_A_VIEW = 1 << 14
_PIECE = 1 << 18  # The most that is given to the transport in one write.
# A frame has at most this many messages, and is cut down to fewer if it passes this size.
_FRAME_MESSAGES, _FRAME_BYTES = 1024, 4 << 20

log = logging.getLogger("actorflow")


class FrameError(Exception):
    """The other side sent something that is not a frame."""


def frame(messages: list[Message]) -> bytes:
    """One frame, for a caller that writes to a socket itself."""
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
        """Take the next bytes, and give the messages of the frames that they complete."""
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
    """One end of a connection. What is sent during one turn of the loop goes out together.

    Sending never blocks and never fails. While the other side does not read, the link is `congested`: messages wait
    unpickled, so that the values in them are not copied. A sender that can hold work back should then do so until
    `on_drain` is called.
    """

    def __init__(self, on_messages: Callable[[list[Message]], None], on_close: Callable[[], None]) -> None:
        self.on_messages, self.on_close = on_messages, on_close
        self.on_drain: list[Callable[[], object]] = []
        self.closed = False
        self.congested = False
        self._loop = asyncio.get_running_loop()
        self._frames = Frames()
        self._transport: asyncio.Transport | None = None
        self._outbox: list[Message] = []
        self._unwritten: deque[memoryview] = deque()  # The rest of the frame that is being written.
        self._frame_messages = _FRAME_MESSAGES
        # Into a file, pickle passes large values on as they are, where `dumps` would copy them.
        self._pickled: list[bytes] = []
        self._pickle_file = SimpleNamespace(write=self._pickled.append)

    def attach(self, sock: socket.socket) -> None:
        """Take over a connected socket. Messages can be sent at once."""
        self._attaching = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=sock))

    def send(self, message: Message) -> None:
        """Queue a message, to go out on the next turn of the loop."""
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def send_now(self, messages: list[Message]) -> None:
        self._outbox += messages
        self.flush()

    def flush(self) -> None:
        """Write what is queued, until the link is congested."""
        transport = self._transport
        if transport is None or transport.is_closing():
            if self.closed or transport:
                self._discard()
            return
        while not self.congested:
            if self._unwritten:
                if transport.is_closing():  # An earlier piece failed.
                    return
                piece = self._unwritten.popleft()
                if len(piece) > _PIECE:
                    self._unwritten.appendleft(piece[_PIECE:])
                transport.write(piece[:_PIECE])
            elif self._outbox:
                self._begin_frame(transport)
            else:
                if self.closed:
                    transport.close()
                return

    def _begin_frame(self, transport: asyncio.Transport) -> None:
        """Pickle the oldest messages. A small frame is written at once, and a large one is left in `_unwritten`."""
        messages, parts = self._outbox, self._pickled
        if len(messages) <= self._frame_messages:
            self._outbox = []
        else:
            messages = messages[: self._frame_messages]
            del self._outbox[: self._frame_messages]
        try:
            pickle.dump(messages, self._pickle_file, 5)
            if len(parts) == 1:
                transport.write(HEADER.pack(len(parts[0])) + parts[0])
                self._frame_messages = _FRAME_MESSAGES
                return
            views = [pickle.PickleBuffer(part).raw() for part in parts]
        finally:
            parts.clear()
        size = sum(map(len, views))
        if size > _FRAME_BYTES and len(messages) > 1:  # The reader would have to hold it all at once.
            self._frame_messages = max(len(messages) * _FRAME_BYTES // (2 * size), 1)
            self._outbox[:0] = messages
        else:
            self._unwritten += [memoryview(HEADER.pack(size)), *views]

    def _discard(self) -> None:
        self._outbox.clear()
        self._unwritten.clear()

    def is_idle(self) -> bool:
        """Whether all that was sent has reached the socket."""
        if self._outbox or self._unwritten or not self._transport:
            return False
        return not self._transport.get_write_buffer_size()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._loop.call_soon(self._drain)  # The transport is in the middle of its own writing.

    def _drain(self) -> None:
        self.flush()
        if not (self.congested or self.closed):
            for listener in self.on_drain:
                listener()

    def listen(self, wanted: bool) -> None:
        """Resume or pause reading. While it is paused, somebody else may read the socket."""
        if self._transport and not self._transport.is_closing():
            if wanted:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def close(self) -> None:
        """Close once what was sent has gone out."""
        self.closed = True
        self.flush()

    def abort(self) -> None:
        """Close now, and drop what has not gone out."""
        self.closed = True
        self._discard()
        if self._transport:
            self._transport.abort()

    def never_connected(self) -> None:
        """Close a link whose connecting has failed."""
        self.abort()
        if hasattr(self, "on_close"):
            self.connection_lost(None)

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
        self._discard()
        self.on_close()
        del self.on_messages, self.on_close  # They refer to the link's owner, which refers to the link.
        self.on_drain = []

"""A replica's side of HTTP: Starlette's requests and responses, and ASGI applications."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope

from actorflow.serve._pipe import Pipe
from actorflow.serve.exceptions import BackPressureError, DeploymentUnavailableError

Headers = list[tuple[str, str]]
_TEXT = [("Content-Type", "text/plain; charset=utf-8")]
_BYTES = [("Content-Type", "application/octet-stream")]
_JSON = [("Content-Type", "application/json")]
# From version 2.4 on, a response leaves it to the server to notice that the client has gone.
_ASGI = {"version": "3.0", "spec_version": "2.4"}


# These two cross between the proxy and a replica as plain tuples, which are much cheaper to pickle.
class RequestHead(NamedTuple):
    """An HTTP request without its body."""

    method: str
    path: str
    raw_path: str
    query: str
    root: str  # The application's prefix.
    minor_version: int
    headers: Iterable[tuple[bytes, bytes]]


class Reply(NamedTuple):
    """An HTTP response, or the start of one."""

    status: int
    headers: Headers
    body: bytes
    more: bool = False  # Whether more of the body is to be pulled.


Address = tuple[Any, ...] | None  # As a socket gives it.
CRASHED = Reply(500, _TEXT, b"Internal Server Error")


def scope_of(head: RequestHead, client: Address, server: Address, state: dict[str, Any]) -> Scope:
    """A request's ASGI scope."""
    return {
        "type": "http",
        "asgi": _ASGI,
        "http_version": "1.1" if head.minor_version else "1.0",
        "method": head.method,
        "scheme": "http",
        "path": head.path,
        "raw_path": head.raw_path.encode(errors="surrogateescape"),
        "query_string": head.query.encode(errors="surrogateescape"),
        "root_path": head.root,
        "headers": [(name.lower(), value) for name, value in head.headers],
        "client": client and client[:2],
        "server": server and server[:2],
        "state": state.copy(),
    }


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON; return data, text, bytes or a Response")
    return value.tolist()


def _no_number(word: str) -> None:
    raise ValueError(f"{word} cannot be sent as JSON")


def _as_json(value: Any) -> bytes:
    import pydantic_core  # Only here, since it takes a good part of what a replica needs to start.

    data = pydantic_core.to_json(value, by_alias=True, fallback=_listed)
    if b"NaN" in data or b"Infinity" in data:  # Perhaps only within a text.
        json.loads(data, parse_constant=_no_number)
    return data


def _headers(raw: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = [(name.decode("latin-1"), _header_text(value)) for name, value in raw]
    for name, value in headers:
        if not (name.isprintable() and value.replace("\t", " ").isprintable()):
            raise ValueError(f"the response's header {name!r} has a control character")
    return headers


def _header_text(value: bytes) -> str:
    try:
        return value.decode()  # aiohttp writes UTF-8, so this keeps the bytes.
    except UnicodeDecodeError:
        return value.decode("latin-1")


def whole_reply(value: Any) -> Reply | None:
    """What a handler's result is over HTTP, or None for a response that has to be run."""
    if isinstance(value, Response):
        if type(value).__call__ is not Response.__call__ or value.background:
            return None
        if (b"content-length", b"%d" % len(value.body)) not in value.raw_headers:  # `Exchange` judges that.
            return None
        return Reply(value.status_code, _headers(value.raw_headers), bytes(value.body))
    if value is None or isinstance(value, str):
        return Reply(200, _TEXT, (value or "").encode())
    if isinstance(value, bytes | bytearray):
        return Reply(200, _BYTES, bytes(value))
    return Reply(200, _JSON, _as_json(value))


async def chunks_of(items: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
    async with aclosing(items):
        async for item in items:
            if not isinstance(item, str | bytes | memoryview):
                raise TypeError(f"over HTTP a generator must yield str or bytes, not {type(item).__name__}")
            yield item


def refusal(error: BaseException) -> Reply | None:
    """The reply for an error that stands for an HTTP status, or None for one that is a crash."""
    if isinstance(error, HTTPException):
        raw = [(name.encode(), value.encode()) for name, value in (error.headers or {}).items()]
        return Reply(error.status_code, _JSON + _headers(raw), _as_json({"detail": error.detail}))
    if isinstance(error, BackPressureError | DeploymentUnavailableError):
        return Reply(503, _TEXT, str(error).encode())
    return None


class Exchange:
    """One request's `receive` and `send`. The reply is at hand with its first chunk, and the rest goes to `pipe`."""

    pipe: Pipe | None = None
    reply: asyncio.Future[Reply]
    on_answered: Callable[[], object]
    is_answered = False
    _unsent = math.inf  # Of the length that the headers state.

    def __init__(self, method: str, body: bytes) -> None:
        self._is_head = method == "HEAD"
        self._body: bytes | None = body
        self._start: tuple[int, Headers] | None = None

    async def receive(self) -> Message:
        if self._body is None:
            await asyncio.Event().wait()  # If the client leaves, the request is cancelled.
        body, self._body = self._body, None
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            status, headers = int(message["status"]), _headers(message.get("headers", ()))
            self._start = status, headers
            lengths = (int(value) for name, value in headers if name.lower() == "content-length")
            is_bare = self._is_head or status in (204, 304)  # The length is that of a body which is left out.
            self._unsent = math.inf if is_bare else next(lengths, math.inf)
            return
        if self.is_answered or not self._start:
            return
        # Middleware sends even a small body as a stream. A client that has it all may leave before that is ended.
        body = bytes(message.get("body", b""))
        self._unsent -= len(body)
        # The client would wait for the rest, or take a part for the whole.
        if self._unsent < 0 or (0 < self._unsent < math.inf and not message.get("more_body")):
            raise ValueError("the response's body is not as long as its Content-Length says")
        more = bool(message.get("more_body")) and self._unsent > 0
        if not more:
            self.is_answered = True
            self.on_answered()
        if self.pipe:
            await self.pipe.put(body, len(body), last=not more)
        elif not self.reply.done():
            self.pipe = Pipe() if more else None
            self.reply.set_result(Reply(*self._start, body, more))

    async def fail(self, reply: Reply) -> None:
        """Send this reply instead, or abort the one that has begun."""
        if not self.reply.done():
            self.reply.set_result(reply)
        elif self.pipe and not self.pipe.closed:
            await self.pipe.put(None, 0, last=True)


class Lifespan:
    """An application's start-up and shut-down, which run in one task."""

    def __init__(self, app: ASGIApp, state: dict[str, Any]) -> None:
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: asyncio.Queue[Message | None] = asyncio.Queue()
        self._task = asyncio.ensure_future(
            app({"type": "lifespan", "asgi": _ASGI, "state": state}, self._events.get, self._answers.put)
        )
        self._task.add_done_callback(lambda _: self._answers.put_nowait(None))

    async def enter(self, stage: str) -> None:
        """Run "startup" or "shutdown". An application that just raises or returns has no lifespan."""
        if self._task.done():
            return
        self._events.put_nowait({"type": f"lifespan.{stage}"})
        answer = await self._answers.get()
        error = self._task.exception() if self._task.done() and not self._task.cancelled() else None
        if answer and answer["type"].endswith(".failed"):
            raise error or RuntimeError(answer.get("message", f"the application's {stage} failed"))

"""Requests and replies over a link. This is how a manager is spoken to, since it shares no refs or calls."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable

from actorflow._system.tasks import TaskSupervisor
from actorflow._transport.link import Link, Message
from actorflow._version import __version__
from actorflow.exceptions import ActorflowError, NodeDiedError

_HELLO, _TELL, _ASK, _REPLY, _PING, _PONG = range(6)
_PINGS_IN_A_TIMEOUT = 10
log = logging.getLogger("actorflow")

Handler = Callable[["Channel", object], object]


class ReleaseMismatchError(NodeDiedError):
    """The other process runs another release of actorflow, so trying again is no use."""


class Channel:
    """One end of a connection. `handle` gets each request of the other end, and gives the reply or an awaitable of it.

    `name` is what errors call the other end.
    """

    def __init__(self, name: str, handle: Handler, tasks: TaskSupervisor, *, local: bool = True) -> None:
        self.name, self.local = name, local
        self.on_close: list[Callable[[], object]] = []
        self.link = Link(self._receive, self._closed)
        self._handle, self._tasks = handle, tasks
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[object]] = {}
        self._loss = NodeDiedError(f"{name} is gone, or the link to it was lost")
        self._greeted = self._loop.create_future()
        self._silence = 0  # In pings. Counted, not timed, so that a process that was itself held up blames nobody.
        self._pinger: asyncio.TimerHandle | None = None
        self.link.send((_HELLO, __version__))

    @property
    def closed(self) -> bool:
        return self.link.closed

    async def greeted(self) -> None:
        """Wait until the other end has shown that it runs this release, and so can read our requests."""
        await asyncio.wait([self._greeted])
        if self.closed:
            raise self._error()

    def tell(self, request: object) -> None:
        """Send a request that has no reply."""
        self.link.send((_TELL, request))

    async def ask(self, request: object) -> object:
        """Send a request, and give the reply or raise its error. Raises `NodeDiedError` if the link is lost."""
        if self.closed:
            raise self._error()
        number = next(self._numbers)
        reply = self._pending[number] = self._loop.create_future()
        self.link.send((_ASK, number, request))
        try:
            return await reply
        finally:
            del self._pending[number]

    def watch(self, timeout: float) -> None:
        """Close the channel if the other end is ever silent for `timeout` seconds."""
        self._silence += 1
        if self._silence > _PINGS_IN_A_TIMEOUT:
            self._cut(NodeDiedError(f"{self.name} has been silent for {timeout:g} s: it is frozen, or the link is cut"))
        elif not self.closed:
            self.link.send((_PING,))
            self._pinger = self._loop.call_later(timeout / _PINGS_IN_A_TIMEOUT, self.watch, timeout)

    def close(self) -> None:
        self.link.close()

    def _cut(self, why: NodeDiedError) -> None:
        self._loss = why
        self.link.abort()

    def _error(self) -> NodeDiedError:
        return type(self._loss)(*self._loss.args)

    def _receive(self, messages: list[Message]) -> None:
        self._silence = 0
        for kind, *fields in messages:
            if self.closed:
                break
            if kind == _TELL:
                self._on_tell(*fields)
            elif kind == _ASK:
                self._on_ask(*fields)
            elif kind == _REPLY:
                self._on_reply(*fields)
            elif kind == _HELLO:
                self._on_hello(*fields)
            elif kind == _PING:
                self.link.send((_PONG,))

    def _on_hello(self, version: str) -> None:
        if version != __version__:
            why = f"{self.name} runs actorflow {version}, and this is {__version__}; `actorflow stop` ends it"
            self._cut(ReleaseMismatchError(why))
        self._greeted.set_result(None)

    def _on_tell(self, request: object) -> None:
        if inspect.iscoroutine(work := self._handle(self, request)):
            self._tasks.spawn(work)

    def _on_ask(self, number: int, request: object) -> None:
        reply = self._handle(self, request)
        if inspect.isawaitable(reply):
            self._tasks.spawn(self._reply_later(number, reply))
        else:
            self.link.send((_REPLY, number, reply, None))

    async def _reply_later(self, number: int, reply: Awaitable[object]) -> None:
        try:
            self.link.send((_REPLY, number, await reply, None))
        except ActorflowError as error:
            self.link.send((_REPLY, number, None, error))
        except Exception as error:
            log.exception("an internal error in actorflow")
            self.link.send((_REPLY, number, None, NodeDiedError(f"the manager failed to answer: {error!r}")))

    def _on_reply(self, number: int, value: object, error: Exception | None) -> None:
        if (reply := self._pending.get(number)) and not reply.done():
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(value)

    def _closed(self) -> None:
        if self._pinger:
            self._pinger.cancel()
        if not self._greeted.done():
            self._greeted.set_result(None)
        for reply in self._pending.values():
            if not reply.done():
                reply.set_exception(self._error())
        listeners, self.on_close = self.on_close, []
        for listener in listeners:
            listener()

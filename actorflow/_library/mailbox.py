"""Messages from workers on any node to the code that started them, which may reply to each.

It costs much less than an actor or a queue in between, since a message is no task and the receiver never polls.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from actorflow._execution.waiting import answer
from actorflow._model import runtime
from actorflow._model.call_state import Call
from actorflow._model.calls import ask
from actorflow._model.objects import NONE, ObjectRef
from actorflow._node.node import LocalNode

__all__ = ["Mailbox", "Message", "Sender"]

T = TypeVar("T")
_MOST_UNCONFIRMED = 64  # Messages that a worker may send before it waits for the receiver.


class Message(NamedTuple, Generic[T]):
    """What a mailbox receives. `sender` is the number that the worker was given."""

    sender: int
    content: T
    reply_to: asyncio.Future[Any] | None = None  # None if the sender does not wait.


class Mailbox(Generic[T]):
    """The receiving end. Use it on one event loop in the node's process, which need not be the node's own.

    Give workers `ref` inside a list, so that it reaches them as a ref. Once it is closed, they get `closed_reply`.
    `parse` turns what a worker sent into a message's content, so that workers can send plain data, which is cheap.
    """

    def __init__(self, closed_reply: object, parse: Callable[[Any], T]) -> None:
        self.inbox: asyncio.Queue[Message[T]] = asyncio.Queue()
        self._node = runtime.current()
        self._loop = asyncio.get_running_loop()
        self._closed_reply = closed_reply
        self._parse = parse
        self._unanswered: set[asyncio.Future[Any]] = set()  # Touched only on the node's loop.
        self.ref: ObjectRef[None] = self._node.put(NONE)
        self.ref._state = self

    def deliver_when_done(self, call: ObjectRef[Any], message: Message[T]) -> None:
        """Deliver a message when a call ends, so that the receiver hears of that after the worker's own messages."""
        call._when_done(lambda: self._deliver(message))

    def reply(self, message: Message[Any], value: object) -> None:
        """Answer a message, if its sender waits."""
        if future := message.reply_to:
            self._node.post(lambda: self._answer(future, value))

    def close(self) -> None:
        """Give `closed_reply` to every sender that waits, now or later."""

        def close_on_loop() -> None:
            self.ref._state = _Closed(self._closed_reply)
            for future in list(self._unanswered):
                self._answer(future, self._closed_reply)

        self._node.post(close_on_loop)

    def _accept(self, sender: int, content: object, wants_reply: bool) -> asyncio.Future[Any] | None:
        future: asyncio.Future[Any] | None = None
        if wants_reply:
            future = asyncio.get_running_loop().create_future()
            self._unanswered.add(future)
        self._deliver(Message(sender, self._parse(content), future))
        return future

    def _deliver(self, message: Message[T]) -> None:
        with suppress(RuntimeError):  # The receiver's loop has closed.
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, message)

    def _answer(self, future: asyncio.Future[Any], value: object) -> None:
        self._unanswered.discard(future)
        if not future.done():
            future.set_result(value)


class _Closed(NamedTuple):
    reply: object


def _receive(node: LocalNode, request: Call, sender: int, content: object, wants_reply: bool) -> object:
    """Runs on the node that owns the mailbox's ref."""
    assert request.about is not None
    mailbox = request.about._state
    if isinstance(mailbox, _Closed):
        return mailbox.reply
    assert isinstance(mailbox, Mailbox)
    return mailbox._accept(sender, content, wants_reply)


class Sender:
    """A worker's end of a mailbox. Its messages arrive in order. It is not thread-safe."""

    def __init__(self, mailbox: ObjectRef[None], number: int) -> None:
        self._mailbox = mailbox
        self._number = number
        self._unconfirmed: list[ObjectRef[Any]] = []

    def send(self, content: object, wants_reply: bool) -> Any:
        """Send a message, and return the reply, or None if it was not waited for.

        A sender that is far ahead of the receiver waits in any case. It keeps its CPU while it waits.
        """
        wants_reply = wants_reply or len(self._unconfirmed) >= _MOST_UNCONFIRMED
        request = ask(self._mailbox, _receive, self._number, content, wants_reply)
        self._unconfirmed.append(request)
        if not wants_reply:
            return None
        self.flush()
        return answer(request)

    def flush(self) -> None:
        """Wait until every message has arrived."""
        requests, self._unconfirmed = self._unconfirmed, []
        for request in reversed(requests):
            answer(request)

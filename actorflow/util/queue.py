"""A first-in, first-out queue that tasks and actors share."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from queue import Empty, Full
from typing import Any, Generic, TypeVar

import actorflow as af
from actorflow._model import options as opts
from actorflow.actor import ActorHandle
from actorflow.exceptions import ActorDiedError
from actorflow.util._common import Deadline, Timeout, can_block

__all__ = ["Empty", "Full", "Queue"]

T = TypeVar("T")
Fetch = Callable[[af.ObjectRef[Any]], Awaitable[Any]]
# How long a caller that was woken has to come back, before more are woken.
_TURN = 0.1


class _Line:
    """Callers that wait until `could_go` of them could. One that is woken may be gone, so more follow if none comes."""

    def __init__(self, could_go: Callable[[], float]) -> None:
        self._could_go = could_go
        self._turns: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._reminder: asyncio.TimerHandle | None = None
        self.unanswered = 0  # Reminders since one of them last went on.

    async def wait(self, patience: float | None) -> None:
        if patience != 0:
            self._turns[turn := asyncio.get_running_loop().create_future()] = None
            try:
                await asyncio.wait([turn], timeout=patience)
            finally:
                self._turns.pop(turn, None)

    def wake(self, count: float) -> None:
        for _ in range(int(min(count, len(self._turns)))):
            self._turns.popitem(last=False)[0].set_result(None)
        if self._turns and not self._reminder:
            self._reminder = asyncio.get_running_loop().call_later(_TURN, self._remind)

    def _remind(self) -> None:
        """Not all at once: in a busy queue with a long line, they would do little else than come back."""
        self._reminder = None
        if (count := self._could_go()) > 0:
            self.unanswered = min(self.unanswered + 1, 10)
            self.wake(count * 8**self.unanswered)


class _Buffer:
    """The queue's actor. A call that had to wait changes nothing: its caller, if still there, asks again.

    So no item goes to a caller that was cancelled or killed while it waited.
    """

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize if maxsize > 0 else float("inf")
        self._items: deque[Any] = deque()
        self._takers, self._givers = _Line(self.size), _Line(lambda: self._maxsize - len(self._items))

    def size(self) -> int:
        return len(self._items)

    async def give(self, patience: float | None, *items: Any) -> bool:
        if len(self._items) + len(items) > self._maxsize:
            await self._givers.wait(patience)
            return False
        self._items += items
        self._givers.unanswered = 0
        self._takers.wake(len(items))
        return True

    async def take(self, patience: float | None, count: int) -> list[Any] | None:
        if len(self._items) < count:
            await self._takers.wait(patience)
            return None
        self._takers.unanswered = 0
        self._givers.wake(count)
        return [self._items.popleft() for _ in range(count)]

    def put_back(self, items: list[Any]) -> None:
        self._items.extendleft(reversed(items))
        self._takers.wake(len(items))


# With a limit on calls, those that wait could shut out the one that they wait for.
_Actor = af.remote(max_concurrency=2**31 - 1)(_Buffer)


async def _blocking(ref: af.ObjectRef[T]) -> T:
    return af.get(ref)


def _block_on(work: Callable[..., Coroutine[Any, Any, T]], instead: str, *args: Any) -> T:
    """Run async logic on this thread. It waits by `af.get`, which lends a task's CPU, and so never suspends."""
    if not can_block():
        raise RuntimeError(f"this would block the node's own event loop. Write `await queue.{instead}`")
    try:
        work(_blocking, *args).send(None)
    except StopIteration as end:
        result: T = end.value
    return result


def _awaiting(ref: af.ObjectRef[T]) -> Awaitable[T]:
    return ref


class Queue(Generic[T]):
    """A queue that can be passed to tasks and actors. It holds at most `maxsize` items, or any number if that is 0.

    An actor keeps the items, and `actor_options` are its options. In async code, use the `_async` methods.
    """

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        self.maxsize: int = opts.whole(0)("maxsize", max(maxsize, 0))
        self.actor: ActorHandle[Any] | None = _Actor.options(**actor_options or {}).remote(self.maxsize)

    def put(self, item: T, block: bool = True, timeout: Timeout = None) -> None:
        """Add an item. Raises `Full` if there is no room within `timeout`, or at once with `block=False`."""
        _block_on(self._give, "put_async(item)", [item], timeout if block else 0)

    async def put_async(self, item: T, block: bool = True, timeout: Timeout = None) -> None:
        await self._give(_awaiting, [item], timeout if block else 0)

    def put_nowait(self, item: T) -> None:
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[T]) -> None:
        """Add all the items, or raise `Full` and add none."""
        _block_on(self._give, "put_async(item)", list(items), 0)

    def get(self, block: bool = True, timeout: Timeout = None) -> T:
        """Remove the oldest item. Raises `Empty` if none comes within `timeout`, or at once with `block=False`."""
        return _block_on(self._take, "get_async()", 1, timeout if block else 0)[0]

    async def get_async(self, block: bool = True, timeout: Timeout = None) -> T:
        """Like `get`. If it is cancelled, the item stays in the queue."""
        return (await self._take(_awaiting, 1, timeout if block else 0))[0]

    def get_nowait(self) -> T:
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[T]:
        """Remove that many items, or raise `Empty` and remove none."""
        return _block_on(self._take, "get_async()", opts.whole(0)("num_items", num_items), 0)

    def size(self) -> int:
        return _block_on(self._size, "size_async()")

    async def size_async(self) -> int:
        return await self._size(_awaiting)

    qsize = __len__ = size

    def empty(self) -> bool:
        return not self.size()

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def shutdown(self, force: bool = False, grace_period_s: Timeout = 5) -> None:
        """End the queue's actor: at once with `force`, else after the calls already sent have had their turn.

        Its items are dropped, and whoever waits on it gets `ActorDiedError`.
        """
        if self.actor:
            if not force and can_block():
                af.wait([self.actor.__ray_ready__.remote()], timeout=grace_period_s)
            af.kill(self.actor)
            self.actor = None

    def _live(self) -> ActorHandle[Any]:
        if self.actor is None:
            raise ActorDiedError("this queue has been shut down")
        return self.actor

    async def _size(self, fetch: Fetch) -> int:
        return int(await fetch(self._live().size.remote()))

    async def _give(self, fetch: Fetch, items: list[T], timeout: Timeout) -> None:
        actor, deadline = self._live(), Deadline(timeout)
        while not await fetch(actor.give.remote(patience := deadline.left(), *items)):
            if patience == 0:
                raise Full(f"the queue, whose maxsize is {self.maxsize}, has no room for {len(items)} more")

    async def _take(self, fetch: Fetch, count: int, timeout: Timeout) -> list[T]:
        actor, deadline = self._live(), Deadline(timeout)
        while True:
            reply = actor.take.remote(patience := deadline.left(), count)
            try:
                items: list[T] | None = await fetch(reply)
            except (asyncio.CancelledError, KeyboardInterrupt):
                _put_back(actor, reply)
                raise
            if items is not None:
                return items
            if patience == 0:
                raise Empty("the queue is empty" if count == 1 else f"the queue holds fewer than {count} items")


def _put_back(actor: ActorHandle[Any], reply: af.ObjectRef[list[Any] | None]) -> None:
    """Return the items of a reply that nobody will read. Given the ref itself, the call would hold up later ones."""

    def arrived(future: Any) -> None:
        if not future.exception() and future.result():
            actor.put_back.remote(future.result())

    reply.future().add_done_callback(arrived)

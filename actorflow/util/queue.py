"""A first-in, first-out queue that tasks and actors share."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from queue import Empty, Full
from typing import Any, Generic, TypeVar

from actorflow._api import core
from actorflow._api.handles import ActorHandle
from actorflow._model import options as opts
from actorflow._model.objects import ObjectRef
from actorflow.exceptions import ActorDiedError
from actorflow.util._common import Deadline, Timeout, can_block

__all__ = ["Empty", "Full", "Queue"]

T = TypeVar("T")
Fetch = Callable[[ObjectRef[Any]], Awaitable[Any]]
# How long a caller that was woken has to come back, before more are woken.
_WAKE_AGAIN_AFTER = 0.1


class _Waiters:
    """The callers that wait to get, or to put. `could_go` says how many of them could do so now.

    A caller that is woken may be gone, so more are woken if none comes back.
    """

    def __init__(self, could_go: Callable[[], float]) -> None:
        self._could_go = could_go
        self._futures: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        self.unanswered = 0  # Rounds of waking since one of them last came back.

    async def wait(self, time_left: float | None) -> None:
        if time_left != 0:
            self._futures[future := asyncio.get_running_loop().create_future()] = None
            try:
                await asyncio.wait([future], timeout=time_left)
            finally:
                self._futures.pop(future, None)

    def wake(self, count: float) -> None:
        for _ in range(int(min(count, len(self._futures)))):
            self._futures.popitem(last=False)[0].set_result(None)
        if self._futures and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_WAKE_AGAIN_AFTER, self._wake_more)

    def _wake_more(self) -> None:
        """Wake a growing number. If all woke at once, the callers of a busy queue would do little but come back."""
        self._timer = None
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
        self._getters, self._putters = _Waiters(self.size), _Waiters(lambda: self._maxsize - len(self._items))

    def size(self) -> int:
        return len(self._items)

    async def give(self, time_left: float | None, *items: Any) -> bool:
        if len(self._items) + len(items) > self._maxsize:
            await self._putters.wait(time_left)
            return False
        self._items += items
        self._putters.unanswered = 0
        self._getters.wake(len(items))
        return True

    async def take(self, time_left: float | None, count: int) -> list[Any] | None:
        if len(self._items) < count:
            await self._getters.wait(time_left)
            return None
        self._getters.unanswered = 0
        self._putters.wake(count)
        return [self._items.popleft() for _ in range(count)]

    def put_back(self, items: list[Any]) -> None:
        self._items.extendleft(reversed(items))
        self._getters.wake(len(items))


# With a limit on calls, those that wait could shut out the one that they wait for.
_Actor = core.remote(max_concurrency=2**31 - 1)(_Buffer)


async def _blocking(ref: ObjectRef[T]) -> T:
    return core.get(ref)


def _block_on(work: Callable[..., Coroutine[Any, Any, T]], instead: str, *args: Any) -> T:
    """Run async logic on this thread. It waits by `af.get`, which lends a task's CPU, and so never suspends."""
    if not can_block():
        raise RuntimeError(f"this would block the node's own event loop. Write `await queue.{instead}`")
    try:
        work(_blocking, *args).send(None)
    except StopIteration as end:
        result: T = end.value
    return result


def _awaiting(ref: ObjectRef[T]) -> Awaitable[T]:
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
                core.wait([self.actor.__ray_ready__.remote()], timeout=grace_period_s)
            core.kill(self.actor)
            self.actor = None

    def _live(self) -> ActorHandle[Any]:
        if self.actor is None:
            raise ActorDiedError("this queue has been shut down")
        return self.actor

    async def _size(self, fetch: Fetch) -> int:
        return int(await fetch(self._live().size.remote()))

    async def _give(self, fetch: Fetch, items: list[T], timeout: Timeout) -> None:
        actor, deadline = self._live(), Deadline(timeout)
        while not await fetch(actor.give.remote(time_left := deadline.left(), *items)):
            if time_left == 0:
                raise Full(f"the queue, whose maxsize is {self.maxsize}, has no room for {len(items)} more")

    async def _take(self, fetch: Fetch, count: int, timeout: Timeout) -> list[T]:
        actor, deadline = self._live(), Deadline(timeout)
        while True:
            reply = actor.take.remote(time_left := deadline.left(), count)
            try:
                items: list[T] | None = await fetch(reply)
            except (asyncio.CancelledError, KeyboardInterrupt):
                _put_back(actor, reply)
                raise
            if items is not None:
                return items
            if time_left == 0:
                raise Empty("the queue is empty" if count == 1 else f"the queue holds fewer than {count} items")


def _put_back(actor: ActorHandle[Any], reply: ObjectRef[list[Any] | None]) -> None:
    """Return the items of a reply that nobody will read, once it arrives.

    Passing the ref itself to the actor would hold up this caller's later calls.
    """

    def arrived(future: Any) -> None:
        if not future.exception() and future.result():
            actor.put_back.remote(future.result())

    reply.future().add_done_callback(arrived)

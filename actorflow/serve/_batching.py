"""`@serve.batch`: calls that arrive close together become one call with lists."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, overload

from actorflow._library import checks
from actorflow._library.checks import Definition
from actorflow._library.node import new_context
from actorflow._library.reporting import tamed

Function = Callable[..., Coroutine[Any, Any, Any]]
_Measure = Callable[[list[Any]], int]


class _Item(NamedTuple):
    arguments: dict[str, Any]
    answer: asyncio.Future[Any]
    arrived: float


class Batcher:
    """The queue of one function, or of one instance's method. Its limits can be changed, as in `reconfigure`."""

    def __init__(self, batched: Batched, function: Function) -> None:
        self._batched, self._function, self._signature = batched, function, inspect.signature(function)
        self._max_size, self._wait = batched.max_batch_size, batched.batch_wait_timeout_s
        self._next: list[_Item] = []  # It is filled only while it could run.
        self._waiting: deque[_Item] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def set_max_batch_size(self, size: int) -> None:
        self._max_size = checks.whole(1)("max_batch_size", size)

    def set_batch_wait_timeout_s(self, timeout: checks.Duration) -> None:
        self._wait = checks.seconds("batch_wait_timeout_s", timeout)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound, loop = self._signature.bind(*args, **kwargs), asyncio.get_running_loop()
        item = _Item(bound.arguments, loop.create_future(), loop.time())
        if (size := self._size([item])) > self._max_size:
            raise ValueError(f"one item has the size {size}, above the max_batch_size of {self._max_size}")
        self._waiting.append(item)
        self._dispatch()
        return await item.answer

    def _size(self, batch: list[_Item]) -> int:
        measure = self._batched.batch_size_fn
        return measure([next(iter(item.arguments.values())) for item in batch]) if measure else len(batch)

    def _fill(self) -> bool:
        """Move the items that fit to the next batch. Returns whether that is full."""
        batch, waiting = self._next, self._waiting
        while waiting:
            if (item := waiting.popleft()).answer.done():
                continue
            batch.append(item)
            size = self._size(batch)
            if len(batch) > 1 and (size > self._max_size or item.arguments.keys() != batch[0].arguments.keys()):
                waiting.appendleft(batch.pop())
                return True
            if size >= self._max_size:
                return True
        return False

    def _is_due(self, overdue: bool) -> bool:
        """Whether the next batch should run now, because it is full or has waited long enough."""
        if not (self._fill() or overdue):
            return False
        # Callers may have left since it began to fill, and its limit may have changed.
        if any(item.answer.done() for item in self._next) or (self._next and self._size(self._next) > self._max_size):
            self._waiting.extendleft(reversed(self._next))
            self._next = []
            if not self._fill() and not overdue:
                return False
        return bool(self._next)

    def _dispatch(self, overdue: bool = False) -> None:
        """Start the batches that are due, as far as the limit allows, and set a timer for the next."""
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        while len(self._running) < self._batched.max_concurrent_batches:
            try:
                if not self._is_due(overdue):
                    break
            except Exception as error:  # From batch_size_fn. Nobody else would ever answer these.
                _fail(self._next, error)
            else:
                # In a context of its own, so that what it calls is not cancelled along with any one request.
                self._running.add(task := loop.create_task(self._run(self._next), context=new_context()))
                task.add_done_callback(self._ended)
            self._next, overdue = [], False
        if self._next:
            self._timer = loop.call_later(
                max(self._next[0].arrived + self._wait - loop.time(), 0), self._dispatch, True
            )

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self._dispatch()

    async def _run(self, batch: list[_Item]) -> None:
        lists = {name: [item.arguments[name] for item in batch] for name in batch[0].arguments}
        bound = inspect.BoundArguments(self._signature, lists)
        try:
            results = await self._function(*bound.args, **bound.kwargs)
            count = len(results) if hasattr(results, "__len__") and not isinstance(results, dict | str) else None
            if count != len(batch):
                got = f"a {type(results).__name__}" if count is None else f"{count} results"
                raise ValueError(f"{self._batched.__name__} must return a list of {len(batch)} results, not {got}")
            for item, result in zip(batch, results, strict=True):
                if not item.answer.done():
                    item.answer.set_result(result)
        except (Exception, SystemExit) as error:
            _fail(batch, tamed(error))
        finally:
            for item in batch:
                item.answer.cancel()


def _fail(batch: list[_Item], error: Exception) -> None:
    for item in batch:
        with suppress(asyncio.InvalidStateError):
            item.answer.set_exception(error)


class Batched(Definition):
    """What `@serve.batch` makes of a function. As a method, it gives each instance a `Batcher` of its own."""

    _caches = (*Definition._caches, "_batcher")
    _batcher: Batcher | None = None

    def __init__(
        self, function: Function, size: int, wait: checks.Duration, at_once: int, measure: _Measure | None
    ) -> None:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"@serve.batch goes on an `async def` that returns a list, which {function!r} is not")
        parameters = inspect.signature(function).parameters.values()
        if any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters):
            raise TypeError(f"@serve.batch makes a list for each parameter, so {function.__name__} must name them all")
        super().__init__(function)
        self.max_batch_size = checks.whole(1)("max_batch_size", size)
        self.batch_wait_timeout_s = checks.seconds("batch_wait_timeout_s", wait)
        self.max_concurrent_batches = checks.whole(1)("max_concurrent_batches", at_once)
        self.batch_size_fn = measure

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if (key := f"<batches of {self.__qualname__}>") not in vars(instance):
            vars(instance)[key] = Batcher(self, functools.partial(self.__wrapped__, instance))
        return vars(instance)[key]

    def _own(self) -> Batcher:
        self._batcher = self._batcher or Batcher(self, self.__wrapped__)
        return self._batcher

    def set_max_batch_size(self, size: int) -> None:
        self._own().set_max_batch_size(size)

    def set_batch_wait_timeout_s(self, timeout: checks.Duration) -> None:
        self._own().set_batch_wait_timeout_s(timeout)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._own()(*args, **kwargs)


@overload
def batch(function: Function, /) -> Batched: ...
@overload
def batch(
    *,
    max_batch_size: int = 10,
    batch_wait_timeout_s: checks.Duration = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
) -> Callable[[Function], Batched]: ...
def batch(
    function: Any = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: checks.Duration = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
) -> Any:
    """Let callers pass one item and get one result from an `async def` that takes and returns lists.

    A batch runs when it has `max_batch_size` items, or `batch_wait_timeout_s` after its first one came.
    `batch_size_fn` measures a list of first arguments in some other way than by its length.
    """

    def decorate(function: Function) -> Batched:
        return Batched(function, max_batch_size, batch_wait_timeout_s, max_concurrent_batches, batch_size_fn)

    return decorate if function is None else decorate(function)

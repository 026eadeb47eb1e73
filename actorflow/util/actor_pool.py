"""Sharing out work among a set of actors."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from actorflow._api import core
from actorflow._api.handles import ActorHandle
from actorflow._model.objects import ObjectRef
from actorflow.exceptions import ActorDiedError, GetTimeoutError
from actorflow.util._common import Deadline, Timeout

__all__ = ["ActorPool"]

V = TypeVar("V")


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


class _Running(NamedTuple):
    """A call that an actor of the pool is running."""

    number: int | None  # None for a check on whether the actor lives.
    actor: ActorHandle[Any]
    refs: Any  # All that the pool's function returned.


class ActorPool:
    """Gives each piece of work to an actor that is free: `pool.map(lambda actor, x: actor.double.remote(x), values)`.

    Work that waits is handed out while you wait for a result. An actor that has died for good leaves the pool.
    """

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        self._idle = deque(actors)
        self._numbers = itertools.count()
        self._backlog: OrderedDict[int, tuple[Callable[[Any, Any], Any], Any]] = OrderedDict()
        self._running: dict[ObjectRef[Any], _Running] = {}  # By each call's last ref.
        self._wanted: OrderedDict[int, None] = OrderedDict()  # In the order submitted.
        self._finished: OrderedDict[int, _Outcome] = OrderedDict()  # In the order finished.

    def map(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """The results of `fn(actor, value)`, in the order of the values. Earlier, unfetched results are dropped."""
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Like `map`, in the order that the results are ready."""
        return self._map(fn, values, self.get_next_unordered)

    def _map(self, fn: Callable[[Any, V], Any], values: Iterable[V], fetch: Callable[[], Any]) -> Iterator[Any]:
        self._wanted.clear()
        self._finished.clear()
        for value in values:
            self.submit(fn, value)
        return (fetch() for _ in iter(self.has_next, False))

    def submit(self, fn: Callable[[Any, V], Any], value: V) -> None:
        """Call `fn(actor, value)`, which must give a ref, once an actor is free."""
        number = next(self._numbers)
        if self._idle:
            self._start(number, fn, value)
        else:
            self._backlog[number] = fn, value
        self._wanted[number] = None

    def has_next(self) -> bool:
        """Whether a result is still to be fetched, ready or not."""
        return bool(self._wanted)

    def get_next(self, timeout: Timeout = None, ignore_if_timedout: bool = False) -> Any:
        """The next result in the order submitted. Raises `TimeoutError`, and with `ignore_if_timedout` skips it."""
        return self._fetch(True, timeout, ignore_if_timedout)

    def get_next_unordered(self, timeout: Timeout = None, ignore_if_timedout: bool = False) -> Any:
        """Whichever result is ready first. Raises `TimeoutError`, and with `ignore_if_timedout` skips the oldest."""
        return self._fetch(False, timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        """Whether an actor has nothing to do."""
        return bool(self._idle)

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an actor that has nothing to do out of the pool, if there is one."""
        return self._idle.pop() if self._idle else None

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor."""
        if actor in self._idle or any(actor == call.actor for call in self._running.values()):
            raise ValueError(f"{actor} is already in this pool")
        self._free(actor)

    def _start(self, number: int, fn: Callable[[Any, V], Any], value: V) -> None:
        refs = fn(self._idle[0], value)
        last = refs[-1] if refs and isinstance(refs, list) else refs
        if not isinstance(last, ObjectRef):
            raise TypeError(f"the pool's function must give a ref, as actor.method.remote(value) does, not {refs!r}")
        self._running[last] = _Running(number, self._idle.popleft(), refs)

    def _free(self, actor: ActorHandle[Any]) -> None:
        """Make an actor idle, and give it waiting work if there is any."""
        self._idle.append(actor)
        while self._idle and self._backlog:
            number, work = self._backlog.popitem(last=False)
            try:
                self._start(number, *work)
            except Exception as error:
                self._record(number, _Outcome(error=error))

    def _record(self, number: int, outcome: _Outcome) -> None:
        if number in self._wanted:
            self._finished[number] = outcome

    def _collect(self, ref: ObjectRef[Any]) -> None:
        """Record the outcome of a call that has ended, and free its actor if that still lives."""
        number, actor, refs = self._running[ref]
        try:
            outcome = _Outcome(core.get(refs))
        except Exception as error:
            outcome = _Outcome(error=error)
        del self._running[ref]
        if number is not None:
            self._record(number, outcome)
        if not isinstance(outcome.error, ActorDiedError):
            self._free(actor)
        elif number is not None:  # It may be restarting, or have passed on the death of another.
            check = actor.__ray_ready__.remote()
            self._running[check] = _Running(None, actor, check)

    def _fetch(self, in_order: bool, timeout: Timeout, skip: bool) -> Any:
        if not self._wanted:
            raise StopIteration("the pool has no result left to fetch")
        deadline, oldest = Deadline(timeout), next(iter(self._wanted))
        while not (oldest in self._finished if in_order else self._finished):
            if not self._running:
                raise ActorDiedError("the pool has work but no live actor; give it one with push()")
            if core.wait(running := list(self._running), timeout=deadline.left())[0]:
                for ref in core.wait(running, num_returns=len(running), timeout=0)[0]:
                    self._collect(ref)
                continue
            if skip:
                del self._wanted[oldest]
            raise GetTimeoutError("the pool's next result was not ready in time" + ", and is skipped" * skip)
        number = oldest if in_order else next(iter(self._finished))
        del self._wanted[number]
        value, failure = self._finished.pop(number)
        if failure is not None:
            raise failure
        return value

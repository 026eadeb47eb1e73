"""Waiting for refs, from a thread or a coroutine. A caller that holds a CPU lends it meanwhile."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actorflow._execution.direct_channel import DirectChannel
from actorflow._model import runtime
from actorflow._model.calls import Call, ask
from actorflow._model.objects import Failure, ObjectRef, value_of
from actorflow._scheduling.deadlocks import Wait, note_wait

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

# Most waits are over by then, and so cost no message about cycles.
_FIRST_LOOK, _LAST_LOOK = 0.25, 8.0
_MANY = 200
_MOST_REFS = 1000  # In a message to the node.


def block(refs: Sequence[ObjectRef[Any]], count: int, timeout: float | None, *, until_failure: bool = False) -> None:
    """Return when `count` of these pending refs are done or the time is up; or, if asked, when one has failed."""
    own, node = runtime.scope.get(), runtime.active
    within = own or (node and node.resident)
    if node and not within and len(refs) == 1 and timeout != 0:
        return _block_on_one(node, refs[0], timeout)
    for_ever = timeout is None and isinstance(own, Call)
    if not (within and within.lends) or timeout == 0:
        return park(refs, count, timeout, until_failure, for_ever)
    ask(None, _lend, refs[:_MOST_REFS], False)
    try:
        park(refs, count, timeout, until_failure, for_ever)
    finally:
        park([ask(None, _reclaim)], 1, None, False)


def _block_on_one(node: runtime.Runtime, ref: ObjectRef[Any], timeout: float | None) -> None:
    line: object = ref._owner
    if type(line) is not DirectChannel or not line.collect(ref):
        node.awaited = ref
        try:
            park((ref,), 1, timeout, False)
        finally:
            node.awaited = None


def park(
    refs: Sequence[ObjectRef[Any]], count: int, timeout: float | None, until_failure: bool, mind_cycles: bool = False
) -> None:
    if count == len(refs) > _MANY and timeout is None and not mind_cycles:
        return _park_for_many(refs, until_failure)
    gate = threading.Lock()
    gate.acquire()
    if len(refs) == 1:
        waiters = [gate.release]
    else:
        arrivals, openings = itertools.count(1), itertools.count()

        def waiter_for(ref: ObjectRef[Any]) -> Any:
            def arrive() -> None:
                enough = next(arrivals) == count or (until_failure and type(ref._outcome) is Failure)
                if enough and not next(openings):
                    gate.release()

            return arrive

        waiters = list(map(waiter_for, refs))
    try:
        for ref, waiter in zip(refs, waiters, strict=True):
            ref._when_done(waiter)
        if not mind_cycles:
            gate.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        elif not gate.acquire(timeout=_FIRST_LOOK):
            _wait_unless_in_a_cycle(gate, Wait(refs, count, until_failure))
    finally:
        for ref, waiter in zip(refs, waiters, strict=True):
            if ref._waiters:
                ref._forget(waiter)
    return None


def _park_for_many(refs: Sequence[ObjectRef[Any]], until_failure: bool) -> None:
    """Wait for the last that is pending, and look over the others now and then: cheaper than hearing from each."""
    for ref in refs:
        if ref._owner:
            ref._owner.watch(ref)
    while refs:
        park(refs[-1:], 1, 0.02 + len(refs) / 1e6, False)
        if until_failure and Failure in {type(ref._outcome) for ref in refs}:
            return
        refs = [ref for ref in refs if ref._outcome is None]


def _wait_unless_in_a_cycle(gate: threading.Lock, wait: Wait) -> None:
    on_a_loop, pause = asyncio._get_running_loop() is not None, _FIRST_LOOK
    try:
        while True:  # A circle can also close later, when a retry falls due.
            pending = list(itertools.islice((ref for ref in wait.refs if ref._outcome is None), _MOST_REFS))
            needed = len(pending) - (len(wait.refs) - wait.needed)  # It can do without the same number as before.
            answer(ask(None, note_wait, Wait(pending, needed, wait.until_failure), on_a_loop))
            if gate.acquire(timeout=(pause := min(pause * 2, _LAST_LOOK))):
                return
    finally:
        ask(None, note_wait, None, on_a_loop)


def answer(ref: ObjectRef[Any]) -> Any:
    """The reply to a request that the node answers at once, so that lending a CPU meanwhile would be waste."""
    if ref._outcome is None:
        park([ref], 1, None, False)
    return value_of(ref._outcome)


def block_freely(ref: ObjectRef[Any]) -> None:
    """Wait for something that only other work can bring about, lending the caller's CPU to any of it."""
    ask(None, _lend, [], True)
    try:
        park([ref], 1, None, False)
    finally:
        park([ask(None, _reclaim)], 1, None, False)


async def lending(ref: ObjectRef[Any], freely: bool = False) -> None:
    ask(None, _lend, [] if freely else [ref], freely)
    try:
        await ref._done()
    finally:
        reclaimed = ask(None, _reclaim)
    await reclaimed._done()


def _lend(node: LocalNode, request: Call, refs: list[ObjectRef[Any]], freely: bool) -> None:
    if allocation := node.allocation_of(request):
        node.dispatcher.lend(allocation, refs, freely)


def _reclaim(node: LocalNode, request: Call) -> asyncio.Future[None] | None:
    if not (allocation := node.allocation_of(request)) or not allocation.waits:
        return None
    resumed: asyncio.Future[None] = node.loop.create_future()
    node.dispatcher.reclaim(allocation, lambda: None if resumed.done() else resumed.set_result(None))
    return resumed

"""Waiting for refs, from a thread or a coroutine. A caller that holds a CPU lends it meanwhile."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actorflow._core import runtime
from actorflow._core.calls import Call, ask
from actorflow._core.objects import Failure, ObjectRef, value_of

if TYPE_CHECKING:
    from actorflow._core.node import LocalNode


def block(refs: Sequence[ObjectRef[Any]], count: int, timeout: float | None, *, until_failure: bool = False) -> None:
    """Return when `count` of these pending refs are done or the time is up; or, if asked, when one has failed."""
    within = runtime.scope.get()
    if not (within and within.lends) or timeout == 0:
        return park(refs, count, timeout, until_failure)
    ask(None, _lend, refs[:1000], False)
    try:
        park(refs, count, timeout, until_failure)
    finally:
        park([ask(None, _reclaim)], 1, None, False)


def park(refs: Sequence[ObjectRef[Any]], count: int, timeout: float | None, until_failure: bool) -> None:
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
        gate.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
    finally:
        for ref, waiter in zip(refs, waiters, strict=True):
            if ref._waiters:
                ref._forget(waiter)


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
    if grant := node.grant_of(request):
        node.dispatcher.lend(grant, refs, freely)


def _reclaim(node: LocalNode, request: Call) -> asyncio.Future[None] | None:
    if not (grant := node.grant_of(request)) or not grant.waits:
        return None
    resumed: asyncio.Future[None] = node.loop.create_future()
    node.dispatcher.reclaim(grant, lambda: None if resumed.done() else resumed.set_result(None))
    return resumed

"""The node's side of a call that waits for refs: lending its CPU, and detecting that it would wait for ever."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Collection, Sequence
from typing import Any

from actorflow._model.call_state import AWAITING_ARGUMENTS, ActorBase, Call, Wait
from actorflow._model.objects import Failure, ObjectRef
from actorflow._model.specs import METHOD
from actorflow._node.dispatcher import Dispatcher
from actorflow._node.placer import Placer
from actorflow._scheduling.deadlocks import find_deadlock
from actorflow._scheduling.scheduler import Allocation
from actorflow.exceptions import CallCycleError


class Waits:
    """Implements `waiting.WaitTracker`."""

    def __init__(self, dispatcher: Dispatcher, placer: Placer, actors: Collection[ActorBase]) -> None:
        self._dispatcher, self._placer, self._actors = dispatcher, placer, actors

    def allocation_of(self, request: Call) -> Allocation[Call] | None:
        """The resources held by whoever asked for a service."""
        if isinstance(request.caller, ActorBase):
            return request.caller.allocation
        return request.parent.allocation if request.parent and request.parent.backend else None

    def lend(self, request: Call, refs: Sequence[ObjectRef[Any]], freely: bool) -> None:
        if allocation := self.allocation_of(request):
            self._dispatcher.lend(allocation, refs, freely)

    def reclaim(self, request: Call) -> Awaitable[None] | None:
        allocation = self.allocation_of(request)
        if not allocation or not allocation.waits:
            return None
        resumed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def resume() -> None:
            if not resumed.done():
                resumed.set_result(None)

        self._dispatcher.reclaim(allocation, resume)
        return resumed

    def note(self, request: Call, wait: Wait | None, on_a_loop: bool) -> Awaitable[None] | None:
        call = request.parent
        if call is None:
            return None
        if (call.actor or call).spec.options.is_async and not on_a_loop:
            return None  # Only a thread that it started is blocked.
        self.check(call, wait)
        remote_nodes = self._placer.remote_nodes
        return remote_nodes.forward_wait(call, wait) if remote_nodes else None

    def check(self, call: Call, wait: Wait | None) -> None:
        """Record what a call blocks on. Raises `CallCycleError` if that waits for it, through actors that are full."""
        call.wait = wait
        if wait and self._actors and (stuck := find_deadlock(call, _waits_for)):
            call.wait = None
            others = sorted({other.spec.label for other in stuck if other is not call})
            raise CallCycleError(
                f"{call.spec.label} would wait for ever: it blocks on {', '.join(others[:10]) or 'itself'}, which "
                "cannot finish until it has. Call the method on `self`, return the ref without waiting for it, "
                "or raise the actor's max_concurrency"
            )


def _waits_for(call: Call) -> tuple[list[Call], int]:
    """The calls that stand in this one's way, and how many of them must be able to end for it to end."""
    if call.wait:
        refs, needed = call.wait.refs, call.wait.needed
        if call.wait.until_failure and any(type(ref._outcome) is Failure for ref in refs):
            return [], 0
    elif call.state is AWAITING_ARGUMENTS:
        refs, needed = [ref for _, ref in call.deps], len(call.deps)
    elif call.spec.kind is METHOD and (actor := call.actor):
        if actor.creation:
            return [actor.creation], 1
        blocked = [other for other in actor.running_calls() if other.wait]
        slots = 1 if actor.options.is_async else actor.options.max_concurrency  # One blocked call freezes a loop.
        return blocked, len(blocked) - slots + 1
    else:
        return [], 0
    # A ref gets its answer in any case if no call here is to fill it, or if that call's time is running.
    calls = [ref._state for ref in refs if isinstance(ref._state, Call) and not ref._state.timer]
    return calls, needed - (len(refs) - len(calls))

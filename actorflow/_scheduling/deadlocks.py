"""Finding calls that block on one another in a circle, through actors that have no room for another call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._model.calls import METHOD, Call
from actorflow._model.objects import Failure, ObjectRef
from actorflow.exceptions import CallCycleError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode


class Wait(NamedTuple):
    """What a running call blocks on, with no timeout."""

    refs: Sequence[ObjectRef[Any]]
    needed: int
    until_failure: bool


def note_wait(node: LocalNode, request: Call, wait: Wait | None, on_a_loop: bool) -> Awaitable[None] | None:
    """Note what the requester blocks on, or that it no longer does. Raises if that can never come."""
    if (call := request.parent) is None:
        return None
    if (call.actor or call).spec.options.is_async and not on_a_loop:
        return None  # Only a thread that it started is blocked.
    check_wait(node, call, wait)
    return node.placer.remote_nodes.tell_of_wait(call, wait) if node.placer.remote_nodes else None


def check_wait(node: LocalNode, call: Call, wait: Wait | None) -> None:
    call.wait = wait
    if wait and node.actors and (stuck := _stuck_with(call)):
        call.wait = None
        others = sorted({other.spec.label for other in stuck if other is not call})
        raise CallCycleError(
            f"{call.spec.label} would wait for ever: it blocks on {', '.join(others[:10]) or 'itself'}, which cannot "
            "finish until it has. Call the method on `self`, return the ref without waiting for it, "
            "or raise the actor's max_concurrency"
        )


def _needs(call: Call) -> tuple[list[Call], int]:
    """The calls that stand in this one's way, and how many of them must be able to end for it to end."""
    if call.wait:
        refs, needed, until_failure = call.wait
        if until_failure and any(type(ref._outcome) is Failure for ref in refs):
            return [], 0
    elif call.unready:
        refs, needed = [ref for _, ref in call.deps], len(call.deps)
    elif call.spec.kind == METHOD and (actor := call.actor):
        if actor.creation:
            return [actor.creation], 1
        blocked = [other for other in actor.running if other.wait]
        room = 1 if actor.options.is_async else actor.options.max_concurrency  # One blocked call freezes a loop.
        return blocked, len(blocked) - room + 1
    else:
        return [], 0
    # A ref gets its answer in any case if no call here is to fill it, or if that call's time is running.
    calls = [ref._state for ref in refs if isinstance(ref._state, Call) and not ref._state.timer]
    return calls, needed - (len(refs) - len(calls))


def _stuck_with(start: Call) -> list[Call]:
    """The calls that can never end, among those that `start` depends on. Empty if `start` can end."""
    missing: dict[Call, int] = {}
    dependents: defaultdict[Call, list[Call]] = defaultdict(list)
    unseen = [start]
    while unseen:
        if (call := unseen.pop()) not in missing:
            others, missing[call] = _needs(call)
            unseen += others
            for other in others:
                dependents[other].append(call)
    free = [call for call, count in missing.items() if count <= 0]
    while free:
        for call in dependents[free.pop()]:
            missing[call] -= 1
            if missing[call] == 0:
                free.append(call)
    return [call for call, count in missing.items() if count > 0] if missing[start] > 0 else []

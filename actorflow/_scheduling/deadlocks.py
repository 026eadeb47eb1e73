"""Deadlock detection on a graph of who waits for whom. The caller describes the graph, and nothing here does I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def find_deadlock(start: T, waits_for: Callable[[T], tuple[Sequence[T], int]]) -> list[T]:
    """List the waiters that can never go on, among those that `start` depends on. It is empty if `start` can go on.

    `waits_for(waiter)` gives those that the waiter waits for, and how many of them must end before it can: all of them
    for `get`, one for a free slot, and none if it does not wait.

    The list begins with `start`. Where each waits for one other, it is in the order of waiting.
    """
    missing: dict[T, int] = {}
    dependents: defaultdict[T, list[T]] = defaultdict(list)
    unseen = [start]
    while unseen:
        waiter = unseen.pop()
        if waiter not in missing:
            others, missing[waiter] = waits_for(waiter)
            unseen += others
            for other in others:
                dependents[other].append(waiter)

    # Let each that can end do so, which may free those that wait for it. The rest are stuck.
    free = [waiter for waiter, count in missing.items() if count <= 0]
    while free:
        for waiter in dependents[free.pop()]:
            missing[waiter] -= 1
            if missing[waiter] == 0:
                free.append(waiter)
    if missing[start] <= 0:
        return []
    return [waiter for waiter, count in missing.items() if count > 0]

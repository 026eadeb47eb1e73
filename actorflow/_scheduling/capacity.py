"""What a scheduler has free, and so whether a call could start there. Also how a group's bundles are laid out.

A scheduler keeps its own `Capacity`, and sends copies to the other nodes of its job, which reckon with them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from actorflow._scheduling.resources import CPU, Amounts, Gpu, ResourceRequest, add, fit, minus, shown

Place = TypeVar("Place")


class Capacity:
    def __init__(self, size: Amounts, max_workers: int = 1) -> None:
        self.size = size
        self.free = {CPU: 0, **size}  # Below zero while more is in use than a manager's lease allows.
        self.pinned: Amounts = {}  # What actors and bundles hold.
        self.withheld: Amounts = {}  # The part of its size that it may not use just now, since it shares a machine.
        self.contested: Amounts = {}  # The part of that which other jobs' tasks use, and would give up if asked.
        self.max_workers = max_workers
        self.lent = 0  # How much of the free CPU belongs to blocked calls.
        self.running = 0  # Tasks that are not blocked.
        # By depth: the CPU that counts against calls there, and the workers that tasks there occupy.
        self.cpu_at: dict[int, int] = {}
        self.workers_at: dict[int, int] = {}

    @staticmethod
    def from_fields(fields: Mapping[str, object]) -> Capacity:
        """The reverse of `vars`. A message carries the fields, which pickle much faster than an instance."""
        capacity = object.__new__(Capacity)
        vars(capacity).update(fields)
        return capacity

    def copy(self) -> Capacity:
        twin = Capacity.from_fields(vars(self))
        twin.free, twin.cpu_at, twin.workers_at = dict(self.free), dict(self.cpu_at), dict(self.workers_at)
        twin.pinned = dict(self.pinned)
        return twin

    def with_less_withheld(self, offered: Amounts, withheld: Amounts, contested: Amounts) -> Capacity:
        """A copy that counts as free what a manager would lease at once. `withheld` is the rest."""
        twin = self.copy()
        add(twin.free, offered)
        twin.withheld, twin.contested = withheld, contested
        return twin

    def with_contested(self) -> Capacity:
        """What would be free after asking other jobs to give way."""
        if not self.contested:
            return self
        twin = self.copy()
        add(twin.free, self.contested)
        return twin

    def available(self) -> dict[str, float]:
        return shown(self.free)

    def could_ever_fit(self, needs: ResourceRequest) -> bool:
        return fit(needs, self.size) is not None

    def fits_once_tasks_end(self, needs: ResourceRequest) -> bool:
        return fit(needs, minus(self.size, self.withheld, self.pinned)) is not None

    def is_out_of_workers(self, needs: ResourceRequest, depth: int) -> bool:
        return needs.in_worker and not needs.for_life and self.workers_at.get(depth, 0) >= self.max_workers

    def fit(
        self, needs: ResourceRequest, depth: int, *, borrow: bool = True, usable: Callable[[Gpu], bool] | None = None
    ) -> Amounts | None:
        """What a call would take, or None if it cannot start. Without `borrow`, lent CPUs count as taken."""
        if needs.cpu:
            if self.cpu_at.get(depth, 0) + needs.cpu > self.size.get(CPU, 0):
                return None
            if not borrow and needs.cpu > self.free[CPU] - self.lent:
                return None
        return None if self.is_out_of_workers(needs, depth) else fit(needs, self.free, usable)

    def fits(self, needs: ResourceRequest, depth: int, *, borrow: bool = True) -> bool:
        return self.fit(needs, depth, borrow=borrow) is not None

    def take(self, needs: ResourceRequest, depth: int, amounts: Amounts, count: int = 1) -> None:
        add(self.free, amounts, -count)
        self.cpu_at[depth] = self.cpu_at.get(depth, 0) + needs.cpu * count
        if needs.in_worker and not needs.for_life:
            self.workers_at[depth] = self.workers_at.get(depth, 0) + count

    def promise(self, needs: ResourceRequest, depth: int, count: int = 1) -> None:
        """Count calls as started, although there may be no room for them all."""
        self.take(needs, depth, {CPU: needs.cpu, **dict(needs.other)}, count)
        for _ in range(count if needs.gpu else 0):
            add(self.free, fit(ResourceRequest(gpu=needs.gpu), self.free) or {}, -1)


def lay_out(
    bundles: Mapping[int, ResourceRequest],
    strategy: str,
    capacities: Mapping[Place, Capacity],
    holders: Collection[Place],
    depth: int,
) -> dict[int, Place] | None:
    """A place for each bundle, or None if they do not all fit. `holders` have the group's other bundles."""
    if strategy in ("PACK", "STRICT_PACK"):
        for place in holders or capacities:
            if place in capacities and (whole := _fill(bundles, "PACK", {place: capacities[place]}, holders, depth)):
                return whole
    return None if strategy == "STRICT_PACK" else _fill(bundles, strategy, capacities, holders, depth)


def _fill(
    bundles: Mapping[int, ResourceRequest],
    strategy: str,
    capacities: Mapping[Place, Capacity],
    holders: Collection[Place],
    depth: int,
) -> dict[int, Place] | None:
    left = {place: capacity.copy() for place, capacity in capacities.items()}
    counts, layout = Counter(holders), {}
    sign = -1 if strategy == "PACK" else 1

    def fitting(needs: ResourceRequest) -> list[Place]:
        return [place for place, capacity in left.items() if capacity.fits(needs, depth)]

    # Those with the fewest choices first, so that a bundle that could go anywhere does not take another's only place.
    for index in sorted(bundles, key=lambda index: (len(fitting(bundles[index])), -bundles[index].cpu)):
        places = [place for place in fitting(bundles[index]) if strategy != "STRICT_SPREAD" or not counts[place]]
        if not places:
            return None
        place = layout[index] = min(places, key=lambda place: sign * counts[place])
        counts[place] += 1
        left[place].promise(bundles[index], depth)
    return layout

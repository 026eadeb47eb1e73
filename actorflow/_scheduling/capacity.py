"""What a scheduler has free, as another node can reckon with it, and how a group's bundles are laid out. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

from actorflow._scheduling.scheduler import UNIT, Load, ResourceRequest


class Capacity:
    """A scheduler's load, less what has been promised since it was measured."""

    def __init__(self, load: Load) -> None:
        size, self.cpu, self.lent, cpu_at, self._max_workers, workers_at, gpus, other, self.running = load
        self.size = ResourceRequest(*size)
        self._cpu_at, self._workers_at = dict(cpu_at), dict(workers_at)
        self._gpus, self._other = list(gpus), dict(other)

    @classmethod
    def empty(cls, size: ResourceRequest) -> Capacity:
        gpus = [UNIT] * (size.gpu // UNIT)
        return cls((size[:3], size.cpu, 0, {}, 1, {}, gpus, dict(size.other), 0))

    def available(self) -> dict[str, float]:
        return ResourceRequest(max(self.cpu, 0), sum(self._gpus), tuple(self._other.items())).amounts()

    def fits(self, needs: ResourceRequest, depth: int, *, borrow: bool = True) -> bool:
        """Without `borrow`, the CPUs of blocked jobs count as taken."""
        if needs.cpu:
            unclaimed = self.size.cpu - self._cpu_at.get(depth, 0)
            if needs.cpu > min(self.cpu if borrow else self.cpu - self.lent, unclaimed):
                return False
        if needs.in_worker and not needs.for_life and self._workers_at.get(depth, 0) >= self._max_workers:
            return False
        if needs.gpu and self._devices(needs) is None:
            return False
        return not needs.other or all(units <= self._other.get(name, 0) for name, units in needs.other)

    def _devices(self, needs: ResourceRequest) -> list[int] | None:
        each, count = min(needs.gpu, UNIT), -(-needs.gpu // UNIT)
        found = sorted((free, place) for place, free in enumerate(self._gpus) if free >= each)[:count]
        return [place for _, place in found] if len(found) == count else None

    def take(self, needs: ResourceRequest, depth: int, count: int = 1) -> None:
        self.cpu -= needs.cpu * count
        self._cpu_at[depth] = self._cpu_at.get(depth, 0) + needs.cpu * count
        if needs.in_worker and not needs.for_life:
            self._workers_at[depth] = self._workers_at.get(depth, 0) + count
        for name, units in needs.other:
            self._other[name] = self._other.get(name, 0) - units * count
        for _ in range(count if needs.gpu else 0):
            for place in self._devices(needs) or ():
                self._gpus[place] -= min(needs.gpu, UNIT)


def lay_out(
    bundles: Mapping[int, ResourceRequest],
    strategy: str,
    rooms: Mapping[Any, Capacity],
    holders: Collection[Any],
    depth: int,
) -> dict[int, Any] | None:
    """A key of `rooms` for each bundle, or None if they do not all fit. `holders` have the group's other bundles."""
    if strategy.endswith("PACK"):
        for site in holders or rooms:
            if site in rooms and (whole := _fill(bundles, "PACK", {site: deepcopy(rooms[site])}, holders, depth)):
                return whole
    if strategy == "STRICT_PACK":
        return None
    return _fill(bundles, strategy, {site: deepcopy(room) for site, room in rooms.items()}, holders, depth)


def _fill(
    bundles: Mapping[int, ResourceRequest],
    strategy: str,
    rooms: Mapping[Any, Capacity],
    holders: Collection[Any],
    depth: int,
) -> dict[int, Any] | None:
    counts, layout = Counter(holders), {}
    sign = -1 if strategy == "PACK" else 1

    def fitting(needs: ResourceRequest) -> list[Any]:
        return [site for site, room in rooms.items() if room.fits(needs, depth)]

    # The choosiest first, so that a bundle that could go anywhere does not take the only place of another.
    for index in sorted(bundles, key=lambda index: (len(fitting(bundles[index])), -bundles[index].cpu)):
        sites = [site for site in fitting(bundles[index]) if strategy != "STRICT_SPREAD" or not counts[site]]
        if not sites:
            return None
        site = layout[index] = min(sites, key=lambda site: sign * counts[site])
        counts[site] += 1
        rooms[site].take(bundles[index], depth)
    return layout

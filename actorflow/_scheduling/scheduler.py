"""Decides what runs next on one node. It does no I/O and reads no clock.

The rules:

- Jobs start by priority, then deepest first, then in the order they came. One that does not fit is passed over.
- The CPUs of running jobs never add up to more than the node has.
- A blocked job lends its CPU, but still counts against jobs at its own depth. So its children can start at once and
  its siblings cannot, which keeps the number of processes to the CPUs times the depth.
- When lent CPUs stay idle, blocked jobs stop counting against their siblings, up to `max_workers` at each depth.
- A job takes its CPU back before it goes on, ahead of any new job. If actors now hold it for life, it goes on without.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple, Protocol

UNIT = 10_000  # Amounts are whole ten-thousandths, so that fractions add up exactly.
PATIENCE = 0.1
# While other jobs run they may be about to unblock the waiters, so more processes are started more reluctantly.
PATIENCE_WHILE_BUSY = 2.0
_PRIORITY_SHIFT = 48
_arrivals = itertools.count(1)  # One for all schedulers, since a job keeps its rank when it moves between them.
# Plain data, as it goes to other nodes often. `Room` reads it.
Load = tuple[Any, ...]


class ResourceRequest(NamedTuple):
    cpu: int = 0
    gpu: int = 0
    other: tuple[tuple[str, int], ...] = ()
    for_life: bool = False
    in_worker: bool = True
    group: Hashable = None

    def amounts(self) -> dict[str, float]:
        return {name: units / UNIT for name, units in (("CPU", self.cpu), ("GPU", self.gpu), *self.other) if units}

    def within(self, size: ResourceRequest) -> bool:
        if self.cpu > size.cpu or self.gpu > size.gpu:
            return False
        return not self.other or all(units <= dict(size.other).get(name, 0) for name, units in self.other)


class Schedulable(Protocol):
    depth: int
    rank: int
    lane: ReadyQueue | None


class DeviceLocks(Protocol):
    """Settles which of a machine's nodes may hand out a device or resource just now."""

    def take(self, name: str) -> bool: ...

    def drop(self, name: str) -> None: ...


class ReadyQueue:
    """The waiting jobs of one shape and depth. A job that has left is skipped when it comes to the top."""

    def __init__(self, scheduler: Scheduler, shape: ResourceRequest, depth: int) -> None:
        self.scheduler, self.shape, self.depth = scheduler, shape, depth
        self.heap: list[tuple[int, Any]] = []
        self.size = 0

    def top(self) -> Any:
        while self.heap[0][1].lane is not self:
            heappop(self.heap)
        return self.heap[0][1]

    def order(self) -> tuple[int, int, int]:
        rank = self.top().rank
        return rank >> _PRIORITY_SHIFT, -self.depth, rank


class Allocation:
    """Resources set aside for a job, and for the jobs of its lane that follow it."""

    gpus: Sequence[str] = ()
    waits = 0  # How many of its threads or coroutines are blocked.
    lent = False
    counted = True  # Against jobs at its depth.
    released = False

    def __init__(self, scheduler: Scheduler, shape: ResourceRequest, depth: int) -> None:
        self.scheduler, self.shape, self.depth, self.cpu = scheduler, shape, depth, shape.cpu


class Scheduler:
    def __init__(
        self, cpus: int, gpus: Iterable[str], other: Mapping[str, int], max_workers: int, claims: DeviceLocks
    ) -> None:
        self.cpus = self.share = cpus  # The share is lower while other nodes of the machine need CPUs too.
        self.max_workers, self.claims = max_workers, claims
        self.free_gpus = dict.fromkeys(gpus, UNIT)
        self.other, self.free_other = dict(other), dict(other)
        self.used = self.used_for_life = self.running = self.grants = 0
        self.lanes: dict[tuple[ResourceRequest, int], ReadyQueue] = {}
        self.lenders: set[Allocation] = set()
        self.events = 0  # Rises whenever anything starts, ends or blocks.
        self._cpu_at: Counter[int] = Counter()
        self._workers_at: Counter[int] = Counter()
        self.resuming: deque[tuple[Allocation, Callable[[], object]]] = deque()
        self._quiet = (0, 0.0)

    def size(self) -> ResourceRequest:
        return ResourceRequest(self.cpus, len(self.free_gpus) * UNIT, tuple(self.other.items()))

    def totals(self) -> dict[str, float]:
        return self.size().amounts()

    def load(self) -> Load:
        limit = self.cpus if self.used == self.used_for_life else self.share
        return (
            (self.cpus, len(self.free_gpus) * UNIT, tuple(self.other.items())),
            0 if self.resuming else limit - self.used,
            sum([grant.cpu for grant in self.lenders]),
            dict(self._cpu_at),
            self.max_workers,
            dict(self._workers_at),
            list(self.free_gpus.values()),
            dict(self.free_other),
            self.running,
        )

    def available(self) -> dict[str, float]:
        return ResourceRequest(
            self.cpus - self.used, sum(self.free_gpus.values()), tuple(self.free_other.items())
        ).amounts()

    def could_ever_fit(self, shape: ResourceRequest) -> bool:
        return (
            shape.cpu <= self.cpus
            and shape.gpu <= len(self.free_gpus) * UNIT
            and all(units <= self.other.get(name, 0) for name, units in shape.other)
        )

    def add(self, job: Schedulable, shape: ResourceRequest, priority: int = 0) -> None:
        """Queue a job. One that was queued before gets its old place back."""
        lane = self.lanes.get((shape, job.depth))
        if lane is None:
            lane = self.lanes[shape, job.depth] = ReadyQueue(self, shape, job.depth)
        rank = job.rank = job.rank or next(_arrivals) - (priority << _PRIORITY_SHIFT)
        job.lane = lane
        lane.size += 1
        heappush(lane.heap, (rank, job))

    def remove(self, job: Schedulable) -> None:
        lane, job.lane = job.lane, None
        if lane:
            lane.size -= 1
            if not lane.size:
                del self.lanes[lane.shape, lane.depth]

    def deepen(self, job: Schedulable, depth: int) -> None:
        """Make a job that a blocked one waits for count as its child."""
        if job.depth < depth:
            lane, job.depth = job.lane, depth
            if lane:
                lane.scheduler.remove(job)
                lane.scheduler.add(job, lane.shape)

    def pick(self) -> tuple[Any, Allocation] | None:
        """The next job to start, with its resources."""
        for lane in sorted(self.lanes.values(), key=ReadyQueue.order) if len(self.lanes) > 1 else self.lanes.values():
            if self.fits(lane.shape, lane.depth) and (grant := self._grant(lane.shape, lane.depth)):
                return self.take(lane, 1)[0], grant
        return None

    def try_grant(self, shape: ResourceRequest, depth: int) -> Allocation | None:
        """Resources for something that waits elsewhere."""
        return self._grant(shape, depth) if self.fits(shape, depth) else None

    def more(self, grant: Allocation, most: int) -> list[Any]:
        """Further jobs to run on a grant, unless its resources would serve better elsewhere."""
        lane = self.lanes.get((grant.shape, grant.depth))
        if not lane or self.resuming or grant.lent or grant.cpu < grant.shape.cpu or self.used > self.share:
            return []
        if len(self.lanes) > 1:
            order = lane.order()
            for other in self.lanes.values():
                if other.order() < order and other.shape.cpu <= self.share - self.used_for_life:
                    return []
        self.events += 1
        return self.take(lane, min(most, (lane.size + 1) // 2))  # Half is left for the other workers.

    def take(self, lane: ReadyQueue, count: int) -> list[Any]:
        jobs: list[Any] = []
        heap = lane.heap
        while len(jobs) < count:
            job = heappop(heap)[1]
            if job.lane is lane:
                job.lane = None
                jobs.append(job)
        lane.size -= count
        if not lane.size:
            del self.lanes[lane.shape, lane.depth]
        return jobs

    def fits(self, shape: ResourceRequest, depth: int) -> bool:
        if shape.cpu and (self.resuming or not self._has_cpu(shape.cpu) or self._is_full(shape, depth)):
            return False
        if self.is_capped(shape, depth):
            return False
        return not shape.other or all(units <= self.free_other[name] for name, units in shape.other)

    def _has_cpu(self, cpu: int) -> bool:
        # Whatever the share, a node may run one job, or it could wait for ever on the other nodes.
        return self.used + cpu <= (self.cpus if self.used == self.used_for_life else self.share)

    def _is_full(self, shape: ResourceRequest, depth: int) -> bool:
        return self._cpu_at[depth] + shape.cpu > self.cpus

    def is_capped(self, shape: ResourceRequest, depth: int) -> bool:
        return shape.in_worker and not shape.for_life and self._workers_at[depth] >= self.max_workers

    def _grant(self, shape: ResourceRequest, depth: int) -> Allocation | None:
        grant = Allocation(self, shape, depth)
        if (shape.gpu or shape.other) and not self._take_devices(grant):
            return None
        self.grants += 1
        self._cpu_at[depth] += shape.cpu
        self._workers_at[depth] += shape.in_worker and not shape.for_life
        self._run(grant, 1)
        return grant

    def _take_devices(self, grant: Allocation) -> bool:
        shape, gpus = grant.shape, list[str]()
        each, count = min(shape.gpu, UNIT), -(-shape.gpu // UNIT)
        # The fullest device that fits, so that fractions leave whole devices free.
        for name in sorted(self.free_gpus, key=self.free_gpus.__getitem__):
            if len(gpus) < count and self.free_gpus[name] >= each and self.claims.take(f"GPU-{name}"):
                gpus.append(name)
        granted = len(gpus) == count and all(self.claims.take(name) for name, _ in shape.other)
        grant.gpus = gpus
        self._change_devices(grant, -1 if granted else 0)
        return granted

    def _change_devices(self, grant: Allocation, sign: int) -> None:
        for name in grant.gpus:
            self.free_gpus[name] += sign * min(grant.shape.gpu, UNIT)
            if self.free_gpus[name] == UNIT:
                self.claims.drop(f"GPU-{name}")
        for name, units in grant.shape.other:
            self.free_other[name] += sign * units
            if self.free_other[name] == self.other[name]:
                self.claims.drop(name)

    def _run(self, grant: Allocation, sign: int) -> None:
        self.events += 1
        self.used += sign * grant.cpu
        if grant.shape.for_life:
            self.used_for_life += sign * grant.cpu
        else:
            self.running += sign

    def _count(self, grant: Allocation, counted: bool) -> None:
        self._cpu_at[grant.depth] += (counted - grant.counted) * grant.cpu
        grant.counted = counted

    def release(self, grant: Allocation) -> None:
        shape, grant.released = grant.shape, True
        self.grants -= 1
        if grant.lent:
            self.lenders.discard(grant)
        else:
            self._run(grant, -1)
        self._count(grant, False)
        self._workers_at[grant.depth] -= shape.in_worker and not shape.for_life
        if shape.gpu or shape.other:
            self._change_devices(grant, 1)

    def block(self, grant: Allocation, freely: bool = False) -> None:
        """The job waits. It lends its CPU to deeper jobs or, if `freely`, to any."""
        grant.waits += 1
        if not grant.lent and not grant.released:
            grant.lent = True
            self.lenders.add(grant)
            self._run(grant, -1)
            self._count(grant, not freely)

    def unblock(self, grant: Allocation, go_on: Callable[[], object]) -> None:
        """The job's wait is over. `resume` will call `go_on` when it has its CPU again."""
        grant.waits -= 1
        self.resuming.append((grant, go_on))

    def resume(self) -> None:
        for _ in range(len(self.resuming)):
            grant, go_on = self.resuming.popleft()
            # While another of its threads or coroutines still waits, taking the CPU back could starve that one.
            if grant.lent and not grant.released and not grant.waits:
                if self.used_for_life + grant.cpu > self.cpus:
                    self._count(grant, False)
                    grant.cpu = 0
                elif not self._has_cpu(grant.cpu):
                    self.resuming.append((grant, go_on))
                    continue
                grant.lent = False
                self.lenders.discard(grant)
                self._count(grant, True)
                self._run(grant, 1)
            go_on()

    def quiet_for(self, now: float) -> float:
        """How long nothing has started, ended or blocked, as far as calls of this method can tell."""
        if self._quiet[0] != self.events:
            self._quiet = self.events, now
        return now - self._quiet[1]

    def tick(self, now: float) -> None:
        if self.quiet_for(now) >= (PATIENCE_WHILE_BUSY if self.running else PATIENCE):
            for grant in self.lenders:
                self._count(grant, False)

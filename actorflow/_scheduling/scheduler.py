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
    ready_queue: ReadyQueue | None


class DeviceLocks(Protocol):
    """Settles which of a machine's nodes may hand out a device or resource just now."""

    def take(self, name: str) -> bool: ...

    def drop(self, name: str) -> None: ...


class ReadyQueue:
    """The waiting jobs of one shape and depth. A job that has left is skipped when it comes to the top."""

    def __init__(self, scheduler: Scheduler, needs: ResourceRequest, depth: int) -> None:
        self.scheduler, self.needs, self.depth = scheduler, needs, depth
        self.heap: list[tuple[int, Any]] = []
        self.size = 0

    def top(self) -> Any:
        while self.heap[0][1].ready_queue is not self:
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

    def __init__(self, scheduler: Scheduler, needs: ResourceRequest, depth: int) -> None:
        self.scheduler, self.needs, self.depth, self.cpu = scheduler, needs, depth, needs.cpu


class Scheduler:
    def __init__(
        self, cpus: int, gpus: Iterable[str], other: Mapping[str, int], max_workers: int, device_locks: DeviceLocks
    ) -> None:
        self.cpus = self.share = cpus  # The share is lower while other nodes of the machine need CPUs too.
        self.max_workers, self.device_locks = max_workers, device_locks
        self.free_gpus = dict.fromkeys(gpus, UNIT)
        self.other, self.free_other = dict(other), dict(other)
        self.used = self.used_for_life = self.running = self.allocations = 0
        self.queues: dict[tuple[ResourceRequest, int], ReadyQueue] = {}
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
            sum([allocation.cpu for allocation in self.lenders]),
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

    def could_ever_fit(self, needs: ResourceRequest) -> bool:
        return (
            needs.cpu <= self.cpus
            and needs.gpu <= len(self.free_gpus) * UNIT
            and all(units <= self.other.get(name, 0) for name, units in needs.other)
        )

    def add(self, job: Schedulable, needs: ResourceRequest, priority: int = 0) -> None:
        """Queue a job. One that was queued before gets its old place back."""
        queue = self.queues.get((needs, job.depth))
        if queue is None:
            queue = self.queues[needs, job.depth] = ReadyQueue(self, needs, job.depth)
        rank = job.rank = job.rank or next(_arrivals) - (priority << _PRIORITY_SHIFT)
        job.ready_queue = queue
        queue.size += 1
        heappush(queue.heap, (rank, job))

    def remove(self, job: Schedulable) -> None:
        queue, job.ready_queue = job.ready_queue, None
        if queue:
            queue.size -= 1
            if not queue.size:
                del self.queues[queue.needs, queue.depth]

    def deepen(self, job: Schedulable, depth: int) -> None:
        """Make a job that a blocked one waits for count as its child."""
        if job.depth < depth:
            queue, job.depth = job.ready_queue, depth
            if queue:
                queue.scheduler.remove(job)
                queue.scheduler.add(job, queue.needs)

    def pick(self) -> tuple[Any, Allocation] | None:
        """The next job to start, with its resources."""
        for queue in (
            sorted(self.queues.values(), key=ReadyQueue.order) if len(self.queues) > 1 else self.queues.values()
        ):
            if self.fits(queue.needs, queue.depth) and (allocation := self._allocate(queue.needs, queue.depth)):
                return self.take(queue, 1)[0], allocation
        return None

    def try_allocate(self, needs: ResourceRequest, depth: int) -> Allocation | None:
        """Resources for something that waits elsewhere."""
        return self._allocate(needs, depth) if self.fits(needs, depth) else None

    def more(self, allocation: Allocation, most: int) -> list[Any]:
        """Further jobs to run on a grant, unless its resources would serve better elsewhere."""
        queue = self.queues.get((allocation.needs, allocation.depth))
        if (
            not queue
            or self.resuming
            or allocation.lent
            or allocation.cpu < allocation.needs.cpu
            or self.used > self.share
        ):
            return []
        if len(self.queues) > 1:
            order = queue.order()
            for other in self.queues.values():
                if other.order() < order and other.needs.cpu <= self.share - self.used_for_life:
                    return []
        self.events += 1
        return self.take(queue, min(most, (queue.size + 1) // 2))  # Half is left for the other workers.

    def take(self, queue: ReadyQueue, count: int) -> list[Any]:
        jobs: list[Any] = []
        heap = queue.heap
        while len(jobs) < count:
            job = heappop(heap)[1]
            if job.ready_queue is queue:
                job.ready_queue = None
                jobs.append(job)
        queue.size -= count
        if not queue.size:
            del self.queues[queue.needs, queue.depth]
        return jobs

    def fits(self, needs: ResourceRequest, depth: int) -> bool:
        if needs.cpu and (self.resuming or not self._has_cpu(needs.cpu) or self._is_full(needs, depth)):
            return False
        if self.is_capped(needs, depth):
            return False
        return not needs.other or all(units <= self.free_other[name] for name, units in needs.other)

    def _has_cpu(self, cpu: int) -> bool:
        # Whatever the share, a node may run one job, or it could wait for ever on the other nodes.
        return self.used + cpu <= (self.cpus if self.used == self.used_for_life else self.share)

    def _is_full(self, needs: ResourceRequest, depth: int) -> bool:
        return self._cpu_at[depth] + needs.cpu > self.cpus

    def is_capped(self, needs: ResourceRequest, depth: int) -> bool:
        return needs.in_worker and not needs.for_life and self._workers_at[depth] >= self.max_workers

    def _allocate(self, needs: ResourceRequest, depth: int) -> Allocation | None:
        allocation = Allocation(self, needs, depth)
        if (needs.gpu or needs.other) and not self._take_devices(allocation):
            return None
        self.allocations += 1
        self._cpu_at[depth] += needs.cpu
        self._workers_at[depth] += needs.in_worker and not needs.for_life
        self._run(allocation, 1)
        return allocation

    def _take_devices(self, allocation: Allocation) -> bool:
        needs, gpus = allocation.needs, list[str]()
        each, count = min(needs.gpu, UNIT), -(-needs.gpu // UNIT)
        # The fullest device that fits, so that fractions leave whole devices free.
        for name in sorted(self.free_gpus, key=self.free_gpus.__getitem__):
            if len(gpus) < count and self.free_gpus[name] >= each and self.device_locks.take(f"GPU-{name}"):
                gpus.append(name)
        granted = len(gpus) == count and all(self.device_locks.take(name) for name, _ in needs.other)
        allocation.gpus = gpus
        self._change_devices(allocation, -1 if granted else 0)
        return granted

    def _change_devices(self, allocation: Allocation, sign: int) -> None:
        for name in allocation.gpus:
            self.free_gpus[name] += sign * min(allocation.needs.gpu, UNIT)
            if self.free_gpus[name] == UNIT:
                self.device_locks.drop(f"GPU-{name}")
        for name, units in allocation.needs.other:
            self.free_other[name] += sign * units
            if self.free_other[name] == self.other[name]:
                self.device_locks.drop(name)

    def _run(self, allocation: Allocation, sign: int) -> None:
        self.events += 1
        self.used += sign * allocation.cpu
        if allocation.needs.for_life:
            self.used_for_life += sign * allocation.cpu
        else:
            self.running += sign

    def _count(self, allocation: Allocation, counted: bool) -> None:
        self._cpu_at[allocation.depth] += (counted - allocation.counted) * allocation.cpu
        allocation.counted = counted

    def release(self, allocation: Allocation) -> None:
        needs, allocation.released = allocation.needs, True
        self.allocations -= 1
        if allocation.lent:
            self.lenders.discard(allocation)
        else:
            self._run(allocation, -1)
        self._count(allocation, False)
        self._workers_at[allocation.depth] -= needs.in_worker and not needs.for_life
        if needs.gpu or needs.other:
            self._change_devices(allocation, 1)

    def block(self, allocation: Allocation, freely: bool = False) -> None:
        """The job waits. It lends its CPU to deeper jobs or, if `freely`, to any."""
        allocation.waits += 1
        if not allocation.lent and not allocation.released:
            allocation.lent = True
            self.lenders.add(allocation)
            self._run(allocation, -1)
            self._count(allocation, not freely)

    def unblock(self, allocation: Allocation, go_on: Callable[[], object]) -> None:
        """The job's wait is over. `resume` will call `go_on` when it has its CPU again."""
        allocation.waits -= 1
        self.resuming.append((allocation, go_on))

    def resume(self) -> None:
        for _ in range(len(self.resuming)):
            allocation, go_on = self.resuming.popleft()
            # While another of its threads or coroutines still waits, taking the CPU back could starve that one.
            if allocation.lent and not allocation.released and not allocation.waits:
                if self.used_for_life + allocation.cpu > self.cpus:
                    self._count(allocation, False)
                    allocation.cpu = 0
                elif not self._has_cpu(allocation.cpu):
                    self.resuming.append((allocation, go_on))
                    continue
                allocation.lent = False
                self.lenders.discard(allocation)
                self._count(allocation, True)
                self._run(allocation, 1)
            go_on()

    def quiet_for(self, now: float) -> float:
        """How long nothing has started, ended or blocked, as far as calls of this method can tell."""
        if self._quiet[0] != self.events:
            self._quiet = self.events, now
        return now - self._quiet[1]

    def tick(self, now: float) -> None:
        if self.quiet_for(now) >= (PATIENCE_WHILE_BUSY if self.running else PATIENCE):
            for allocation in self.lenders:
                self._count(allocation, False)

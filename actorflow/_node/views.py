"""The places where calls can run: a site is a node, and its pools are its own scheduler and those of its bundles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from actorflow._model.objects import Failure
from actorflow._model.strategies import PoolKey
from actorflow._scheduling.capacity import Capacity
from actorflow._scheduling.scheduler import UNIT, Allocation, ReadyQueue, ResourceRequest, Scheduler
from actorflow.exceptions import WorkerCrashedError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

# How far a pool goes to take a call: an idle CPU, one that a blocked task lends, or a place behind short tasks.
IDLE, LENT, AHEAD = range(3)


class Pool(Protocol):
    size: ResourceRequest
    used_at: int

    def room(self) -> Capacity: ...

    def offer(self, queue: ReadyQueue, most: int, eagerness: int) -> bool:
        """Take up to `most` calls from the top of a lane, and say whether it took any."""


class NodeView(Protocol):
    id: str
    gone: bool

    @property
    def refusal(self) -> str | None:
        """Why it takes no calls of this job."""

    @property
    def pools(self) -> Mapping[PoolKey, Pool]: ...

    @property
    def groups(self) -> Mapping[str, bool]:
        """The placement groups that it owns, and whether each has been granted."""

    def reserve(
        self, group: str, bundles: Mapping[int, ResourceRequest], depth: int, done: Callable[[bool], None]
    ) -> None:
        """Set all these bundles aside, or none."""

    def release(self, group: str, indexes: list[int]) -> None: ...

    def end_group(self, group: str, why: str) -> None: ...


class _NoClaims:
    """A bundle's devices are claimed by its grant."""

    def take(self, name: str) -> bool:
        return True

    def drop(self, name: str) -> None:
        return None


class LocalPool:
    used_at = 0

    def __init__(self, node: LocalNode, scheduler: Scheduler, allocation: Allocation | None = None) -> None:
        self._node, self.scheduler, self.allocation = node, scheduler, allocation
        self.size = allocation.needs if allocation else scheduler.size()

    def room(self) -> Capacity:
        return Capacity(self.scheduler.load())

    def offer(self, queue: ReadyQueue, most: int, eagerness: int) -> bool:
        if eagerness == AHEAD or (eagerness == IDLE and not self.room().fits(queue.needs, queue.depth, borrow=False)):
            return False
        if allocation := self.scheduler.try_allocate(queue.needs, queue.depth):
            self._node.dispatcher.start(queue.scheduler.take(queue, 1)[0], allocation)
        return allocation is not None


class LocalNodeView:
    refusal: str | None = None
    gone = False

    def __init__(self, node: LocalNode) -> None:
        self._node, self._scheduler, self.id = node, node.dispatcher.scheduler, node.site_id
        self.pools: dict[PoolKey, LocalPool] = {None: LocalPool(node, self._scheduler)}
        self.groups: dict[str, bool] = {}
        self.closing: list[LocalPool] = []

    def reserve(
        self, group: str, bundles: Mapping[int, ResourceRequest], depth: int, done: Callable[[bool], None]
    ) -> None:
        allocations: dict[int, Allocation] = {}
        for index, needs in bundles.items():
            if (group, index) in self.pools or not (allocation := self._scheduler.try_allocate(needs, depth)):
                for allocation in allocations.values():
                    self._scheduler.release(allocation)
                return done(False)
            allocations[index] = allocation
        for index, allocation in allocations.items():
            needs = allocation.needs
            inner = Scheduler(needs.cpu, allocation.gpus, dict(needs.other), self._scheduler.max_workers, _NoClaims())
            inner.free_gpus = dict.fromkeys(allocation.gpus, min(needs.gpu, UNIT))
            self.pools[group, index] = LocalPool(self._node, inner, allocation)
            self._node.dispatcher.schedulers.append(inner)
        self._node.dispatcher.wake()
        return done(True)

    def release(self, group: str, indexes: list[int]) -> None:
        """What runs in them is stopped, and may be tried again elsewhere."""
        node, pools = self._node, [self.pools.pop((group, index)) for index in indexes if (group, index) in self.pools]
        schedulers = {pool.scheduler for pool in pools}
        self.closing += pools
        for actor in list(node.actors) if pools else ():
            if actor.allocation and actor.allocation.scheduler in schedulers:
                actor.crash("lost its bundle of a placement group", 0)
        for call in list(node.calls.live) if pools else ():
            if call.ready_queue and call.ready_queue.scheduler in schedulers:
                call.ready_queue.scheduler.remove(call)
                node.place(call)
            elif call.backend and call.allocation and call.allocation.scheduler in schedulers and not call.verdict:
                error = WorkerCrashedError(f"{call.spec.label} lost its bundle of a placement group")
                call.verdict = Failure.of(error, Failure.CRASH, call.spec.label)
                call.backend.interrupt(call, True)
        node.dispatcher.wake()

    def tidy(self) -> None:
        """A released bundle's resources come back once all that ran in it has stopped."""
        for pool in [pool for pool in self.closing if not pool.scheduler.allocations]:
            self.closing.remove(pool)
            self._node.dispatcher.schedulers.remove(pool.scheduler)
            self._node.dispatcher.release(pool.allocation)

    def end_group(self, group: str, why: str) -> None:
        self._node.placer.groups.end_here(group, why)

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

    def offer(self, lane: ReadyQueue, most: int, eagerness: int) -> bool:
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

    def __init__(self, node: LocalNode, scheduler: Scheduler, grant: Allocation | None = None) -> None:
        self._node, self.scheduler, self.grant = node, scheduler, grant
        self.size = grant.shape if grant else scheduler.size()

    def room(self) -> Capacity:
        return Capacity(self.scheduler.load())

    def offer(self, lane: ReadyQueue, most: int, eagerness: int) -> bool:
        if eagerness == AHEAD or (eagerness == IDLE and not self.room().fits(lane.shape, lane.depth, borrow=False)):
            return False
        if grant := self.scheduler.try_grant(lane.shape, lane.depth):
            self._node.dispatcher.start(lane.scheduler.take(lane, 1)[0], grant)
        return grant is not None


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
        grants: dict[int, Allocation] = {}
        for index, shape in bundles.items():
            if (group, index) in self.pools or not (grant := self._scheduler.try_grant(shape, depth)):
                for grant in grants.values():
                    self._scheduler.release(grant)
                return done(False)
            grants[index] = grant
        for index, grant in grants.items():
            shape = grant.shape
            inner = Scheduler(shape.cpu, grant.gpus, dict(shape.other), self._scheduler.max_workers, _NoClaims())
            inner.free_gpus = dict.fromkeys(grant.gpus, min(shape.gpu, UNIT))
            self.pools[group, index] = LocalPool(self._node, inner, grant)
            self._node.dispatcher.schedulers.append(inner)
        self._node.dispatcher.wake()
        return done(True)

    def release(self, group: str, indexes: list[int]) -> None:
        """What runs in them is stopped, and may be tried again elsewhere."""
        node, pools = self._node, [self.pools.pop((group, index)) for index in indexes if (group, index) in self.pools]
        schedulers = {pool.scheduler for pool in pools}
        self.closing += pools
        for actor in list(node.actors) if pools else ():
            if actor.grant and actor.grant.scheduler in schedulers:
                actor.crash("lost its bundle of a placement group", 0)
        for call in list(node.calls.live) if pools else ():
            if call.lane and call.lane.scheduler in schedulers:
                call.lane.scheduler.remove(call)
                node.place(call)
            elif call.host and call.grant and call.grant.scheduler in schedulers and not call.verdict:
                error = WorkerCrashedError(f"{call.spec.label} lost its bundle of a placement group")
                call.verdict = Failure.of(error, Failure.CRASH, call.spec.label)
                call.host.interrupt(call, True)
        node.dispatcher.wake()

    def tidy(self) -> None:
        """A released bundle's resources come back once all that ran in it has stopped."""
        for pool in [pool for pool in self.closing if not pool.scheduler.grants]:
            self.closing.remove(pool)
            self._node.dispatcher.schedulers.remove(pool.scheduler)
            self._node.dispatcher.release(pool.grant)

    def end_group(self, group: str, why: str) -> None:
        self._node.placer.groups.end_here(group, why)

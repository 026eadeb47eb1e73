"""Decides where the calls go that cannot simply start on this node's own scheduler.

They wait here, in a lobby, until a pool that suits them has room, so that none is stuck behind a long task while
another pool is idle. Calls that queue on this node's own scheduler leave it in the same way.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

from actorflow._model.calls import Call, CallSpec
from actorflow._model.objects import Failure
from actorflow._model.strategies import InGroup, OnNode, Pinned
from actorflow._node.dispatcher import STALL_WARNING, describe_amounts
from actorflow._node.groups import Groups
from actorflow._node.views import AHEAD, IDLE, LENT, LocalNodeView, LocalPool, NodeView, Pool
from actorflow._scheduling.deadlocks import Wait
from actorflow._scheduling.scheduler import ReadyQueue, Scheduler
from actorflow.exceptions import UnschedulableError, WorkerCrashedError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode
    from actorflow._transport.peer import Peer

TICK = 0.05
log = logging.getLogger("actorflow")


class RemoteNodes(Protocol):
    """The other nodes of a cluster."""

    absent: dict[str, str]  # Why each one that is not linked is not.

    def want(self) -> None:
        """There is work that they might take."""

    def is_searching(self) -> bool:
        """Whether some are expected in a moment."""

    def report(self) -> None:
        """This node's load may have changed."""

    def origin_of(self, tag: Any) -> Peer | None:
        """The way back to the run, for a step that another node sent here."""

    def tell_of_wait(self, call: Call, wait: Wait | None) -> Awaitable[None] | None:
        """For a call that another node sent here: that node has the mailboxes, and so can see a circle."""

    def nodes(self) -> list[dict[str, Any]]: ...

    async def look(self) -> None: ...


class Placer:
    remote_nodes: RemoteNodes | None = None
    engaged = False  # Until it is, the dispatcher leaves it out.

    def __init__(self, node: LocalNode) -> None:
        self.node, self.here, self._own = node, LocalNodeView(node), node.dispatcher.scheduler
        self.others: dict[str, NodeView] = {}
        self.groups = Groups(self)
        self._pending = Scheduler(0, (), {}, 0, self._own.device_locks)
        self._turns = itertools.count(1)
        self._stranded: dict[ReadyQueue, float] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._still_for = 0.0

    def engage(self) -> None:
        self.engaged = True
        self.node.dispatcher.wake()

    def sites(self) -> list[NodeView]:
        return [self.here, *self.others.values()]

    def is_searching(self) -> bool:
        if self.remote_nodes:
            self.remote_nodes.want()
        return self.remote_nodes is not None and self.remote_nodes.is_searching()

    def has_waited(self, since: float) -> bool:
        """Whether it is time to give up on a node that could run something. A private node will never have more."""
        waited = time.monotonic() - since >= self.node.job.placement_timeout
        return not self.remote_nodes or (not self.is_searching() and waited)

    def place(self, call: Call) -> None:
        spec, dispatcher = call.spec, self.node.dispatcher
        strategy = spec.strategy
        if strategy is None:
            if not spec.reserves:
                return dispatcher.start(call, None)
        elif type(strategy) is Pinned:
            if pool := self.here.pools.get(strategy.pool):
                return dispatcher.queue(call, pool.scheduler)
            error = WorkerCrashedError(f"{spec.label} lost its bundle of a placement group")
            return self.node.calls.finish(call, Failure.of(error, Failure.CRASH))
        elif strategy != "SPREAD" or not self.remote_nodes:
            pools = self._pools(spec) or []
            only = pools[0] if len(pools) == 1 else None
            # A queue of its own lets short tasks be pipelined. In a cluster, more bundles may be on their way.
            if isinstance(only, LocalPool) and not (self.remote_nodes and _may_choose(strategy)):
                return dispatcher.queue(call, only.scheduler)
        self._pending.add(call, spec.needs, spec.options.priority)
        return self.engage()

    def _pools(self, spec: CallSpec, *, refusing: bool = False) -> list[Pool] | None:
        """The pools that could ever run it. None while its group waits for its bundles."""
        strategy, sites = spec.strategy, [site for site in self.sites() if refusing or not site.refusal]
        if isinstance(strategy, InGroup):
            group, index = strategy.group, strategy.bundle
            if not (state := self.groups.state(group.id)) or group.id in self.groups.ended:
                return [] if state is None or group.id in self.groups.ended else None
            indexes = range(len(group.bundles)) if index < 0 else [index]
            keys = [(group.id, index) for index in indexes if spec.needs.within(group.bundles[index])]
            found = [site.pools[key] for site in sites for key in keys if key in site.pools]
            return found if found or not keys else None
        fitting = {s.id: pool for s in sites if (pool := s.pools.get(None)) and spec.needs.within(pool.size)}
        if isinstance(strategy, OnNode):
            if strategy.node_id in fitting:
                return [fitting[strategy.node_id]]
            if not strategy.soft or self.is_searching():
                return []
        return list(fitting.values())

    def before_picks(self) -> None:
        if self.here.closing:
            self.here.tidy()
        if self.groups.pending:
            self.groups.reserve_pending()

    def after_picks(self) -> None:
        queues = list(self._pending.queues.values())
        if self.remote_nodes and self._own.queues:
            # What runs on the loop or a thread shares this process's globals, so it stays.
            queues += [
                queue for queue in self._own.queues.values() if queue.needs.in_worker and not _strategy_of(queue)
            ]
        if queues:
            searching = self.is_searching()
            for queue in sorted(queues, key=ReadyQueue.order) if len(queues) > 1 else queues:
                if queue.size:
                    self._serve(queue, searching)
        if self.remote_nodes:
            self.remote_nodes.report()
        if not self._ticker and (self._pending.queues or self.groups.pending or self.here.closing):
            self._ticker = self.node.loop.call_later(TICK, self._tick)

    def _serve(self, queue: ReadyQueue, searching: bool) -> None:
        spec = queue.top().spec
        if (pools := self._pools(spec)) == []:
            return self._strand(queue, spec)
        self._stranded.pop(queue, None)
        if not pools or (searching and (queue.needs.for_life or spec.strategy == "SPREAD")):
            return None
        ways = len(pools)
        if queue.scheduler is self._own:
            pools = [pool for pool in pools if not isinstance(pool, LocalPool)]
        if len(pools) > 1:
            pools.sort(key=attrgetter("used_at"))
        for eagerness in (IDLE,) if searching else (IDLE, LENT):
            willing = pools
            while willing and queue.size:
                willing = [pool for pool in willing if queue.size and self._offer(pool, queue, 1, eagerness)]
        share = -(-queue.size // ways)
        for pool in pools:
            if queue.size:
                self._offer(pool, queue, min(share, queue.size), AHEAD)
        return None

    def _offer(self, pool: Pool, queue: ReadyQueue, most: int, eagerness: int) -> bool:
        if taken := pool.offer(queue, most, eagerness):
            pool.used_at, self._still_for = next(self._turns), 0.0
        return taken

    def _strand(self, queue: ReadyQueue, spec: CallSpec) -> None:
        strategy, since = spec.strategy, self._stranded.setdefault(queue, time.monotonic())
        group = strategy.group if isinstance(strategy, InGroup) else None
        if group and self.groups.state(group.id) and group.id not in self.groups.ended:
            bundles = group.bundles if (index := spec.strategy.bundle) < 0 else [group.bundles[index]]
            has = " or ".join(dict.fromkeys(describe_amounts(bundle.amounts()) for bundle in bundles))
            why = f"its bundle in {group.label} has {has}"
        elif group and group.id in self.groups.ended:
            why = self.groups.trouble(group)
        elif self.has_waited(since) or (self._pools(spec, refusing=True) and not self.is_searching()):
            why = self.groups.trouble(group) if group else self.what_exists()
        else:
            return
        del self._stranded[queue]
        where = f" on the node {strategy.node_id}" if isinstance(strategy, OnNode) and not strategy.soft else ""
        asked, failures = describe_amounts(spec.needs.amounts()), dict[str, Failure]()
        for call in queue.scheduler.take(queue, queue.size):
            if (label := call.spec.label) not in failures:  # One for all, so that it is logged once at most.
                error = UnschedulableError(f"{label} asks for {asked}{where}, but {why}")
                failures[label] = Failure.of(error, label=label)
            self.node.calls.finish(call, failures[label])

    def what_exists(self) -> str:
        if not self.remote_nodes:
            return f"this node has {describe_amounts(self._own.totals())}, and is the only one ({self.here.id})"
        facts = [
            f"the node {site.id} {site.refusal or 'has ' + describe_amounts(site.pools[None].size.amounts())}"
            for site in self.sites()
            if None in site.pools
        ]
        facts += self.remote_nodes.absent.values()
        return "; ".join(facts[:10]) or "no node of the cluster is alive; run `actorflow start`"

    def _tick(self) -> None:
        self._ticker = None
        self._stranded = {queue: since for queue, since in self._stranded.items() if queue.size}
        self.node.dispatcher.wake()
        pools = [pool for site in self.sites() for pool in site.pools.values()]
        waiting = [queue.top().spec.label for queue in self._pending.queues.values()]
        waiting += [group.spec.label for group in self.groups.pending.values()]
        still = waiting and not self.is_searching() and not any(pool.room().running for pool in pools)
        before, self._still_for = self._still_for, self._still_for + TICK if still else 0.0
        if before < STALL_WARNING <= self._still_for:
            free = "; ".join(
                describe_amounts(s.pools[None].room().available()) for s in self.sites() if None in s.pools
            )
            why = f"the nodes have free {free}" if free else "no node is alive"
            log.warning("nothing is running, and %s cannot start: %s", waiting[0], why)

    def stop(self) -> None:
        if self._ticker:
            self._ticker.cancel()


def _strategy_of(queue: ReadyQueue) -> Any:
    return queue.top().spec.strategy


def _may_choose(strategy: Any) -> bool:
    return isinstance(strategy, InGroup) and strategy.bundle < 0 and len(strategy.group.bundles) > 1

"""Telling a caller what its call has been waiting for, and who holds that."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from actorflow._manager.machine_resources import GpuLocks
from actorflow._model.call_state import Call, Tag
from actorflow._model.specs import CREATE
from actorflow._node.actors import ActorTable
from actorflow._node.placer import Placer
from actorflow._scheduling.capacity import Capacity
from actorflow._scheduling.resources import (
    JobReport,
    MachineReport,
    ResourceRequest,
    describe_amounts,
    minus,
    shown,
)
from actorflow._scheduling.scheduler import ReadyQueue
from actorflow._system.output import Printed
from actorflow._system.tasks import TaskSupervisor

WARN_AFTER = 5.0
_PERIOD = 0.25
_MOST_SHOWN = 5
log = logging.getLogger("actorflow")


class _Waiter(NamedTuple):
    """The first call of a ready queue, or a placement group."""

    label: str
    needs: Sequence[ResourceRequest]
    depth: int
    capacities: Sequence[Capacity]  # Of the pools where it could run.
    tag: Tag = None


class LongWaits:
    """Warns once of each call that has stayed at the head of its queue, unless it only waits for this job's tasks.

    `show` takes the warning to the caller, on a manager's node, whose log the caller does not see.
    """

    def __init__(
        self,
        node_id: str,
        placer: Placer,
        actors: ActorTable,
        tasks: TaskSupervisor,
        gpu_locks: GpuLocks,
        show: Callable[[Printed], None] | None,
    ) -> None:
        self._node_id, self._placer, self._actors, self._tasks, self._show = node_id, placer, actors, tasks, show
        self._dispatcher, self._gpu_locks = actors.dispatcher, gpu_locks
        self._watching: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Something waits, so keep an eye on it."""
        if not self._watching or self._watching.done():
            self._watching = self._tasks.supervise("watching the calls that wait", self._watch)

    async def _watch(self) -> None:
        since: dict[object, float] = {}
        warned: set[object] = set()
        while waiters := self._waiters():
            now = time.monotonic()
            since = {key: since.get(key, now) for key in waiters}
            warned &= waiters.keys()
            overdue = [key for key in waiters if now - since[key] >= WARN_AFTER and key not in warned]
            if stuck := [key for key in overdue if not _waits_for_own_tasks(waiters[key])]:
                warned.update(stuck)
                machines = await self._describe_machines()
                for key in stuck[:_MOST_SHOWN]:
                    self._warn(waiters[key], machines)
            await asyncio.sleep(_PERIOD)

    def _waiters(self) -> dict[object, _Waiter]:
        placer = self._placer
        waiters: dict[object, _Waiter] = {}

        def note(queue: ReadyQueue[Call], capacities: Sequence[Capacity]) -> None:
            call = queue.top()
            waiters[call] = _Waiter(call.spec.label, [queue.needs], queue.depth, capacities, call.tag)

        for scheduler in self._dispatcher.schedulers:
            for queue in scheduler.queues.values():
                note(queue, [self._dispatcher.capacity_of(scheduler)])
        if placer.has_pending() and not placer.is_searching():
            for queue, pools in placer.pending_queues():
                note(queue, [pool.capacity() for pool in pools])
            capacities = [view.pools[None].capacity() for view in placer.views() if None in view.pools]
            for group in placer.groups.pending.values():
                waiters[group] = _Waiter(group.spec.label, list(group.missing().values()), group.depth, capacities)
        return waiters

    async def _describe_machines(self) -> Mapping[str, MachineReport]:
        placer, dispatcher = self._placer, self._dispatcher
        if placer.remote_nodes:
            return await placer.remote_nodes.describe_resources()
        if dispatcher.lease:
            return {placer.here.id: await dispatcher.lease.describe_machine()}
        capacity = dispatcher.scheduler.capacity
        own = JobReport(self._node_id, "this job", shown(dispatcher.scheduler.used()), holders(self._actors))
        locked = self._gpu_locks.held_elsewhere()
        report = MachineReport(shown(capacity.size), shown(minus(capacity.free, locked)), (own,), len(locked))
        return {placer.here.id: report}

    def _warn(self, waiter: _Waiter, machines: Mapping[str, MachineReport]) -> None:
        text = f"{waiter.label} has waited {WARN_AFTER:g} s to start: {self._why(waiter, machines)}"
        log.warning("%s", text)
        if self._show:
            self._show(Printed(2, text + "\n", "actorflow", os.getpid(), waiter.tag))

    def _why(self, waiter: _Waiter, machines: Mapping[str, MachineReport]) -> str:
        for capacity in waiter.capacities:
            if any(capacity.is_out_of_workers(needs, waiter.depth) for needs in waiter.needs):
                return f"{capacity.max_workers} workers are blocked, which is the limit; raise max_workers in af.init"
        asked: Counter[str] = Counter()
        for needs in waiter.needs:
            asked.update(needs.amounts())
        own = {self._node_id, *self._placer.own_node_ids()}
        phrases = [_describe_machine(name, report, asked, own) for name, report in list(machines.items())[:_MOST_SHOWN]]
        return f"it asks for {describe_amounts(asked)}. {' '.join(phrases) or 'No node is alive.'}"


def _waits_for_own_tasks(waiter: _Waiter) -> bool:
    """Whether it will start when tasks of this job that are running have ended, which is no cause for a warning."""
    return any(
        capacity.running and any(capacity.fits_once_tasks_end(needs) for needs in waiter.needs)
        for capacity in waiter.capacities
    )


def _describe_machine(name: str, report: MachineReport, asked: Iterable[str], own: set[str]) -> str:
    def of_those_asked(amounts: Mapping[str, float]) -> dict[str, float]:
        return {resource: amounts[resource] for resource in asked if resource in amounts}

    free = {resource: report.available.get(resource, 0) for resource in asked}
    phrases = [f"The node {name} has {describe_amounts(free)} free"]
    for job in report.jobs:
        if held := of_those_asked(job.used):
            who = "this job" if job.node_id in own else job.label
            phrases.append(f"{who} holds {describe_amounts(held)}" + f" ({', '.join(job.holders)})" * bool(job.holders))
    if "GPU" in asked and report.gpus_locked_elsewhere:
        phrases.append(f"another program on its machine holds {report.gpus_locked_elsewhere} GPU")
    return "; ".join(phrases[: _MOST_SHOWN + 1]) + "."


def holders(actors: ActorTable) -> tuple[str, ...]:
    """Names for the actors and running tasks that hold this node's resources, the commonest first."""
    labels = Counter(
        f"the actor {actor.label}" for actor in actors.live if actor.allocation and actor.allocation.amounts
    )
    running = {call.allocation: call for call in actors.calls.live if call.backend and call.spec.kind is not CREATE}
    labels.update(f"the task {call.spec.label}" for held, call in running.items() if held and held.amounts)
    return tuple(label + f" ×{count}" * (count > 1) for label, count in labels.most_common(_MOST_SHOWN))

"""Carries out the scheduler's decisions: starts tasks on the loop, on threads and on workers, and keeps the workers."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from actorflow._execution.backends import LoopBackend, ThreadBackend
from actorflow._execution.runner import Result
from actorflow._execution.worker import MAX_PIPELINE, Setup, Worker
from actorflow._model.calls import CREATE, Call
from actorflow._model.objects import Failure, ObjectRef
from actorflow._scheduling.scheduler import UNIT, Allocation, Scheduler
from actorflow.exceptions import WorkerCrashedError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

SHORT_TASK = 0.001  # Sending longer ones ahead saves little, and would only shuffle their order.
TICK = 0.02
IDLE_WORKER_LIFE = 5.0
STALL_WARNING = 5.0
log = logging.getLogger("actorflow")


def describe_amounts(amounts: dict[str, float]) -> str:
    def one(name: str, amount: float) -> str:
        return f"{amount / 2**30:,.4g} GiB memory" if name == "memory" else f"{amount:,.15g} {name}"

    return ", ".join(map(one, amounts, amounts.values())) or "nothing"


class Dispatcher:
    def __init__(self, node: LocalNode, scheduler: Scheduler) -> None:
        self.node, self.scheduler = node, scheduler
        self.schedulers = [scheduler]  # The node's own, and one for each bundle of a placement group here.
        self.call_ended = node.calls.ended
        self.loop_backend = LoopBackend(self._ended_here)
        self.thread_backend = ThreadBackend(self._ended_here, node.post)
        self._idle: dict[Setup, list[Worker]] = {}
        self._pipelined: set[Worker] = set()
        self._due = False
        self._ticker: asyncio.TimerHandle | None = None
        self._reaper: asyncio.TimerHandle | None = None
        self._warned_at = -1

    def enqueue(self, call: Call) -> None:
        spec = call.spec
        if spec.strategy:
            return self.node.placer.place(call)
        if not spec.reserves:
            return self.start(call, None)
        if not self.scheduler.could_ever_fit(spec.needs):
            return self.node.placer.place(call)
        self.scheduler.add(call, spec.needs, spec.options.priority)
        return None if self._due else self.wake()

    def queue(self, call: Call, scheduler: Scheduler) -> None:
        scheduler.add(call, call.spec.needs, call.spec.options.priority)
        return None if self._due else self.wake()

    def wake(self) -> None:
        if not self._due:
            self._due = True
            self.node.later(self._pump)

    def _pump(self) -> None:
        self._due = False
        placer, watchful = self.node.placer, bool(self._pipelined)
        if placer.engaged:
            placer.before_picks()
        for scheduler in self.schedulers:
            if scheduler.resuming:
                scheduler.resume()
            for worker in list(self._pipelined) if self._pipelined else ():
                if (allocation := worker.allocation) and allocation.scheduler is scheduler:
                    queue = allocation.needs, allocation.depth
                    if queue not in scheduler.queues and scheduler.fits(*queue):
                        worker.take_back()  # They would wait there while a CPU is idle.
            while scheduler.queues and (picked := scheduler.pick()):
                self.start(*picked)
            # Calls that wait in the placer, or on another node, may need what blocked tasks lend.
            if scheduler.queues or (placer.engaged and any(allocation.counted for allocation in scheduler.lenders)):
                watchful = True
        if placer.engaged:
            placer.after_picks()
        if watchful and not self._ticker:
            self._ticker = self.node.loop.call_later(TICK, self._tick)

    def start(self, call: Call, allocation: Allocation | None) -> None:
        spec, call.allocation = call.spec, allocation
        if spec.kind == CREATE:
            assert call.actor
            return call.actor.launch(allocation)
        if allocation and spec.needs.in_worker:
            return self._start_in_worker(call, allocation)
        backend = call.backend = self.loop_backend if spec.options.mode == "loop" else self.thread_backend
        call.lends = spec.lends
        if spec.timeout is not None:
            self.node.calls.started(call)
        return backend.start((call,))

    def _start_in_worker(self, call: Call, allocation: Allocation) -> None:
        setup = Setup.of(call, allocation)
        idle, worker = self._idle.get(setup), None
        while idle and (worker is None or worker.retired):
            worker = idle.pop()
        try:
            if worker is None or worker.retired:
                worker = Worker(self.node, setup, self)
        except OSError as error:
            crash = WorkerCrashedError(f"a worker for {call.spec.label} could not be started: {error}")
            return self._ended_here(call, Failure.of(crash, Failure.CRASH, call.spec.label))
        worker.allocation, worker.window, worker.progressed_at = allocation, 1, time.monotonic()
        return self._hand(worker, (call,))

    def _hand(self, worker: Worker, calls: Sequence[Call]) -> None:
        worker.start(calls)
        # A process keeps the GPU memory it has touched, so by default it ends with its task.
        if limit := calls[0].spec.options.max_calls or bool(worker.setup.gpus):
            served = worker.served[calls[0].spec.name] = worker.served.get(calls[0].spec.name, 0) + 1
            worker.retired = served >= limit

    def _ended_here(self, call: Call, result: Result) -> None:
        self.release(call.allocation)
        self.call_ended(call, result)

    def release(self, allocation: Allocation | None) -> None:
        if allocation:
            allocation.scheduler.release(allocation)
            self.wake()

    def calls_returned(self, calls: list[Call]) -> None:
        for call in calls:
            if call.verdict:
                self.call_ended(call, call.verdict)
            else:
                self.node.place(call)

    def worker_progressed(self, worker: Worker, results: int) -> None:
        allocation, now = worker.allocation, time.monotonic()
        if allocation is None:
            return None
        scheduler = allocation.scheduler
        if results and scheduler.queues:
            short = now - worker.progressed_at < SHORT_TASK * results and not worker.served
            worker.window = min(worker.window * 4, MAX_PIPELINE) if short else 1
        worker.progressed_at = now
        waiting = len(worker.calls)
        hungry = scheduler.queues and waiting <= worker.window // 2 and not worker.retired
        if hungry and (calls := scheduler.more(allocation, worker.window - waiting)):
            for call in calls:
                call.allocation = allocation
            self._hand(worker, calls)
        if len(worker.calls) > 1:
            self._pipelined.add(worker)
            return self.wake()
        self._pipelined.discard(worker)
        if not worker.calls:
            self._rest(worker)
        return None

    def can_spare(self, worker: Worker) -> bool:
        scheduler = self.scheduler
        in_bundle = worker.allocation and worker.allocation.scheduler is not scheduler
        wanted = scheduler.queues or scheduler.resuming or worker.served or in_bundle
        return not wanted and self.node.place == self.enqueue

    def call_joined(self, worker: Worker, call: Call) -> None:
        call.allocation = worker.allocation

    def _rest(self, worker: Worker) -> None:
        if worker.retired:
            worker.close(1)
            if worker.setup.gpus:
                return  # Its grant is released when it has gone.
        else:
            self._idle.setdefault(worker.setup, []).append(worker)
            if not self._reaper:
                self._reaper = self.node.loop.call_later(IDLE_WORKER_LIFE, self._reap)
        allocation, worker.allocation = worker.allocation, None
        self.release(allocation)

    def worker_died(self, worker: Worker, how: str, interrupted: list[Call]) -> None:
        self._pipelined.discard(worker)
        allocation, worker.allocation = worker.allocation, None
        self.release(allocation)
        for call in interrupted:
            tries = f"on each of {call.attempt} attempts; the last one " if call.attempt > 1 else ""
            error = WorkerCrashedError(f"the worker running {call.spec.label} died: {tries or 'it '}{how}")
            self.call_ended(call, Failure.of(error, Failure.CRASH, call.spec.label))

    def _reap(self) -> None:
        """Let go of workers that have been idle for a while, but for one to each CPU."""
        idle = [worker for workers in self._idle.values() for worker in workers if not worker.retired]
        idle.sort(key=lambda worker: worker.progressed_at)
        surplus = idle[: -max(self.scheduler.cpus // UNIT, 1)]
        for worker in surplus:
            if time.monotonic() - worker.progressed_at >= IDLE_WORKER_LIFE:
                worker.close(1)
        self._idle = {}
        for worker in idle:
            if not worker.retired:
                self._idle.setdefault(worker.setup, []).append(worker)
        self._reaper = self.node.loop.call_later(IDLE_WORKER_LIFE / 2, self._reap) if surplus else None

    def _tick(self) -> None:
        self._ticker, now = None, time.monotonic()
        for worker in list(self._pipelined):
            if now - worker.progressed_at > TICK:
                worker.window = 1
                worker.take_back()
        idle = not any(scheduler.running for scheduler in self.schedulers)
        for scheduler in self.schedulers:
            scheduler.tick(now)
        if idle and (waiting := next((scheduler for scheduler in self.schedulers if scheduler.queues), None)):
            self._warn_if_stalled(waiting, now)
        self.wake()

    def _warn_if_stalled(self, scheduler: Scheduler, now: float) -> None:
        if scheduler.quiet_for(now) > STALL_WARNING and self._warned_at != scheduler.events:
            self._warned_at = scheduler.events
            queue = next(iter(scheduler.queues.values()))
            why = (
                f"{scheduler.max_workers} workers are blocked, which is the limit; raise max_workers in af.init"
                if scheduler.is_capped(queue.needs, queue.depth)
                else f"it asks for {describe_amounts(queue.needs.amounts())}, and actors and blocked tasks "
                f"leave {describe_amounts(scheduler.available())}"
            )
            log.warning("nothing is running, and %s cannot start: %s", queue.top().spec.label, why)

    def lend(self, allocation: Allocation, refs: Iterable[ObjectRef[Any]], freely: bool) -> None:
        allocation.scheduler.block(allocation, freely)
        for worker in list(self._pipelined):
            if worker.allocation is allocation:
                worker.window = 1
                worker.take_back()
        wanted = [ref._state for ref in refs]
        while wanted:
            call = wanted.pop()
            if isinstance(call, Call) and call.depth <= allocation.depth:
                allocation.scheduler.deepen(call, allocation.depth + 1)
                wanted += [ref._state for _, ref in call.deps]
                wanted.append(call.actor and call.actor.creation)
        self.wake()

    def reclaim(self, allocation: Allocation, go_on: Callable[[], object]) -> None:
        allocation.scheduler.unblock(allocation, go_on)
        allocation.scheduler.resume()
        self.wake()

    def stop(self) -> None:
        for timer in (self._ticker, self._reaper):
            if timer:
                timer.cancel()

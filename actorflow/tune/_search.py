"""Conducting a search: starting trials while there is room, and recording what they say."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import actorflow as af
from actorflow._model import runtime
from actorflow._model.objects import Failure, ObjectRef, value_of
from actorflow._trials.config import task_options
from actorflow._trials.events import EventWriter
from actorflow._trials.session import ENDED, STOP, Context, Line
from actorflow._trials.state import ERROR, PENDING, RUNNING, TERMINATED, Trial
from actorflow._trials.values import Fault, Kept, keep, plain, restored, score
from actorflow.exceptions import NodeDiedError, WorkerCrashedError
from actorflow.tune._hooks import Stopper
from actorflow.tune._results import FailedFast
from actorflow.tune._studies import Pruning, Sampling
from actorflow.tune._trainable import Order
from actorflow.workflow._bridge import on_node

if TYPE_CHECKING:
    from actorflow.tune._tuner import SearchJob

_SAMPLER = "sampler"
_TICK = 0.5  # How often it looks at the cluster's size and asks `stop_all` when nothing else happens.
log = logging.getLogger("actorflow")


@dataclasses.dataclass
class _Attempt:
    trial: Trial
    call: ObjectRef[Fault | None]
    resources: dict[str, float]
    stopped: bool = False


async def _known_resources(node: object) -> dict[str, float]:
    """On the node's loop, this waits for neither the store nor other nodes."""
    return af.cluster_resources()


class Search:
    def __init__(self, job: SearchJob, ledger: EventWriter) -> None:
        self._job, self._ledger, self._record, self._plan = job, ledger, ledger.record, job.plan
        plan, config = job.plan, job.run_config
        self._stop, self._callbacks = config.stop, config.callbacks or ()
        metric, mode = plan.goal_of(plan.searcher)
        self._sampling = Sampling(job.space, plan.searcher, metric, mode, job.seed)
        self._pruning = plan.scheduler and Pruning(plan.scheduler, *plan.goal_of(plan.scheduler))
        self._task = job.trainable.task(fresh_workers=plan.config.reuse_actors is False)
        self._variants: dict[object, Any] = {}
        self._total = None if plan.config.num_samples < 0 else plan.config.num_samples * job.space.grid_size
        self._line = Line()
        self._waiting: deque[Trial] = deque()
        self._running: dict[int, _Attempt] = {}
        self._senders = itertools.count()
        self._capacity: dict[str, float] = {}
        self._used: Counter[str] = Counter()
        self._lost: Counter[int] = Counter()
        self._turn = self._saved_trials = 0
        self._began = time.monotonic()
        self._exhausted = self._warned = False

    async def run(self, life: str) -> None:
        ticker = asyncio.ensure_future(self._tick())
        try:
            await self._take_up(life)
            self._call(
                "setup", stop=self._stop, num_samples=self._plan.config.num_samples, total_num_samples=self._total
            )
            why = await self._conduct()
            for attempt in self._running.values():
                af.cancel(attempt.call, force=True)
            for trial in [*(attempt.trial for attempt in self._running.values()), *self._waiting]:
                self._end(trial, None)
            self._call("on_experiment_end", trials=self._record.trials)
            self._ledger.say(ended=True, detail=why)
        finally:
            ticker.cancel()
            self._line.close(attempt.call for attempt in self._running.values())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(min(_TICK, max(self._time_left(), 0.01)))
            self._capacity = await on_node(_known_resources)
            self._line.inbox.put_nowait(())

    def _time_left(self) -> float:
        return self._plan.budget - (time.monotonic() - self._began)

    async def _take_up(self, life: str) -> None:
        """Go on from what the record holds."""
        ledger, job, trials = self._ledger, self._job, self._record.trials
        state, earlier = await ledger.value(_SAMPLER), await ledger.earlier_summary()
        self._began -= earlier.get("seconds", 0)
        is_new_fit, restarted = life != self._record.life, []
        for trial in trials:
            if trial.status == ERROR and is_new_fit and (job.resume_errored or job.restart_errored):
                ledger.set_status(trial, PENDING, failures=0)
                restarted += [trial] * job.restart_errored
            elif trial.status in (RUNNING, PENDING):
                ledger.set_status(trial, PENDING if job.resume_unfinished or not is_new_fit else TERMINATED)
        draws = [restored(*trial.draws) for trial in trials]
        if state:
            self._sampling.restore(state, zip(trials, draws, strict=True))
        self._saved_trials, ledger.before_write = len(trials), self._before_write
        ledger.add("began", life, *self._plan.goal, self._total)
        for trial in restarted:
            await ledger.drop(trial, list(trial.checkpoints))
        for trial, drawn in zip(trials, draws, strict=True):
            trial.config = job.space.config(drawn)
            if trial.status == PENDING:
                ledger.rewind(trial)
                self._waiting.append(trial)
            self._recall(trial)
        self._capacity = af.cluster_resources()

    def _recall(self, trial: Trial) -> None:
        """Show the scheduler and the stopper what they had seen."""
        for report in trial.reports if self._pruning or isinstance(self._stop, Stopper) else ():
            self._should_stop(trial, self._result(trial, report))
        if self._pruning and trial.status != PENDING:
            self._pruning.close(trial.number)

    def _before_write(self) -> dict[str, bytes]:
        self._ledger.say(seconds=time.monotonic() - self._began)
        saved, self._saved_trials = self._saved_trials, len(self._record.trials)
        return {_SAMPLER: self._sampling.state()} if saved != self._saved_trials else {}

    async def _conduct(self) -> str | None:
        """Gives the reason if it ends early."""
        while True:
            if self._time_left() <= 0:
                return f"its time budget of {self._plan.budget:g} s was spent"
            if isinstance(self._stop, Stopper) and self._stop.stop_all():
                return "its stopper ended it"
            self._turn += 1
            self._notify("on_step_begin")
            self._fill()
            if not self._running:
                return None
            if not self._line.inbox.empty():
                await asyncio.sleep(0)  # A full inbox must not keep the record from being written.
            if message := await self._line.inbox.get():
                await self._hear(*message)
            self._notify("on_step_end")

    async def _hear(self, asker: Any, sender: int, kind: str, *content: Any) -> None:
        if kind == ENDED:
            self._ended(self._running.pop(sender))
        else:
            attempt = self._running.get(sender)
            self._line.reply(asker, STOP if not attempt or await self._reported(attempt, *content) else None)

    def _fill(self) -> None:
        """Values are drawn only when there is room, so that the sampler knows as much as it can."""
        if self._running and self._plan.searcher.batch:
            return
        resources = next(reversed(self._running.values())).resources if self._running else {}
        while len(self._running) < self._plan.most_at_once:
            if not self._waiting:
                is_last = self._exhausted or len(self._record.trials) == self._total
                if is_last or not (callable(self._job.trainable.resources) or self._has_room(resources)):
                    return
                self._waiting.append(self._new_trial())
            if not self._has_room(resources := self._job.trainable.resources_for(self._waiting[0].config)):
                return
            self._start(self._waiting.popleft(), resources)

    def _has_room(self, resources: dict[str, float]) -> bool:
        """One trial is always let in, so that a request that can never be met fails and says so."""
        if not any(resources.values()):
            return len(self._running) < max(self._capacity.get("CPU", 0), 1)
        free = (self._capacity.get(name, 0) - self._used[name] - amount for name, amount in resources.items())
        return not self._running or min(free) > -1e-6

    def _new_trial(self) -> Trial:
        number = len(self._record.trials)
        draws, config = self._sampling.ask(number)
        kept = keep(draws, "a value from sample_from")
        self._ledger.add("trial", f"{self._job.tag}_{number:05d}", plain(config), kept)
        (trial := self._record.trials[number]).config = config
        return trial

    def _start(self, trial: Trial, resources: dict[str, float]) -> None:
        if not (task := self._variants.get(key := tuple(resources.items()))):
            task = self._variants[key] = self._task.options(**task_options(resources))
        self._ledger.begin_attempt(trial)
        context, checkpoint = Context(self._job.name, trial.trial_id, trial.path, resources), trial.checkpoint
        so_far = len(trial.reports), trial.reports[-1][0]["time_total_s"] if trial.reports else 0.0
        sender, may_be_stopped = next(self._senders), bool(self._pruning or self._stop)
        order = Order(sender, context, checkpoint, *so_far, may_be_stopped)
        call = task.remote([self._line.ref], order, trial.config)
        self._running[sender] = _Attempt(trial, call, resources)
        self._used.update(resources)
        self._line.watch(call, sender)
        if checkpoint:
            self._notify("on_trial_restore", trial=trial)
        self._notify("on_trial_start", trial=trial)

    def _result(self, trial: Trial, report: Kept) -> dict[str, Any]:
        return {"done": False, **restored(*report), "trial_id": trial.trial_id, "config": trial.config}

    async def _reported(self, attempt: _Attempt, metrics: Kept, staged: str | None) -> bool:
        """Whether the trial should stop."""
        if attempt.stopped:  # It caught what should have ended it.
            af.cancel(attempt.call, force=True)
            return True
        trial = attempt.trial
        await self._ledger.report(trial, metrics, [staged] if staged else (), self._job.keeping)
        attempt.stopped = metrics[0].get("done") is True
        if self._pruning or self._stop or self._callbacks:
            attempt.stopped |= self._should_stop(trial, result := self._result(trial, metrics))
            self._notify("on_trial_result", trial=trial, result=result)
            if staged:
                self._notify("on_trial_save", trial=trial)
                self._notify("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
        return attempt.stopped

    def _should_stop(self, trial: Trial, result: dict[str, Any]) -> bool:
        pruned = bool(self._pruning and self._pruning.should_stop(trial.number, result))
        if isinstance(stop := self._stop, Mapping):
            scores = ((score(result, name), limit) for name, limit in stop.items())
            return pruned or any(value is not None and value >= limit for value, limit in scores)
        return bool(stop and stop(trial.trial_id, result)) or pruned

    def _ended(self, attempt: _Attempt) -> None:
        """An error that is not the trial's own, such as finding no node to run on, ends the search."""
        trial = attempt.trial
        self._used.subtract(attempt.resources)
        if attempt.stopped and isinstance(outcome := attempt.call._outcome, Failure):
            outcome.seen()
            return self._end(trial, None)
        try:
            fault = value_of(attempt.call._outcome)
        except (WorkerCrashedError, NodeDiedError) as error:
            fault, limit = Fault.of(error), runtime.current().job.max_retries
            if isinstance(error, NodeDiedError) and (limit < 0 or self._lost[trial.number] < limit):
                self._lost[trial.number] += 1
                return self._again(trial, fault, trial.num_failures)
        if fault and self._job.allows_retry(trial.num_failures + 1):
            return self._again(trial, fault, trial.num_failures + 1)
        self._end(trial, fault)
        if fault and (fail_fast := self._job.on_failure.fail_fast):
            self._ledger.say(ended=True, detail=f"trial {trial} failed: {fault.line}", error=fault.text)
            raise fault.error() if fail_fast == "raise" else FailedFast(f"trial {trial} failed")
        return None

    def _again(self, trial: Trial, fault: Fault, failures: int) -> None:
        self._ledger.end_attempt(trial, PENDING, fault, failures)
        self._waiting.append(trial)
        self._notify("on_trial_recover", trial=trial)

    def _end(self, trial: Trial, fault: Fault | None) -> None:
        self._ledger.end_attempt(trial, ERROR if fault else TERMINATED, fault, trial.num_failures + bool(fault))
        self._exhausted |= not self._sampling.tell(trial)
        if self._pruning:
            self._pruning.close(trial.number)
        metric = self._record.metric
        if metric and trial.reports and not (fault or self._warned) and trial.last_score(metric) is None:
            self._warned = True
            log.warning("trial %s never reported the metric %r, only %s", trial, metric, list(trial.reports[-1][0]))
        self._notify("on_trial_error" if fault else "on_trial_complete", trial=trial)

    def _notify(self, hook: str, **about: Any) -> None:
        if self._callbacks:
            self._call(hook, iteration=self._turn, trials=self._record.trials, **about)

    def _call(self, hook: str, **about: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(**about)

"""Conducting a training run: placing the group, gathering its reports, and starting it again when it fails."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import actorflow as af
from actorflow._model.objects import ObjectRef, value_of
from actorflow._node.dispatcher import describe_amounts
from actorflow._system.tasks import back_off
from actorflow._trials.config import task_options
from actorflow._trials.driver import Job
from actorflow._trials.events import EventWriter
from actorflow._trials.session import ENDED, REPORT, Context, Line
from actorflow._trials.state import ERROR, PENDING, TERMINATED, TRAIN, Trial
from actorflow._trials.values import Fault, plain
from actorflow.exceptions import ActorflowError, NodeDiedError, WorkerCrashedError
from actorflow.train._config import BackendConfig, ScalingConfig
from actorflow.train._worker import FAILED, train_worker
from actorflow.util import placement_group, remove_placement_group
from actorflow.util.scheduling_strategies import PlacementGroupSchedulingStrategy

# A worker's death breaks its peers' collectives, and their errors can arrive before the news of it does.
_DEATH_NEWS = 1.0
_SAY_AFTER = 10.0
log = logging.getLogger("actorflow")
_worker = af.remote(max_retries=0, max_calls=1)(train_worker)


class TrainingFailedError(ActorflowError):
    """A group failed more often than `max_failures` allows. The first failure of its last try is the `__cause__`."""

    @property
    def worker_failures(self) -> dict[int, BaseException | None]:
        return {self.args[1]: self.__cause__} if len(self.args) > 1 else {}

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


@dataclasses.dataclass
class TrainingJob(Job):
    kind = TRAIN
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    scaling: ScalingConfig
    backend: BackendConfig

    async def run(self, ledger: EventWriter, life: str) -> None:
        record = ledger.record
        if not record.trials:
            ledger.add("trial", self.name, plain(self.arguments[0]) if self.arguments else {}, ({}, None))
        trial = record.trials[0]
        ledger.set_status(trial, PENDING, failures=trial.num_failures if life == record.life else 0)
        ledger.add("began", life, None, None, None)
        while failure := await self._attempt(ledger, trial):
            (rank, fault), failures = failure, trial.num_failures + 1
            again, why = self.allows_retry(failures), f"rank {rank} failed: {fault.line}"
            ledger.end_attempt(trial, PENDING if again else ERROR, fault._replace(line=why), failures)
            if not again:
                ledger.say(ended=True, detail=why, failed_rank=rank, error=fault.text)
                tries = f" on each of {failures} tries; on the last" if failures > 1 else ""
                raise TrainingFailedError(f"{self.name} failed{tries}: {why}", rank) from fault.error()
            ledger.say(detail=f"starting again, since {why}")
            await asyncio.sleep(back_off(0.05, 10, failures))
        ledger.end_attempt(trial, TERMINATED, None, trial.num_failures)
        ledger.say(ended=True, detail=None)

    async def _attempt(self, ledger: EventWriter, trial: Trial) -> tuple[int, Fault] | None:
        """Gives the first failure, if there was one."""
        size, resources = self.scaling.num_workers, self.scaling._per_worker()
        room = placement_group([resources] * size, self.scaling.placement_strategy) if resources else None
        group = _Group(self, ledger, trial)
        try:
            if room:
                await group.patiently(
                    room.ready().as_future(), lambda: f"room for {size} workers of {describe_amounts(resources)}"
                )
            ledger.begin_attempt(trial)
            for rank in range(size):
                strategy = room and PlacementGroupSchedulingStrategy(room, placement_group_bundle_index=rank)
                worker = _worker.options(name=f"rank {rank}", scheduling_strategy=strategy, **task_options(resources))
                context = Context(self.name, trial.trial_id, trial.path, resources, size, rank)
                start = trial.checkpoint
                group.add(
                    worker.remote([group.line.ref], context, start, self.backend, (self.function, self.arguments))
                )
            return await group.follow()
        finally:
            group.line.close(group.calls.values())
            if room:
                remove_placement_group(room)


class _Group:
    """One try. Workers meet in rounds: a round is complete when each one that has not returned is waiting in it."""

    def __init__(self, job: TrainingJob, ledger: EventWriter, trial: Trial) -> None:
        self._job, self._ledger, self._trial = job, ledger, trial
        self.line = Line()
        self.calls: dict[int, ObjectRef[None]] = {}
        self._round: dict[int, tuple[Any, ...]] = {}

    def add(self, call: ObjectRef[None]) -> None:
        self.calls[rank := len(self.calls)] = call
        self.line.watch(call, rank)

    async def patiently(self, waiting: asyncio.Future[Any], what: Callable[[], str]) -> Any:
        """Wait, and if that takes long, say for what."""
        try:
            if not (await asyncio.wait([waiting], timeout=_SAY_AFTER))[0]:
                self._ledger.say(detail=(detail := f"waiting for {what()}"))
                log.warning("%s is %s", self._job.name, detail)
            return await waiting
        finally:
            waiting.cancel()
            if self._ledger.summary.get("detail"):
                self._ledger.say(detail=None)

    def _awaited(self) -> str:
        ranks = ", ".join(str(rank) for rank in self.calls if rank not in self._round)
        is_report = any(message[1] == REPORT for message in self._round.values())
        return f"rank {ranks} to {'report; every worker must call report equally often' if is_report else 'start'}"

    async def follow(self) -> tuple[int, Fault] | None:
        while self.calls:
            if self._round and self.line.inbox.empty():
                message = await self.patiently(asyncio.ensure_future(self.line.inbox.get()), self._awaited)
            else:
                message = await self.line.inbox.get()
            asker, rank, kind, *content = message
            if kind == FAILED:
                return await self._first_death(rank) or (rank, content[0])
            if kind != ENDED:
                self._round[rank] = (asker, kind, *content)
            elif fault := self._ended(rank):
                return rank, fault
            if self._round and self._round.keys() >= self.calls.keys():
                await self._complete_round()
        return None

    def _ended(self, rank: int) -> Fault | None:
        try:
            return value_of(self.calls.pop(rank)._outcome)  # type: ignore[no-any-return]
        except (WorkerCrashedError, NodeDiedError) as error:
            return Fault.of(error)

    async def _first_death(self, failed: int) -> tuple[int, Fault] | None:
        heard = {failed}
        with suppress(TimeoutError):
            async with asyncio.timeout(_DEATH_NEWS):
                while self.calls.keys() - heard - self._round.keys():
                    _, rank, kind, *_ = await self.line.inbox.get()
                    if kind != ENDED:
                        heard.add(rank)
                    elif fault := self._ended(rank):
                        return rank, fault
        return None

    async def _complete_round(self) -> None:
        messages, self._round = [message for _, message in sorted(self._round.items())], {}
        reply = None
        if messages[0][1] == REPORT:
            staged = [message[3] for message in messages if message[3]]
            await self._ledger.report(self._trial, messages[0][2], staged, self._job.keeping)
        else:
            reply = [message[2] for message in messages]
        for message in messages:
            self.line.reply(message[0], reply)

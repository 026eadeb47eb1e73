"""Driving a training run: placing the group, gathering its reports, and starting it again when it fails."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from actorflow._library import public as af
from actorflow._library.mailbox import Mailbox, Message
from actorflow._library.node import back_off
from actorflow._library.reporting import describe_amounts
from actorflow._library.values import result_now
from actorflow._trials.config import task_options
from actorflow._trials.driver import Experiment
from actorflow._trials.events import ERROR, PENDING, TERMINATED, Began, TrialAdded
from actorflow._trials.session import (
    STOP,
    Context,
    Ended,
    Failed,
    Gather,
    Report,
    WorkerMessage,
    parse_message,
    report_end,
    stop_workers,
)
from actorflow._trials.state import TRAIN, Trial
from actorflow._trials.values import Fault, RecordedDict, plain
from actorflow._trials.writer import EventWriter
from actorflow.exceptions import ActorflowError, NodeDiedError, WorkerCrashedError
from actorflow.train._config import BackendConfig, ScalingConfig
from actorflow.train._worker import Assignment, train_worker
from actorflow.util import placement_group, remove_placement_group
from actorflow.util.scheduling_strategies import PlacementGroupSchedulingStrategy

T = TypeVar("T")
# How long to wait for a death after an error. A death breaks its peers' collectives, whose errors may come first.
_DEATH_TIMEOUT = 1.0
_WARN_AFTER = 10.0
log = logging.getLogger("actorflow")
_worker = af.remote(max_retries=0, max_calls=1)(train_worker)


class TrainingFailedError(ActorflowError):
    """A group failed more often than `max_failures` allows. The first failure of its last try is the `__cause__`."""

    @property
    def worker_failures(self) -> dict[int, BaseException | None]:
        return {self.args[1]: self.__cause__} if len(self.args) > 1 else {}

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class _Failure(NamedTuple):
    rank: int
    fault: Fault


@dataclasses.dataclass
class TrainingExperiment(Experiment):
    """A training run: one trial, each of whose attempts is a whole group of workers."""

    kind = TRAIN
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    scaling: ScalingConfig
    backend: BackendConfig

    async def run(self, writer: EventWriter, fit_id: str) -> None:
        state = writer.state
        if not state.trials:
            writer.add(TrialAdded(self.name, plain(self.arguments[0]) if self.arguments else {}, RecordedDict({})))
        trial = state.trials[0]
        writer.set_status(trial, PENDING, failures=trial.num_failures if state.was_last_run_by(fit_id) else 0)
        writer.add(Began(fit_id))
        while failure := await self._attempt(writer, trial):
            rank, fault = failure
            failures = trial.num_failures + 1
            retries = self.allows_retry(failures)
            why = f"rank {rank} failed: {fault.line}"
            writer.end_attempt(trial, PENDING if retries else ERROR, fault._replace(line=why), failures)
            if not retries:
                writer.update_summary(ended=True, detail=why, failed_rank=rank, error=fault.text)
                tries = f" on each of {failures} tries; on the last" if failures > 1 else ""
                raise TrainingFailedError(f"{self.name} failed{tries}: {why}", rank) from fault.error()
            writer.update_summary(detail=f"starting again, since {why}")
            await asyncio.sleep(back_off(0.05, 10, failures))
        writer.end_attempt(trial, TERMINATED, None, trial.num_failures)
        writer.update_summary(ended=True, detail=None)

    async def _attempt(self, writer: EventWriter, trial: Trial) -> _Failure | None:
        """Reserve resources, and run one group to its end. Returns its first failure, if there was one."""
        size = self.scaling.num_workers
        resources = self.scaling._per_worker()
        reserved = placement_group([resources] * size, self.scaling.placement_strategy) if resources else None
        group = _Group(self, writer, trial)
        try:
            if reserved:
                await group.wait_and_warn(
                    reserved.ready().as_future(), lambda: f"room for {size} workers of {describe_amounts(resources)}"
                )
            writer.begin_attempt(trial)
            for rank in range(size):
                strategy = reserved and PlacementGroupSchedulingStrategy(reserved, placement_group_bundle_index=rank)
                worker = _worker.options(name=f"rank {rank}", scheduling_strategy=strategy, **task_options(resources))
                context = Context(self.name, trial.trial_id, trial.path, resources, size, rank)
                assignment = Assignment(
                    group.mailbox.ref, context, trial.checkpoint, self.backend, self.function, self.arguments
                )
                group.add(rank, worker.remote(assignment))
            return await group.follow()
        finally:
            stop_workers(group.mailbox, group.calls.values())
            if reserved:
                remove_placement_group(reserved)


class _Group:
    """The workers of one attempt. They meet in rounds, each a report or a gather.

    A round is complete when every worker that has not returned is waiting in it.
    """

    def __init__(self, experiment: Experiment, writer: EventWriter, trial: Trial) -> None:
        self._experiment = experiment
        self._writer = writer
        self._trial = trial
        self.mailbox = Mailbox[WorkerMessage](closed_reply=STOP, parse=parse_message)
        self.calls: dict[int, af.ObjectRef[None]] = {}  # Those that still run, by rank.
        self._round: dict[int, Message[WorkerMessage]] = {}  # By rank.

    def add(self, rank: int, call: af.ObjectRef[None]) -> None:
        self.calls[rank] = call
        report_end(self.mailbox, call, rank)

    async def wait_and_warn(self, future: asyncio.Future[T], what: Callable[[], str]) -> T:
        """Await a future. If that takes long, say in the log and in the summary `what` is being waited for."""
        try:
            done, _ = await asyncio.wait([future], timeout=_WARN_AFTER)
            if not done:
                detail = f"waiting for {what()}"
                self._writer.update_summary(detail=detail)
                log.warning("%s is %s", self._experiment.name, detail)
            return await future
        finally:
            future.cancel()
            if self._writer.summary.get("detail"):
                self._writer.update_summary(detail=None)

    def _describe_missing(self) -> str:
        ranks = ", ".join(str(rank) for rank in self.calls if rank not in self._round)
        is_report = any(isinstance(message.content, Report) for message in self._round.values())
        return f"rank {ranks} to {'report; every worker must call report equally often' if is_report else 'start'}"

    async def follow(self) -> _Failure | None:
        """Handle the workers' messages until all have returned, or one has failed."""
        inbox = self.mailbox.inbox
        while self.calls:
            if self._round and inbox.empty():
                message = await self.wait_and_warn(asyncio.ensure_future(inbox.get()), self._describe_missing)
            else:
                message = await inbox.get()
            rank = message.sender
            match message.content:
                case Failed(fault):
                    return await self._first_death(rank) or _Failure(rank, fault)
                case Ended():
                    if death := self._ended(rank):
                        return death
                case Report() | Gather():
                    self._round[rank] = message
            if self._round and self._round.keys() >= self.calls.keys():
                await self._complete_round()
        return None

    def _ended(self, rank: int) -> _Failure | None:
        """Forget a call that has ended. Returns a failure if its worker died."""
        try:
            result_now(self.calls.pop(rank))
        except (WorkerCrashedError, NodeDiedError) as error:
            return _Failure(rank, Fault.of(error))
        return None

    async def _first_death(self, failed: int) -> _Failure | None:
        """After one worker's error, wait briefly for the others, in case a death was its real cause."""
        heard = {failed}
        with suppress(TimeoutError):
            async with asyncio.timeout(_DEATH_TIMEOUT):
                while self.calls.keys() - heard - self._round.keys():
                    message = await self.mailbox.inbox.get()
                    if not isinstance(message.content, Ended):
                        heard.add(message.sender)
                    elif death := self._ended(message.sender):
                        return death
        return None

    async def _complete_round(self) -> None:
        """Record the lowest rank's metrics with everyone's files, or give everyone the gathered values."""
        messages = [self._round.pop(rank) for rank in sorted(self._round)]
        contents = [message.content for message in messages]
        reply = None
        if isinstance(contents[0], Report):
            staged = [content.staged for content in contents if isinstance(content, Report) and content.staged]
            await self._writer.report(self._trial, contents[0].metrics, staged, self._experiment.checkpointing)
        else:
            reply = [content.value for content in contents if isinstance(content, Gather)]
        for message in messages:
            self.mailbox.reply(message, reply)

"""The workflow of a search or a training run: one step, which conducts the run on a thread with a loop of its own.

The thread keeps samplers and the user's callbacks off the node's loop. The step begins by reading the record, so
running it again goes on from there.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import dataclasses
import threading
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import Any, ClassVar

import actorflow as af
from actorflow import workflow
from actorflow._format.errors import tamed
from actorflow._trials.config import CheckpointConfig, FailureConfig, RunConfig
from actorflow._trials.events import EventWriter, workflow_name
from actorflow._trials.state import TRAIN, TUNE, ExperimentState
from actorflow._trials.values import Fault
from actorflow.exceptions import TaskCancelledError
from actorflow.workflow._stored import decode


@dataclasses.dataclass
class Job:
    """All that one `fit` asks for."""

    kind: ClassVar[str]
    name: str
    path: str
    run_config: RunConfig

    @property
    def keeping(self) -> CheckpointConfig:
        return self.run_config.checkpoint_config or CheckpointConfig()

    @property
    def on_failure(self) -> FailureConfig:
        return self.run_config.failure_config or FailureConfig()

    def allows_retry(self, failures: int) -> bool:
        return not 0 <= self.on_failure.max_failures < failures

    async def run(self, ledger: EventWriter, life: str) -> None:
        """Do what the record says is left. Whatever way this ends, it leaves no worker running."""
        raise NotImplementedError


class Conductor:
    """`abort` may be called from any thread, before or during the run."""

    def __init__(self, job: Job, life: str) -> None:
        self.job, self.life = job, life
        self._reason: concurrent.futures.Future[str] = concurrent.futures.Future()

    def abort(self, reason: str) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self._reason.set_result(reason)

    async def conduct(self) -> bool:
        """False if it was aborted."""
        outcome: concurrent.futures.Future[bool] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()
        dropped: concurrent.futures.Future[None] = concurrent.futures.Future()

        def serve() -> None:
            import uvloop

            try:
                with closing(asyncio.Runner(loop_factory=uvloop.new_event_loop)) as runner:
                    task = runner.get_loop().create_task(self._supervise(dropped))
                    runner.run(asyncio.wait([task]))  # Apart, so that no frames of the loop get into a traceback.
                outcome.set_result(task.result())
            except BaseException as error:
                outcome.set_exception(tamed(error))

        context = contextvars.copy_context()  # Its calls are the step's, and end with it.
        threading.Thread(target=context.run, args=(serve,), name="actorflow-conductor", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            dropped.set_result(None)

    async def _supervise(self, dropped: concurrent.futures.Future[None]) -> bool:
        ledger = EventWriter(ExperimentState(self.job.kind, self.job.path))
        work = self._work(ledger)
        return bool(await first_of(work, ledger.keep_writing(), _until(dropped)))

    async def _work(self, ledger: EventWriter) -> bool:
        await ledger.load()
        try:
            reason = await first_of(self.job.run(ledger, self.life), _until(self._reason))
        except TaskCancelledError:
            reason = "its work was cancelled"
        except Exception as error:
            if not ledger.summary.get("ended"):
                fault = Fault.of(error)
                ledger.say(ended=True, detail=fault.line, error=fault.text)
            await ledger.sync()
            raise
        if reason:
            ledger.say(ended=True, detail=reason)
        await ledger.sync()
        return not reason


async def _until(future: concurrent.futures.Future[Any]) -> Any:
    return await asyncio.shield(asyncio.wrap_future(future))


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of the first to end, once the others have been cancelled and have cleaned up."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


# The runs that this process's `fit` calls are waiting for, by life. Their jobs are never pickled.
attached: dict[str, Conductor] = {}


@af.remote(name="conduct", max_retries=1)
async def _conduct(life: str, job: bytes | None) -> bool:
    conductor = Conductor(decode(job), life) if job else attached.get(life)
    return await conductor.conduct() if conductor else False


async def _body(life: str, job: bytes | None) -> None:
    if not await _conduct.remote(life, job):
        raise asyncio.CancelledError


@workflow.define(name=workflow_name(TUNE))
async def search(life: str, job: bytes | None) -> None:
    await _body(life, job)


@workflow.define(name=workflow_name(TRAIN))
async def training(life: str, job: bytes | None) -> None:
    await _body(life, job)

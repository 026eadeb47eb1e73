"""Doing what a body's steps ask for, and recording how each one ended."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from actorflow._core.calls import Call
from actorflow._core.objects import NONE, Failure, Payload
from actorflow._store import journal, mail, queues, runs
from actorflow._store.records import Finish, Kind, Limits, patient
from actorflow._store.sql import Tx
from actorflow.exceptions import NodeDiedError, WorkflowConflictError, WorkflowNotFoundError
from actorflow.workflow._body import Step
from actorflow.workflow._definition import StartChild
from actorflow.workflow._handle import AwaitRun, Run, error_from
from actorflow.workflow._inside import Emit, Patch, Publish
from actorflow.workflow._stored import await_values, encode, freeze, stored_error

if TYPE_CHECKING:
    from actorflow.workflow._execution import Execution


def _enter_queue(tx: Tx, run: int, epoch: int, limits: Limits, step_key: str, key: str | None, priority: int) -> None:
    if journal.owns(tx, run, epoch):
        mail.tie(tx, run)
        queues.declare(tx, limits)
        queues.enter(tx, limits.name, run, step_key, key, priority)


def _leave_queue(tx: Tx, run: int, epoch: int, step_key: str) -> None:
    if journal.owns(tx, run, epoch):
        queues.leave(tx, run, step_key)


def _watch(tx: Tx, watcher: int, workflow_id: str) -> int | Exception:
    if not (row := runs.by_id(tx, workflow_id)):
        return mail.not_found(workflow_id)
    mail.watch(tx, row.key, watcher)
    return row.key


class Actions:
    stopping_children = 0

    def __init__(self, execution: Execution, attempts: dict[str, int]) -> None:
        self.execution, self.body, self.node = execution, execution.body, execution.engine.node
        self.working: dict[Step, Any] = {}  # With the task that works for each, if there is one.
        self.queued: dict[str, Step] = {}  # By step key.
        self.watched: dict[int, tuple[str, list[Step]]] = {}
        self._attempts = attempts

    def _tag(self, step: Step) -> Any:
        assert step.key
        tag = self.body.tag_of(step.key[1], step.fingerprint, step.repeat)
        return tag._replace(earlier_attempts=self._attempts.get(tag.step_key, 0)) if self._attempts else tag

    def launch(self, step: Step) -> None:
        action, execution = step.action, self.execution
        if type(action) is Call:
            action.tag = self._tag(step)
            self._run(step) if action.plan.options.queue is None else self._enqueue(step)
        elif isinstance(action, Publish):
            self._record(step, Kind.RESULT, NONE, effect=(journal.publish, *action))
        elif isinstance(action, Emit):
            self._record(
                step,
                Kind.RESULT,
                NONE,
                effect=(journal.emit_one, *execution.item(action.name, None, 1, action.payload)),
            )
        elif isinstance(action, Patch):
            execution.holds += 1  # No step of either branch starts before the choice is on disk.
            execution.record(Kind.PATCH, (0, action.name, int(action.answer)), then=execution.release_hold)
        else:
            self._spawn(
                step, self._start_child(step, action) if isinstance(action, StartChild) else self._await(step, action)
            )

    def _record(
        self, step: Step, kind: int, payload: bytes, note: str | None = None, effect: tuple[Any, ...] = ()
    ) -> None:
        self.working.pop(step, None)
        if step.key and step.key in self.body.steps:
            about = (*step.key, step.fingerprint, step.repeat, getattr(step.action, "attempt", 1), step.began_at, note)
            if type(step.action) is Call and step.action.plan.options.queue is not None:
                effect = (queues.leave, step.action.tag.step_key)
            self.execution.record(kind, about, payload, effect)

    def _fail(self, step: Step, failure: Failure, effect: tuple[Any, ...] = ()) -> None:
        note, payload = stored_error(failure)
        self._record(step, Kind.ERROR, payload, note, effect)

    def _spawn(self, step: Step, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            patient.set(True)
            try:
                await work
            except Exception as error:
                self._fail(step, Failure.of(error))
            self.working.pop(step, None)
            self.execution.engine.touch(self.execution)

        self.working[step] = task = self.node.spawn(guarded())
        task.add_done_callback(lambda _: work.close())

    def _enqueue(self, step: Step) -> None:
        options, execution = step.action.plan.options, self.execution
        self.queued[step_key := step.action.tag.step_key] = step
        ticket = (*execution.pen[:2], options.queue._limits(), step_key, options.key, options.priority)
        execution.store.send(_enter_queue, ticket, lambda _: execution.read_news())

    def _run(self, step: Step) -> None:
        call: Call = step.action
        self.working[step] = None
        if call.plan.options.max_retries != 0:
            self._accept(step)
        elif step.begun:
            unknown = f"the node died while it ran {call.plan.label}, whose outcome is unknown; max_retries is 0"
            self._fail(step, Failure.of(NodeDiedError(unknown)))
        else:
            assert step.key
            about = (*step.key, step.fingerprint, step.repeat)
            self.execution.record(Kind.BEGIN, about, then=functools.partial(self._accept, step))

    def _accept(self, step: Step) -> None:
        if step.done():
            return
        needs = list(step.needs)
        while needs:
            if not (need := needs.pop()).launched:
                need.launched, need.call.tag = True, step.action.tag._replace(recorded=False)
                needs += need.needs
                self.node.calls.accept(need.call)
        step.action.ref._when_done(functools.partial(self._ended, step))
        self.node.calls.accept(step.action)

    def _ended(self, step: Step) -> None:
        outcome = step.action.ref._outcome
        if type(outcome) is bytes:
            self._record(step, Kind.RESULT, outcome, step.note)
        elif step.done() or self.execution.closed:
            return
        elif not isinstance(outcome, Failure):
            self._spawn(step, self._store_parcel(step, outcome))
        elif outcome.kind == Failure.FINAL:
            # Perhaps it was cancelled because the whole loop is being torn down, and then it must run again.
            self.node.loop.call_later(0.02, self._fail, step, outcome)
        else:
            self._fail(step, outcome)

    async def _store_parcel(self, step: Step, parcel: Payload) -> None:
        await await_values(getattr(parcel, "refs", ()))
        self._record(step, Kind.RESULT, freeze(parcel, f"the result of the step {step.action.plan.label}"), step.note)

    def _child_id(self, step: Step) -> str:
        given: str | None = step.action.request.options.get("workflow_id")
        return given or f"{self.body.row.id[:400]}/{step.action.request.name[:64]}-{self._tag(step).step_key[:16]}"

    async def _start_child(self, step: Step, action: StartChild) -> None:
        row, client = self.body.row, self.execution.engine.runs
        request = action.request._replace(options=action.request.options | {"workflow_id": self._child_id(step)})
        child_id, key, existing = await client.begin(request, row.key if action.wait else None)
        if not action.wait:
            return self._record(step, Kind.RESULT, encode(Run(child_id), "a run"))
        if existing and existing.status in ("FAILED", "CANCELED") and (existing.ended_at or 0) < (row.resumed_at or 0):
            with suppress(WorkflowConflictError):  # It was undone.
                await client.revive(existing, False, request)  # Its parent is being tried again.
        if existing:
            return await self._await(step, AwaitRun(child_id))
        self._note_watch(step, child_id, key)
        return None

    async def _await(self, step: Step, action: AwaitRun) -> None:
        key = await self.execution.store.write(_watch, self.body.row.key, action.workflow_id)
        self._note_watch(step, action.workflow_id, key)
        self.execution.read_news()

    def _note_watch(self, step: Step, workflow_id: str, key: int) -> None:
        self.watched.setdefault(key, (workflow_id, []))[1].append(step)
        if self.execution.engine.may_have_ended(key):
            self.execution.read_news()

    def hear(self, news: runs.News) -> None:
        for step_key in news.admitted:
            if not self.execution.engine.draining and (step := self.queued.pop(step_key, None)):
                step.began_at = self.execution.store.now()
                self._run(step)
        for key, outcome in news.ended.items():
            workflow_id, steps = self.watched.pop(key, ("", []))
            for step in steps:
                error: Exception | None = WorkflowNotFoundError(workflow_id, "was deleted")
                if outcome:
                    error = error_from(Finish(workflow_id, outcome.row.status, outcome.row.error, outcome.result))
                if error:
                    self._fail(step, Failure.of(error), (mail.unwatch, key))
                elif outcome:
                    self._record(step, Kind.RESULT, outcome.result, effect=(mail.unwatch, key))

    def waits(self) -> list[str]:
        waits = [f"queue {step.action.plan.options.queue.name}" for step in itertools.islice(self.queued.values(), 20)]
        waits += [f"workflow {name}" for name, _ in itertools.islice(self.watched.values(), 5)]
        return waits + ["a cancelled step to stop"] * bool(self.execution.holds)

    def stop(self, step: Step) -> None:
        """The body no longer wants it. Nothing new starts until it has really stopped.

        A step that this process never launched may have been launched before a crash.
        """
        action, execution = step.action, self.execution
        task = self.working.pop(step, None)
        if isinstance(action, StartChild) and action.wait:
            execution.holds += 1
            self.stopping_children += 1
            self.node.spawn(self._stop_child(self._child_id(step), task))
        elif type(action) is Call:
            if action in self.node.calls.live:
                execution.holds += 1
                action.on_stopped = functools.partial(self._stopped, step)
                self.node.calls.cancel(action, False)
            else:
                self._give_up_ticket(step)

    def _stopped(self, step: Step) -> None:
        self._give_up_ticket(step)
        self.execution.release_hold()

    def _give_up_ticket(self, step: Step) -> None:
        if step.action.plan.options.queue is not None:
            self.queued.pop(step_key := self._tag(step).step_key, None)
            self.execution.store.send(_leave_queue, (*self.execution.pen[:2], step_key))

    async def _stop_child(self, child_id: str, starting: Any) -> None:
        patient.set(True)
        client = self.execution.engine.runs
        if starting:
            await starting
        with suppress(WorkflowNotFoundError):
            if not self.execution.closed:
                await client.cancel(child_id, False)
                self.watched.pop((await client.row(child_id)).key, None)
                await client.finish(child_id, None, None)
        self.stopping_children -= 1
        self.execution.release_hold()

    def withdraw_waiting(self) -> None:
        """The node is stopping: give up the steps that have not begun, so that only running ones are waited for."""
        for step in list(self.working):
            if type(call := step.action) is Call and call in self.node.calls.live and not call.host and not step.begun:
                call.ref._waiters = None
                del self.working[step]
                self.body.fresh.append(step)
                self.node.calls.cancel(call, True)

    def abandon(self) -> None:
        for step, task in list(self.working.items()):
            if task:
                task.cancel()
            if type(step.action) is Call:
                self.node.calls.cancel(step.action, True)
        self.working.clear()

"""Doing what a body's steps ask for, and recording how each one ended."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from actorflow._model.calls import Call
from actorflow._model.objects import Failure, Payload
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import history, inbox, journal, queues
from actorflow._store.records import EventKind, Limits, waits_for_store
from actorflow.exceptions import NodeDiedError, TaskTimeoutError, WorkerCrashedError
from actorflow.workflow._body_api import Emit, Publish
from actorflow.workflow._definition import StartChild
from actorflow.workflow._engine.children import OtherRuns
from actorflow.workflow._handle import AwaitRun
from actorflow.workflow._replay.steps import Step
from actorflow.workflow._stored import await_values, encode, freeze, stored_error

if TYPE_CHECKING:
    from actorflow.workflow._engine.execution import Execution

_NONE = encode(None, "None")


def _enter_queue(tx: Tx, run: int, epoch: int, limits: Limits, step_key: str, key: str | None, priority: int) -> bool:
    if owned := journal.owns(tx, run, epoch):
        queues.declare(tx, limits)
        inbox.tie(tx, run)
        queues.enter(tx, limits.name, run, step_key, key, priority)
    return owned


def _leave_other_queues(tx: Tx, run: int, epoch: int, wanted: dict[str, str]) -> None:
    if journal.owns(tx, run, epoch):
        queues.leave_others(tx, run, wanted)


def _leave_queue(tx: Tx, run: int, epoch: int, step_key: str) -> None:
    if journal.owns(tx, run, epoch):
        queues.leave(tx, run, step_key)


class Actions:
    stopping_children = 0  # Cancelled children that are still cleaning up.

    def __init__(self, execution: Execution, loaded: history.Loaded) -> None:
        self.execution, self.body, self.node = execution, execution.body, execution.engine.node
        self.working: dict[Step, Any] = {}  # With the task that works for each, if there is one.
        self.queued: dict[str, Step] = {}  # By step key.
        self.others = OtherRuns(self)
        self._attempts = loaded.attempts
        self._may_have_tickets = bool(loaded.tied and loaded.row.epoch)

    def tag(self, step: Step) -> Any:
        assert step.key
        tag = self.body.tag_of(step.key[1], step.digest, step.repeat)
        return tag._replace(earlier_attempts=self._attempts.get(tag.step_key, 0)) if self._attempts else tag

    def launch(self, step: Step) -> None:
        action, execution = step.action, self.execution
        if type(action) is Call:
            action.tag = self.tag(step)
            self._run(step) if action.spec.options.queue is None else self._enqueue(step)
        elif isinstance(action, Publish):
            step.details = step.details._replace(target=action.name)
            self.record(step, EventKind.RESULT, _NONE, effect=(journal.publish, *action))
        elif isinstance(action, Emit):
            self.record(
                step,
                EventKind.RESULT,
                _NONE,
                effect=(journal.emit_one, *execution.item(action.name, None, 1, action.payload)),
            )
        else:
            self.others.launch(step)

    def record(
        self, step: Step, kind: int, payload: bytes, note: str | None = None, effect: tuple[Any, ...] = ()
    ) -> None:
        self.working.pop(step, None)
        if step.key and step.key in self.body.steps:
            step.has_ended = True
            if step.has_own_key:
                step.details = step.details._replace(own_key=True)
            if type(step.action) is Call and step.action.spec.options.queue is not None:
                effect = (queues.leave, step.action.tag.step_key)
            self.execution.record(kind, self._fields(step, note), payload, effect, about=step.details)

    def _fields(self, step: Step, note: str | None = None) -> tuple[Any, ...]:
        assert step.key
        return *step.key, step.fingerprint, step.repeat, getattr(step.action, "attempt", 1), step.began_at, note

    def note_beginning(self, step: Step, then: Callable[[], object] | None = None) -> None:
        self.execution.record(EventKind.BEGIN, self._fields(step), then=then, about=step.details)

    def note_interruption(self, step: Step) -> None:
        """Record that a step was stopped with no outcome, unless that is already on its way to the log."""
        if not step.has_ended:
            step.has_ended, step.began_at = True, step.began_at or self.body.now
            self.others.note_child(step)
            self.execution.record(EventKind.STOPPED, self._fields(step), about=step.details)

    def leave_unwanted_queues(self) -> None:
        """An edit may have taken a step out of the queue in which an earlier owner gave it a place."""
        if self._may_have_tickets:
            calls = [step for step in self.body.steps.values() if type(step.action) is Call]
            in_queues = [step for step in calls if step.action.spec.options.queue is not None]
            wanted = {self.tag(step).step_key: step.action.spec.options.queue.name for step in in_queues}
            self.execution.store.send(_leave_other_queues, (*self.execution.pen[:2], wanted))

    def fail(self, step: Step, failure: Failure, effect: tuple[Any, ...] = ()) -> None:
        note, payload = stored_error(failure)
        runs_once = type(step.action) is Call and step.action.spec.options.max_retries == 0
        if runs_once and isinstance(failure.error(), NodeDiedError | WorkerCrashedError | TaskTimeoutError):
            step.details = step.details._replace(in_doubt=True)
        self.record(step, EventKind.ERROR, payload, note, effect)

    def spawn(self, step: Step, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            waits_for_store.set(True)
            try:
                await work
            except Exception as error:
                self.fail(step, Failure.of(error))
            self.working.pop(step, None)
            self.execution.engine.touch(self.execution)

        self.working[step] = task = self.node.spawn(guarded())
        task.add_done_callback(lambda _: work.close())

    def _enqueue(self, step: Step) -> None:
        options, execution = step.action.spec.options, self.execution
        self.queued[step_key := step.action.tag.step_key] = step
        ticket = (*execution.pen[:2], options.queue._limits(), step_key, options.key, options.priority)
        execution.store.send(_enter_queue, ticket, execution.check_written)
        if execution.row.epoch:  # It may have been given its slot before it was loaded. From now on that is mail.
            execution.read_news()

    def _run(self, step: Step) -> None:
        call: Call = step.action
        self.working[step] = None
        if call.spec.options.max_retries != 0:
            self._accept(step)
        elif step.begun:
            unknown = f"{call.spec.label} was interrupted, so its outcome is unknown; max_retries is 0"
            self.fail(step, Failure.of(NodeDiedError(unknown)))
        else:
            self.note_beginning(step, functools.partial(self._accept, step))

    def _accept(self, step: Step) -> None:
        if step.done():
            return
        needs = list(step.needs)
        while needs:
            if not (need := needs.pop()).launched:
                need.launched, need.call.tag = True, step.action.tag._replace(recorded=False)
                needs += need.needs
                self.node.calls.accept(need.call)
        step.action.ref._waiters = {functools.partial(self._ended, step): None}  # Nobody else has the ref yet.
        self.node.calls.accept(step.action)

    def _ended(self, step: Step) -> None:
        outcome = step.action.ref._outcome
        if type(outcome) is bytes:
            self.record(step, EventKind.RESULT, freeze(outcome, step.action.spec.the_result), step.note)
        elif step.done() or self.execution.closed:
            return
        elif not isinstance(outcome, Failure):
            self.spawn(step, self._store_parcel(step, outcome))
        elif outcome.kind == Failure.FINAL:
            # Perhaps it was cancelled because the whole loop is being torn down, and then it must run again.
            self.node.loop.call_later(0.02, self.fail, step, outcome)
        else:
            self.fail(step, outcome)

    async def _store_parcel(self, step: Step, parcel: Payload) -> None:
        await await_values(getattr(parcel, "refs", ()))
        self.record(
            step, EventKind.RESULT, freeze(parcel, f"the result of the step {step.action.spec.label}"), step.note
        )

    def hear(self, news: history.News) -> None:
        for step_key in news.admitted:
            if not (step := self.queued.pop(step_key, None)):
                continue
            if self.execution.engine.draining:
                self.body.fresh.append(step)  # It has its slot, so the run is handed back as due.
            else:
                step.began_at = self.execution.store.now()
                self._run(step)
        self.others.hear(news.ended)

    def waits(self) -> list[str]:
        waits = [f"queue {step.action.spec.options.queue.name}" for step in itertools.islice(self.queued.values(), 20)]
        return waits + self.others.waits() + ["a cancelled step to stop"] * bool(self.execution.holds)

    def stop(self, step: Step) -> None:
        """The body no longer wants it. Nothing new starts until it has really stopped.

        A step that this process never launched may have been launched before a crash.
        """
        action, execution = step.action, self.execution
        task = self.working.pop(step, None)
        if isinstance(action, StartChild | AwaitRun):
            self.others.stop(step, task)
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
        if step.withdraw:
            self.execution.store.send(step.withdraw, (*self.execution.pen[:2], self.tag(step).step_key))
        if step.action.spec.options.queue is not None:
            self.queued.pop(step_key := self.tag(step).step_key, None)
            self.execution.store.send(_leave_queue, (*self.execution.pen[:2], step_key))

    def withdraw_waiting(self) -> None:
        """The node is stopping: give up the steps that have not begun, so that only running ones are waited for."""
        for step in list(self.working):
            if (
                type(call := step.action) is Call
                and call in self.node.calls.live
                and not call.backend
                and not step.begun
            ):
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

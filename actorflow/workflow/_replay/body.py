"""One run's body, and the replay of its log. There is no I/O here: facts come in, and steps and timers come out.

Recording and replay are the same code. A fact is told to the body only once it is on disk, one at a time, and the body
runs until it waits again. So the same log always leads the same code the same way.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import random
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._format.errors import summarize
from actorflow._format.values import Namespace
from actorflow._model import runtime
from actorflow._model.calls import CallSpec, new_call
from actorflow._store.details import Draw, Mismatch, Recovery
from actorflow._store.records import SLEEP, TIMEOUT, Event, EventKind, RunRow, StepTag
from actorflow.exceptions import SerializationError, TaskTimeoutError
from actorflow.workflow._replay.comparing import ADVICE, Asked, Objection
from actorflow.workflow._replay.cursor import HANDLING, Cursor
from actorflow.workflow._replay.loop import Future, call_site, exact_site, is_sleep, within_wait_for
from actorflow.workflow._replay.steps import Key, Step, StepLoop, Timer, defer

if TYPE_CHECKING:  # `setup.body_for` makes these, so a process that runs no body never loads them.
    from actorflow.workflow._replay.carryover import Carryover
    from actorflow.workflow._replay.matching import Matcher
    from actorflow.workflow._replay.patches import Patches


class Returned(NamedTuple):
    value: Any


class Restart(NamedTuple):
    input: bytes


class Body(StepLoop, runtime.Scope):
    is_body = True
    outcome: Returned | Restart | BaseException | None = None
    patches: Patches
    matcher: Matcher
    recovery = Recovery()
    carryover: Carryover | None = None
    mismatch: Mismatch | None = None  # The call that is its fault.
    undone = False  # Undo steps have run.
    final_fault = False  # Other code would not fix its fault.
    check_arguments: Callable[[tuple[Any, ...], dict[str, Any]], None]
    # The log was written on the other side of Python 3.12, where `wait_for` takes other turns of the loop.
    foreign_python: str | None = None

    def __init__(
        self, row: RunRow, namespace: Namespace, load: Callable[[bytes], Any], on_fault: Callable[[], object]
    ) -> None:
        super().__init__(row.started_at or row.created_at, namespace, load, on_fault)
        self.row = row
        self.label = row.name
        self.fresh: list[Step] = []  # New steps, for the engine to start.
        self.mailboxes: dict[str, deque[Event]] = {}
        self.receivers: dict[str, dict[Future, Cursor]] = {}
        self.received: list[int] = []
        self.saga_numbers = itertools.count(1)
        self.sagas_pending: set[int] = set()
        self.told_at = 0.0  # The time of the last fact. Unlike `now`, it goes back for one that was carried over.
        self._cursor = Cursor()
        self._outer_error = sys.exception()  # The node's loop may itself be running inside an `except` block.
        self._deadlines: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()

    @functools.cached_property
    def tag(self) -> StepTag:
        return self.tag_of("", b"", 0)

    def tag_of(self, name: str, digest: bytes, repeat: int) -> StepTag:
        row = self.row
        return StepTag(row.id, row.key, row.epoch, row.seed, name, digest, repeat)

    @functools.cached_property
    def random(self) -> random.Random:
        return random.Random(self.row.seed)

    def begin(self, function: Callable[[], Awaitable[Any]]) -> None:
        context = runtime.new_context()
        context.run(runtime.scope.set, self)
        self._root = self.create_task(self._live(function), context=context)
        self._root.cursor = self._cursor
        self.settle()

    async def _live(self, function: Callable[[], Awaitable[Any]]) -> None:
        outcome: Returned | BaseException
        try:
            outcome = Returned(await (self._in_time(function) if self.row.timeout is not None else function()))
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.failures.notice(outcome := error)
        try:
            # As in `asyncio.run`, other tasks are cancelled and may clean up. Steps that nobody awaited finish.
            while len(self.tasks) > 1 and not self.closed:
                for task in (others := [task for task in self.tasks if task is not self._root]):
                    task.cancel()
                await asyncio.wait(others)
            while (self.steps or self.deferred) and type(outcome) is Returned and not self.closed:
                await asyncio.wait([*self.steps.values(), *self.deferred])
        except asyncio.CancelledError as error:
            outcome = error
        self.outcome = self.outcome or outcome

    async def _in_time(self, function: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with asyncio.timeout(self.row.timeout) as limit:
                return await function()
        except TimeoutError:
            if limit.expired():
                raise TaskTimeoutError(f"the run did not finish within its timeout of {self.row.timeout:g} s") from None
            raise

    def cursor(self) -> Cursor:
        """That of the running task. A callback has the body's own."""
        return getattr(asyncio.current_task(self), "cursor", self._cursor)

    def _is_handling(self) -> bool:
        if (error := sys.exception()) is None or error is self._outer_error:
            return False
        self.failures.notice(error)
        return True

    def task_began(self, task: Any) -> None:
        task.cursor = self.cursor().spawn(self.position, self._is_handling())

    def task_failed(self, task: asyncio.Task[Any], error: BaseException) -> None:
        self.failures.watch(task, error)

    def draw(self, function: str, make: Callable[[], float]) -> float:
        """A value of `workflow.now()`, `random()` or `uuid4()`: the one that was drawn here before, or a new one."""
        cursor = self.cursor()
        handling = cursor.handling or self._is_handling()
        site = exact_site() if self.carryover or self.failures.has_any() else (0, 0)
        return self.matcher.draw(Draw(HANDLING * handling, function, make(), self.position, *site), make, cursor)

    def new_step(self) -> Step:
        step: Step = self.ranked(Step(loop=self), Future)
        step.cursor = self.cursor()
        if sys.exception() is not None:
            step.handling = self._is_handling()
        if step.handling or step.cursor.handling or (self.carryover and self.carryover.handlers):
            step.site = call_site()
        return step

    def call(self, asked: Asked, action: Any, step: Step | None = None) -> Step:
        """Ask for something to be done, unless the log already has its outcome."""
        step, key = step or self.new_step(), (self.position, asked.name, self.counts.get(asked.name, 0) + 1)
        if objection := self.matcher.name_step(step, key, asked):
            self.block_for(objection)
        self.counts[asked.name], step.action, self.steps[key] = key[2], action, step
        self.fresh.append(step)
        self.failures.recent_calls.append(step.details.number)
        return step

    def block_for(self, objection: Objection | None) -> None:
        if objection and not self.fault:
            self.mismatch = objection.call
            self.refuse(objection.why)

    def step(self, plan: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if plan.streams or plan.returns > 1:
            raise TypeError(f"{plan.name} cannot be a step, which has one result; return a list, or use workflow.emit")
        return defer(self, functools.partial(self._task, plan), args, kwargs)

    def _task(self, plan: CallSpec, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = new_call(plan, args, kwargs)
        if not self.unfinished:
            self.call(Asked.of(plan, args, kwargs), call, step)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if self.foreign_python and self.replaying and within_wait_for():
            raise self.refuse(self.foreign_python)
        timer = Timer(callback, args, context)
        name = SLEEP if is_sleep(callback) else TIMEOUT
        timer.body, timer.deadline, timer.fingerprint = self, when, b"%.3f" % (when - self.now)
        self.matcher.name_timer(timer, (self.position, name, self.count(name)), self.cursor())
        self.timers[timer.key] = timer
        if name == TIMEOUT and self.row.resumed_at and self.now < self.row.resumed_at:
            timer.deadline += self.row.resumed_at - self.now  # What is tried again gets its full time again.
        if len(self._deadlines) > 2 * len(self.timers) + 64:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2].key in self.timers)
        heappush(self._deadlines, (timer.deadline, next(self._order), timer))
        return timer

    def next_deadline(self) -> float | None:
        """Of the timers that have not been taken as due."""
        while self._deadlines and ((first := self._deadlines[0][2]).is_kept or first.key not in self.timers):
            heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines and self._deadlines[0][0] < float("inf") else None

    def take_due(self, now: float) -> Iterator[Timer]:
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            yield heappop(self._deadlines)[2]

    def deliver(self, fact: Event) -> None:
        self.position += 1
        self.counts.clear()
        self.failures.recent_calls.clear()
        if fact.kind != EventKind.STOPPED:
            self.told_at, self.now = fact.at, max(self.now, fact.at)
        if self.replaying and self.matcher.draws:  # The fact brought those that had been drawn when it was written.
            self.matcher.draws = [draw for draw in self.matcher.draws if draw.position > fact.seen]
        while self.dropped and self.dropped[oldest := next(iter(self.dropped))] <= fact.seen:
            del self.dropped[oldest]
        kind, key = fact.kind, fact.key
        if kind <= EventKind.ERROR or kind == EventKind.BEGIN:
            self._deliver_to_step(fact, key)
        elif kind == EventKind.TIMER:
            if timer := self.timers.pop(key, None):
                self.ready.append(timer)
                if fact.name == TIMEOUT:
                    self.failures.last_timeout = fact.position
            elif key not in self.dropped:
                self._diverge(fact)
        elif kind == EventKind.MESSAGE:
            self.mailboxes.setdefault(fact.name, deque()).append(fact)
            self.wake_receiver(fact.name)
        elif kind == EventKind.CANCEL:
            self._root.cancel()
        elif kind == EventKind.STOPPED:
            self.interrupted.pop(key, None)
        self.settle()

    def _deliver_to_step(self, fact: Event, key: Key) -> None:
        step = self.steps.get(key)
        if step is None:
            if key not in self.dropped:
                self._diverge(fact)
            elif fact.kind != EventKind.BEGIN:
                self.interrupted.pop(key, None)
                self.failures.unheard += [fact.position] * (fact.kind == EventKind.ERROR)
        elif fact.kind == EventKind.BEGIN:
            step.begun = True
        else:
            try:
                value = self.decode(fact.payload)
            except SerializationError as error:
                why = f"the recorded outcome of the step {fact.name} cannot be loaded: {error}"
                self.block_for(Objection(Mismatch(unloadable=fact.name), why))
                return
            del self.steps[key]
            step.action = None
            if fact.kind == EventKind.RESULT:
                step.set_result(value)
            else:
                if isinstance(value, StopIteration):  # No future can hold one.
                    value, cause = RuntimeError(f"{fact.name} raised StopIteration"), value
                    value.__cause__ = cause
                self.failures.add(value, fact.position)
                step.set_exception(value)

    def _diverge(self, fact: Event) -> None:
        asked = [_spell(key[1]) for key in itertools.islice((*self.steps, *self.timers), 5)]
        asked += [f"a message on {topic!r}" for topic in self.receivers]
        self.refuse(
            f"its history has {_spell(fact.name)} at position {fact.position}, but the code now asks for "
            f"{', '.join(asked) or 'nothing'}{' at another point' if _spell(fact.name) in asked else ''}. {ADVICE}"
        )

    def check_finished(self, unread: deque[Event]) -> None:
        """A body that has ended must not have gone further when its log was written."""
        for fact in unread:
            if fact.seen >= self.position and fact.kind not in (EventKind.PATCH, EventKind.STOPPED):
                how = f"raises {summarize(self.outcome)}" if isinstance(self.outcome, BaseException) else "ends"
                what = _spell(fact.name) if fact.kind < EventKind.MESSAGE else "more"
                self.refuse(f"its history has {what} at position {fact.position}, but the code now {how}. {ADVICE}")

    def message_for(self, topic: str, cursor: Cursor) -> Event | None:
        """The next one that this task may receive."""
        if not (mailbox := self.mailboxes.get(topic)):
            return None
        return self.carryover.receipts.choose(topic, mailbox, cursor) if self.carryover else mailbox[0]

    def take_message(self, topic: str, cursor: Cursor) -> Event:
        message = self.message_for(topic, cursor)
        assert message
        self.mailboxes[topic].remove(message)
        self.received.append(message.origin)
        self.matcher.note_receipt(message, self.position, cursor)
        self.wake_receiver(topic)
        return message

    def wake_receiver(self, topic: str) -> None:
        for waiter, cursor in self.receivers.get(topic, {}).items():
            if waiter.done() or not self.mailboxes.get(topic):
                break
            if self.message_for(topic, cursor):
                waiter.set_result(None)
                break


def _spell(name: str) -> str:
    return {SLEEP: "a sleep", TIMEOUT: "a timeout"}.get(name, f"the step {name}")


def current_body(function: str) -> Body:
    within = runtime.scope.get()
    if not isinstance(within, Body):
        raise RuntimeError(f"workflow.{function} can only be used in the body of a workflow, not in a step or outside")
    return within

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
from collections.abc import Awaitable, Callable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

from actorflow._core import identity, runtime
from actorflow._core.calls import Plan, new_call
from actorflow._format import arguments
from actorflow._format.values import Namespace, preferred
from actorflow._store.details import Details, Draw, Mismatch, Recovery
from actorflow._store.records import EFFECTS, SLEEP, TIMEOUT, Fact, Kind, RunRow, StepTag
from actorflow.exceptions import SerializationError, TaskTimeoutError
from actorflow.workflow._carryover import Carryover
from actorflow.workflow._cursor import HANDLING, TIMER, Cursor
from actorflow.workflow._failures import Failures
from actorflow.workflow._loop import BodyLoop, Future, call_site, is_sleep, within_wait_for
from actorflow.workflow._patches import Patches
from actorflow.workflow._steps import Key, Step, Timer, arguments_fingerprint, defer, digest_of
from actorflow.workflow._stored import decode

_OTHER_ARGUMENTS = "with other arguments"
_ADVICE = 'Restore the old code, or put the change behind `if workflow.patched("name"):`, and resume the run'


class Asked(NamedTuple):
    """What a step asks for, in the terms by which it is compared with a recorded call."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    identity: str = ""
    on_resume: str | None = None
    parameter_names: Callable[[], Sequence[str]] = tuple
    fingerprint: bytes = b""  # Given only where format 1 took it in a way of its own.

    @classmethod
    def of(cls, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked:
        return cls(plan.label, args, kwargs, plan.identity, plan.options.on_resume, plan.parameter_names)


class Returned(NamedTuple):
    value: Any


class Restart(NamedTuple):
    input: bytes


class Body(BodyLoop, runtime.Scope):
    is_body = True
    replaying = True
    outcome: Returned | Restart | BaseException | None = None
    copying = False  # What is pickled just now comes straight back to this body.
    patches: Patches
    recovery = Recovery()
    carryover: Carryover | None = None
    mismatch: Mismatch | None = None  # The call that is its fault.
    undone = False  # Undo steps have run.
    final_fault = False  # Other code would not fix its fault.
    check_arguments: Callable[[tuple[Any, ...], dict[str, Any]], None]
    # The log was written on the other side of Python 3.12, where `wait_for` takes other turns of the loop.
    foreign_python: str | None = None

    def __init__(self, row: RunRow, namespace: Namespace, on_fault: Callable[[], object]) -> None:
        super().__init__(row.started_at or row.created_at, on_fault)
        self.row, self.label, self.namespace = row, row.name, namespace
        self.steps: dict[Key, Step] = {}
        self.timers: dict[Key, Timer] = {}
        # A fact may have been on its way to the disk when its step or timer was cancelled.
        self.dropped: dict[Key, int] = {}
        self.fresh: list[Step] = []  # For the execution to start,
        self.stopped: list[Step] = []  # and to stop.
        self.interrupted: dict[Key, Step] = {}  # Those that were stopped, while the log does not say so.
        self.recorded: dict[Key, Fact] = {}  # The steps in the log that it has still to ask for.
        self.unfinished: list[Step] = []  # Found within the value that was last pickled.
        self.deferred: dict[Step, None] = {}
        self.mailboxes: dict[str, deque[Fact]] = {}
        self.receivers: dict[str, dict[Future, None]] = {}
        self.received: list[int] = []
        self.failures = Failures(self)
        self.draws: list[Draw] = []  # Those that the log does not have yet.
        self.saga_numbers = itertools.count(1)
        self.sagas_pending: set[int] = set()
        self.told_at = 0.0  # The time of the last fact. Unlike `now`, it goes back for one that was carried over.
        self._cursor = Cursor()
        self._last_number = 0
        self._outer_error = sys.exception()  # The node's loop may itself be running inside an `except` block.
        self._repeats: dict[tuple[str, bytes], int] = {}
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
        self._last_number = self.carryover.last_number if self.carryover else 0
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

    def decode(self, payload: Any, load: Callable[[Any], Any] = decode) -> Any:
        """Load a stored value, or with `unpack` a copied one, with the classes of this run's own code."""
        if not self.namespace:
            return load(payload)
        token = preferred.set(self.namespace)
        try:
            return load(payload)
        finally:
            preferred.reset(token)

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
        cursor, value = self.cursor(), make()
        mark = HANDLING * (cursor.handling or self._is_handling())
        cursor.drew |= cursor.diverged
        if self.carryover and (earlier := self.carryover.draw(cursor.followed + mark, function)) is not None:
            value = earlier
        elif self.carryover:
            cursor.drew = True
            while function != "now" and value in self.carryover.drawn:
                value = make()
        if self.row.format:  # The calls of format 1 have no places.
            self.draws.append(Draw(cursor.place + mark, function, value, self.position))
        return value

    def new_step(self) -> Step:
        step: Step = self.ranked(Step(loop=self), Future)
        step.cursor, step.handling = self.cursor(), self._is_handling()
        if step.handling or step.cursor.handling or (self.carryover and self.carryover.handlers):
            step.site = call_site()
        return step

    def _next_repeat(self, name: str, digest: bytes) -> int:
        repeat = self._repeats.get((name, digest), 0) + 1
        while self.carryover and (name, digest, repeat) in self.carryover.repeats:
            repeat += 1
        self._repeats[name, digest] = repeat
        return repeat

    def call(self, asked: Asked, action: Any, step: Step | None = None) -> Step:
        """Ask for something to be done, unless the log already has its outcome."""
        name, format, step = asked.name, self.row.format, step or self.new_step()
        step.fingerprint = asked.fingerprint or arguments_fingerprint(name, asked.args, asked.kwargs, format)
        step.action, step.identity, step.digest = action, asked.identity, digest_of(step.fingerprint, format)
        key = step.key = self.position, name, self.count(name)
        if self.recorded and (fact := self.recorded.pop(key, None)) and (change := self._change(step, asked, fact)):
            self.refuse_changed(
                Mismatch(name, step.cursor.place),
                f"its history has the step {name} at position {fact.position}",
                change,
            )
        if name not in EFFECTS:
            self._place(step, asked)
        else:
            step.repeat = self._next_repeat(name, step.digest)
            if self.carryover:
                self.carryover.match_by_count(step, name)
        self.steps[key] = step
        self.fresh.append(step)
        return step

    def _place(self, step: Step, asked: Asked) -> None:
        """Give a step its number and key, which are those of an earlier generation if that made the same call."""
        cursor, name, own_digest, number, inserted = step.cursor, asked.name, step.digest, 0, False
        if self.carryover:
            change = functools.partial(self._change, step, asked)
            if earlier := self.carryover.match(step, name, cursor, change):
                number = earlier.details.number if step.is_known else 0
            elif earlier := self.carryover.edited_call(name, cursor):
                step.change = change(earlier.fact) or ""
                earlier = None if cursor.has_inserted else earlier
            cursor.has_inserted |= not earlier
            inserted = not earlier or earlier.details.inserted
            if earlier and earlier.details.number and not earlier.details.in_place:
                cursor.follow(earlier.details.number)
        if not step.is_known:
            step.repeat = self._next_repeat(name, step.digest)
        if not number:
            number = self._last_number = self._last_number + 1
        handling = step.handling or cursor.handling
        step.details = Details(
            number=number,
            place=cursor.place,
            task=cursor.path,
            step=step.identity,
            handling=handling,
            in_place=step.handling,
            in_graph=cursor.in_graph,
            on_resume=asked.on_resume or "",
            sagas=cursor.sagas,
            undoes=cursor.undoes,
            inserted=inserted,
            site=step.site if handling else 0,
            key="" if step.digest == own_digest else step.digest.hex(),
        )
        self.failures.recent_calls.append(number)
        if not step.handling:
            cursor.move(number)

    def _change(self, step: Step, asked: Asked, fact: Fact) -> str | None:
        """How a call differs from a recorded one of its name, if it does."""
        if step.identity and (other := identity.difference(Details.load(fact.details).step, step.identity)):
            return f"as another function ({other})"
        if step.fingerprint == fact.fingerprint:
            return None
        if not self.row.format:
            return _OTHER_ARGUMENTS
        other = arguments.difference(fact.fingerprint, asked.args, asked.kwargs, asked.parameter_names())
        return other and f"{_OTHER_ARGUMENTS} ({other})"

    def check_not_repeated(self, step: Step) -> None:
        """Block the run if a step that is about to run may be one whose result was carried over."""
        if step.done() or not (self.carryover and step.key and (found := self.carryover.doubt(step, step.key[1]))):
            return
        if found is not step.rival:
            change = step.change or _OTHER_ARGUMENTS
        elif identity.is_ambiguous(step.identity):
            change = "at another point, and several steps that cannot be told apart have that name; give each a name="
        else:
            change = "at another point, so that result may belong to a later turn of a loop"
        call = Mismatch(step.key[1], step.details.place)
        self.refuse_changed(call, f"it has an unused result of the step {call.step} from before", change)

    def refuse_changed(self, call: Mismatch, recorded: str, change: str) -> None:
        """Block the run, since going on might repeat a step or give it another call's result."""
        self.mismatch = self.mismatch if self.fault else call
        name = call.step
        self.refuse(
            f"{recorded}, but the code now asks for {name} {change}. Arguments must not depend on the "
            f"time, on chance or on the order of a set. {_ADVICE}. Or resume it with keep={name!r} (--keep) to use "
            f"the recorded result all the same, or with rerun={name!r} (--rerun) to let the calls that differ run"
        )

    def step(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if plan.streams or plan.returns > 1:
            raise TypeError(f"{plan.name} cannot be a step, which has one result; return a list, or use workflow.emit")
        return defer(self, functools.partial(self._task, plan), args, kwargs)

    def _task(self, plan: Plan, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = new_call(plan, args, kwargs)
        if not self.unfinished:
            self.call(Asked.of(plan, args, kwargs), call, step)

    def drop_step(self, step: Step) -> None:
        if step.key and self.steps.pop(step.key, None):
            self.dropped[step.key] = self.position
            self.stopped.append(step)
            if (step.launched or self.replaying) and not step.is_kept and step.key[1] not in EFFECTS:
                self.interrupted[step.key] = step

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if self.foreign_python and self.replaying and within_wait_for():
            raise self.refuse(self.foreign_python)
        timer = Timer(callback, args, context)
        name, cursor = SLEEP if is_sleep(callback) else TIMEOUT, self.cursor()
        timer.body, timer.deadline, timer.fingerprint, timer.is_kept = self, when, b"%.3f" % (when - self.now), False
        timer.key, timer.repeat = (self.position, name, self.count(name)), self._next_repeat(name, timer.fingerprint)
        (timer.place, followed), timer.path = cursor.branch(TIMER), cursor.path
        self.timers[timer.key] = timer
        if self.carryover:
            self.carryover.match_by_count(timer, name, followed)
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

    def deliver(self, fact: Fact) -> None:
        self.position += 1
        self.counts.clear()
        self.failures.recent_calls.clear()
        if fact.kind != Kind.STOPPED:
            self.told_at, self.now = fact.at, max(self.now, fact.at)
        if self.draws and self.replaying:  # The fact brought those that had been drawn when it was written.
            self.draws = [draw for draw in self.draws if draw.position > fact.seen]
        while self.dropped and self.dropped[oldest := next(iter(self.dropped))] <= fact.seen:
            del self.dropped[oldest]
        kind, key = fact.kind, fact.key
        if kind <= Kind.ERROR or kind == Kind.BEGIN:
            self._deliver_to_step(fact, key)
        elif kind == Kind.TIMER:
            if timer := self.timers.pop(key, None):
                self.ready.append(timer)
                if fact.name == TIMEOUT:
                    self.failures.last_timeout = fact.position
            elif key not in self.dropped:
                self._diverge(fact)
        elif kind == Kind.MESSAGE:
            self.mailboxes.setdefault(fact.name, deque()).append(fact)
            self.wake_receiver(fact.name)
        elif kind == Kind.CANCEL:
            self._root.cancel()
        elif kind == Kind.STOPPED:
            self.interrupted.pop(key, None)
        self.settle()

    def _deliver_to_step(self, fact: Fact, key: Key) -> None:
        step = self.steps.get(key)
        if step is None:
            if key not in self.dropped:
                self._diverge(fact)
            elif fact.kind != Kind.BEGIN:
                self.interrupted.pop(key, None)
                self.failures.unheard += [fact.position] * (fact.kind == Kind.ERROR)
        elif fact.kind == Kind.BEGIN:
            step.begun = True
        else:
            try:
                value = self.decode(fact.payload)
            except SerializationError as error:
                self.refuse(f"the recorded outcome of the step {fact.name} cannot be loaded: {error}")
                return
            del self.steps[key]
            step.action = None
            if fact.kind == Kind.RESULT:
                step.set_result(value)
            else:
                if isinstance(value, StopIteration):  # No future can hold one.
                    value, cause = RuntimeError(f"{fact.name} raised StopIteration"), value
                    value.__cause__ = cause
                self.failures.add(value, fact.position)
                step.set_exception(value)

    def _diverge(self, fact: Fact) -> None:
        asked = [_spell(key[1]) for key in itertools.islice((*self.steps, *self.timers), 5)]
        asked += [f"a message on {topic!r}" for topic in self.receivers]
        self.refuse(
            f"its history has {_spell(fact.name)} at position {fact.position}, but the code now asks for "
            f"{', '.join(asked) or 'nothing'}{' at another point' if _spell(fact.name) in asked else ''}. {_ADVICE}"
        )

    def check_finished(self, unread: deque[Fact]) -> None:
        """A body that has ended must not have gone further when its log was written."""
        for fact in unread:
            if fact.seen >= self.position and fact.kind not in (Kind.PATCH, Kind.STOPPED):
                how = f"raises {self.outcome!r}" if isinstance(self.outcome, BaseException) else "ends"
                what = _spell(fact.name) if fact.kind < Kind.MESSAGE else "more"
                self.refuse(f"its history has {what} at position {fact.position}, but the code now {how}. {_ADVICE}")

    def wake_receiver(self, topic: str) -> None:
        waiter = next(iter(self.receivers.get(topic, ())), None)
        if waiter and not waiter.done() and self.mailboxes.get(topic):
            waiter.set_result(None)


def _spell(name: str) -> str:
    return {SLEEP: "a sleep", TIMEOUT: "a timeout"}.get(name, f"the step {name}")


def current_body(function: str) -> Body:
    within = runtime.scope.get()
    if not isinstance(within, Body):
        raise RuntimeError(f"workflow.{function} can only be used in the body of a workflow, not in a step or outside")
    return within

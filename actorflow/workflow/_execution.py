"""One loaded run: it writes the facts that its body should hear, and tells it each one once that is on disk."""

from __future__ import annotations

import asyncio
import functools
import itertools
import json
from collections import deque
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from actorflow._core.objects import Failure
from actorflow._core.output import Printed
from actorflow._format.errors import printable
from actorflow._store import control, history, journal, runs
from actorflow._store.history import Loaded
from actorflow._store.records import Ending, Fact, Finish, Kind, Letter
from actorflow.workflow._actions import Actions
from actorflow.workflow._body import Restart, Returned, Timer
from actorflow.workflow._programs import Code
from actorflow.workflow._replay import Spares, body_for, is_news
from actorflow.workflow._steps import Step
from actorflow.workflow._stored import encode, stored_error
from actorflow.workflow._suspects import Probation

if TYPE_CHECKING:
    from actorflow.workflow._engine import Engine

_REPLAY_TURN = 2000  # Facts replayed before the node's other work gets a turn.
_SHOW_STEPS_AFTER = 0.3
_MAX_LINE = 16_000
_MAX_LAST_ERROR = 2000


def _last_error(step: Step) -> str | None:
    failure = getattr(step.action, "retried_for", None)
    return stored_error(failure)[0][-_MAX_LAST_ERROR:] if failure else None


class Execution:
    closed = False
    in_flight = 0  # Facts on their way to the disk.
    holds = 0  # Reasons to start no step just now.
    reads = 0  # How many times it has asked for its news.
    probation: Probation | None = None
    _alarm: asyncio.TimerHandle | None = None
    _alarm_for: float | None = None
    _reading = _read_again = False
    _lines = 0
    _errors: Mapping[tuple[Step, int], str | None] = MappingProxyType({})  # By running step and attempt.

    def __init__(self, engine: Engine, loaded: Loaded, code: Code, fresh: bool) -> None:
        self.engine, self.store, self.loop, row = engine, engine.store, engine.node.loop, loaded.row
        self.row, self.pen = row, (row.key, row.epoch, row.generation)
        self._ready = deque([fact for fact in loaded.facts if fact.position > 0])
        self._length = len(self._ready)
        self.body, self._entry = body_for(loaded, code, fresh, functools.partial(engine.node.post, self.advance_soon))
        self._spares = Spares(self.body, loaded.facts) if len(loaded.facts) > self._length else None
        self.actions = Actions(self, loaded.attempts)
        self._offsets, self._letters, self._mail = loaded.offsets, loaded.letters, row.mail
        self._heard = max((f.origin for f in loaded.facts if f.kind in (Kind.MESSAGE, Kind.CANCEL)), default=0)
        self._mail_read_at = self.store.now()
        self._shown, self._passed, self._shown_passed = (row.waiting_for, None), self.body.passed, loaded.passed
        self._catching_up = True
        if row.deaths:
            self.probation = Probation(self, loaded.streak)

    def advance_soon(self) -> None:
        self.loop.call_soon(self.advance, context=self.engine.context)

    def advance(self) -> None:
        """Only ever called by the loop itself: asyncio lets no task drive another loop's tasks."""
        if self.closed:
            return None
        body, ready = self.body, self._ready
        with body:
            if self._entry:
                entry, self._entry = self._entry, None
                body.begin(entry)
            for _ in range(_REPLAY_TURN):
                if (
                    body.fault
                    or body.outcome is not None
                    or not (ready or (self._spares and self._reuse(self._spares)))
                ):
                    break
                body.deliver(ready.popleft())
            else:
                return self.advance_soon()
        if body.outcome is not None and ready:
            body.check_finished(ready)
        body.replaying = False
        if body.fault:
            return self._block()
        while body.fresh_patches:
            self.holds += 1  # No step of either branch starts before the choice is on disk.
            name = body.fresh_patches.pop()
            self.record(Kind.PATCH, (0, name, int(body.patches[name])), then=self.release_hold)
        self._passed = body.position + 1
        if body.outcome is not None:
            return self._end()
        while self._spares and (spare := self._spares.take()):  # Those that must keep their place behind other facts.
            self.in_flight += 1
            self._copy(spare, lambda fact, written: self._recorded(fact, None, written))
        if body.stopped:
            self._stop_dropped()
        if self._letters or body.timers:
            self._record_due()
        if self._catching_up and not self.in_flight:
            self._catching_up = False  # What happened while the run was down comes before any step starts again.
        if body.fresh and not (self._catching_up or self.holds or self.engine.draining):
            self._launch()
        return self.engine.touch(self)

    def _reuse(self, spares: Spares) -> bool:
        """A spare is on disk already, so the body hears it without waiting for its copy to get there."""
        body = self.body
        body.replaying = False
        if self.in_flight or (body.fresh_patches and not body.retracing) or not (spare := spares.take()):
            return False
        self._ready.append(self._copy(spare, lambda _, written: self.check_written(written)))
        return True

    def _copy(self, spare: Fact, done: Callable[[Fact, bool | Exception], None]) -> Fact:
        self._length += 1
        fact = spare._replace(position=self._length, seen=self.body.position)
        self.store.send(journal.append, (self.pen, fact), functools.partial(done, fact))
        return fact

    def _stop_dropped(self) -> None:
        stopped, self.body.stopped = self.body.stopped, []
        for step in stopped:
            self.actions.stop(step)

    def _launch(self) -> None:
        fresh, self.body.fresh = self.body.fresh, []
        for step in fresh:
            if not step.done() and not step.launched:
                step.launched, step.began_at = True, self.store.now()
                self.actions.launch(step)

    def release_hold(self) -> None:
        self.holds -= 1
        self.advance_soon()

    def _record_due(self) -> None:
        """Messages and timers enter the log in the order of the store's clock, however late we come to them."""
        body, now = self.body, self.store.now()
        deadline = body.next_deadline()
        if deadline is not None and deadline <= now and body.receivers:
            if self._mail_read_at < deadline:
                return self.read_news()  # A message may have come in time without our hearing of it.
            now = self._mail_read_at
        if self._letters or (deadline is not None and deadline <= now):
            events: list[tuple[float, Letter | Timer]] = [(timer.deadline, timer) for timer in body.take_due(now)]
            times = itertools.accumulate((letter.at for letter in self._letters), max)
            events += zip(times, self._letters, strict=True)
            self._heard, self._letters = self._letters[-1].number if self._letters else self._heard, []
            for _, event in sorted(events, key=lambda event: event[0]):
                if isinstance(event, Letter):
                    self.record(event.kind, (event.number, event.topic, 0), event.payload)
                else:
                    self.record(Kind.TIMER, (*event.key, event.fingerprint, event.repeat))
            deadline = body.next_deadline()
        if deadline != self._alarm_for:
            self._set_alarm(deadline)
        return None

    def _set_alarm(self, deadline: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_for = deadline
        if deadline is not None:
            delay = min(max(deadline - self.store.now(), 0.001), 60)
            self._alarm = self.loop.call_later(delay, self.check_time, context=self.engine.context)

    def check_time(self) -> None:
        self._set_alarm(None)
        self.advance()

    def record(
        self,
        kind: int,
        about: tuple[Any, ...],
        payload: bytes = b"",
        effect: tuple[Any, ...] = (),
        then: Callable[[], object] | None = None,
    ) -> None:
        """Append a fact, whose fields from `origin` on are `about`, and do `effect` in the same transaction."""
        if self.closed:
            return
        self._length += 1
        self.in_flight += 1
        fact = Fact(self._length, kind, self.store.now(), self.body.position, *about, payload=payload)  # type: ignore[misc]
        if self.probation:
            self.probation.note(fact)
        done = functools.partial(self._recorded, fact, then)
        if effect:
            self.store.send(journal.append_with, (self.pen, fact, *effect), done)
        else:
            self.store.send(journal.append, (self.pen, fact), done)

    def _recorded(self, fact: Fact, then: Callable[[], object] | None, written: bool | Exception) -> None:
        self.in_flight -= 1
        if written is not True:
            return self.check_written(written)
        if self.body.retracing and is_news(fact):
            self.body.retracing = False
        self._ready.append(fact)
        if then and not self.closed:
            then()
        return self.advance()

    def check_written(self, written: bool | Exception) -> None:
        if isinstance(written, Exception) and not self.closed:
            self.body.refuse(f"the store failed on a part of its history: {written}")
            self._block()
        elif not written:
            self.abandon()

    def read_news(self) -> None:
        """Read the inbox, and learn of the runs and queues that it waits for."""
        self._read_again = self._reading
        if not self._reading and not self.closed:
            self._reading, self.reads = True, self.reads + 1
            heard = max([self._heard, *(letter.number for letter in self._letters)])
            request = (self.row.key, heard, bool(self.actions.others.watched), bool(self.actions.queued))
            self.store.fetch(history.news, request, functools.partial(self._got_news, self.store.now()))

    def _got_news(self, asked_at: float, news: history.News | Exception) -> None:
        self._reading = False
        if self.closed:
            return None
        if isinstance(news, Exception):
            return self.check_written(news)
        self._mail, self._mail_read_at = news.mail, asked_at
        self._letters += news.letters
        self.actions.hear(news)
        if self._read_again:
            self.read_news()
        return self.advance()

    def emit(self, stream: str, step_key: str | None, attempt: int, payload: bytes) -> None:
        self.store.send(journal.emit, (self.row.key, *self.item(stream, step_key, attempt, payload)))

    def item(self, stream: str, step_key: str | None, attempt: int, payload: bytes) -> tuple[Any, ...]:
        place = self._offsets.get(stream, 0)
        self._offsets[stream] = place + 1
        return self.row.epoch, stream, place, step_key, attempt, payload

    def keep_output(self, printed: Printed) -> None:
        for start in range(0, min(len(printed.text), 64 * _MAX_LINE), _MAX_LINE):
            text = printed.text[start : start + _MAX_LINE].replace("\0", "\\x00")
            number, self._lines = self.row.epoch << 32 | self._lines, self._lines + 1
            line = (number, self.store.now(), printed.descriptor, printable(printed.label), printed.pid, text)
            self.store.send(journal.keep_output, (*self.pen[:2], *line))

    def is_working(self) -> bool:
        """False once only mail or time can move it."""
        waits = self.in_flight or self.holds or self._reading or self._entry or self._ready or self._letters
        return bool(waits or self.actions.working or (self.body.fresh and not self.engine.draining))

    def _slow_steps(self) -> list[Step]:
        before = self.store.now() - _SHOW_STEPS_AFTER
        return [step for step in itertools.islice(self.actions.working, 50) if step.began_at < before and step.key]

    def waiting_for(self) -> str | None:
        waits = [*self.body.receivers, *self.actions.waits()]
        waits += [f"durable actor {step.actor!r}" for step in self._slow_steps() if step.actor][:5]
        if not waits and self.body.timers and not self.actions.working:
            waits = ["timer"]
        elif not waits and not self.is_working():
            waits = ["nothing but a cancel"]  # Such as a lock or event that none of its tasks will release.
        return ", ".join(dict.fromkeys(waits)) or None

    def show(self) -> bool:
        """Tell the store what it is doing, if that has changed. True if it should be asked again soon."""
        # Describing an error is dear, so only those of new attempts are described.
        attempts = [(step, getattr(step.action, "attempt", 1)) for step in self._slow_steps()]
        self._errors = {key: self._errors.get(key) or _last_error(key[0]) for key in attempts}
        running = [(step.key and step.key[1], step.began_at, n, error) for (step, n), error in self._errors.items()]
        shown = self.waiting_for(), json.dumps(running) if running else None
        if shown != self._shown or (any(shown) and self._passed != self._shown_passed):
            self._shown, self._shown_passed = shown, self._passed  # type: ignore[assignment]
            self.store.send(runs.show, (*self.pen[:2], *shown, self._passed))
        return bool(self.actions.working)

    def hand_back(self) -> None:
        """Leave it to the store until it has mail or its next timer is due."""
        wake_at = self.store.now() if self.body.fresh or self.is_working() else self.body.next_deadline()
        blamed = int(bool(self.probation and self.probation.accused))
        self.store.send(runs.release, (*self.pen[:2], self._mail, wake_at, self.waiting_for(), self._passed, blamed))
        self.abandon()

    def abandon(self) -> None:
        """Stop this copy of the run, and record nothing more."""
        if self._close():
            self.engine.left(self, None)

    def _close(self) -> bool:
        if self.closed:
            return False
        self.closed, self.body.replaying = True, True
        self._set_alarm(None)
        if self.probation:
            self.probation.timer.cancel()
        self.actions.abandon()
        if self.body.tasks or self.body.has_generators():
            self.loop.call_soon(self.engine.unwind, self.body, context=self.engine.context)
        else:
            self.body.closed = True
        return True

    def _block(self) -> None:
        self._close()
        why = printable(str(self.body.fault))
        self.engine.block(self.row, why, retry=not self.body.final_fault, undone=self.body.undone)
        self.engine.left(self, None)

    def _end(self) -> None:
        body, outcome, row = self.body, self.body.outcome, self.row
        for step in (*body.stopped, *body.steps.values()):
            self.actions.stop(step)
        body.stopped, body.steps = [], {}
        if self.actions.stopping_children:
            return  # They clean up first.
        self._close()
        if isinstance(outcome, Restart):
            self.store.send(control.restart, (*self.pen[:2], outcome.input, body.received))
            self.engine.left(self, None)
            return
        ending = self._ending(outcome)
        finish = Finish(row.id, ending.status, ending.error, ending.result)
        self.store.send(runs.end, ending, lambda ended: self.engine.left(self, finish if ended is True else None))

    def _ending(self, outcome: Any) -> Ending:
        body, what = self.body, f"the result of {self.row.name}"
        undone = control.UNDONE if body.undone else None
        if isinstance(outcome, Returned):
            try:
                body.unfinished = []
                result = encode(outcome.value, what)
                for step in body.unfinished:  # Every step has ended, so those found in the result have failed.
                    step.result()
                return Ending(*self.pen[:2], "SUCCESSFUL", None, undone, result)
            except (Exception, asyncio.CancelledError) as error:
                outcome = error
        blame = undone or json.dumps(body.blame(outcome))
        if isinstance(outcome, asyncio.CancelledError):
            return Ending(*self.pen[:2], "CANCELED", "it was cancelled", blame, b"")
        text, payload = stored_error(Failure.of(outcome))
        return Ending(*self.pen[:2], "FAILED", text, blame, payload)

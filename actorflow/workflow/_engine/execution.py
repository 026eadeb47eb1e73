"""One loaded run: it writes the facts that its body should hear, and tells it each one once that is on disk."""

from __future__ import annotations

import asyncio
import bisect
import functools
import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from actorflow._format.errors import printable
from actorflow._store import details
from actorflow._store.details import Details
from actorflow._store.queries import control, history, journal, runs
from actorflow._store.queries.history import Loaded
from actorflow._store.records import EFFECTS, Activity, Ending, Event, EventKind, Finish, Message, counts_text
from actorflow._system.output import Printed
from actorflow.workflow._engine.actions import Actions
from actorflow.workflow._engine.crash_loops import CrashTracker
from actorflow.workflow._engine.ending import ending_of, log_ending
from actorflow.workflow._programs import Code
from actorflow.workflow._replay.body import Restart
from actorflow.workflow._replay.setup import body_for, is_news
from actorflow.workflow._replay.steps import Step, Timer
from actorflow.workflow._stored import stored_error

if TYPE_CHECKING:
    from actorflow.workflow._engine.engine import Engine

_REPLAY_TURN = 2000  # Facts replayed before the node's other work gets a turn.
_SHOW_STEPS_AFTER = 0.3
_MAX_LINE = 16_000
_MAX_LAST_ERROR = 2000
_INSTANT = 1e-6
_BLANK = Event(0, 0, 0, 0)[Event._fields.index("origin") : Event._fields.index("details")]


def _last_error(step: Step) -> str | None:
    failure = getattr(step.action, "retried_for", None)
    return stored_error(failure)[0][-_MAX_LAST_ERROR:] if failure else None


class Execution:
    closed = False
    in_flight = 0  # Facts on their way to the disk.
    holds = 0  # Reasons to start no step just now.
    reads = 0  # How many times it has asked for its news.
    crashes: CrashTracker | None = None
    _alarm: asyncio.TimerHandle | None = None
    _alarm_for: float | None = None
    _reading = _read_again = False
    _lines = 0
    _scanned = 0  # How many of the body's fresh steps `_new_effects` has looked at.
    _errors: Mapping[tuple[Step, int], str | None] = MappingProxyType({})  # By running step and attempt.

    def __init__(self, engine: Engine, loaded: Loaded, code: Code, fresh: bool) -> None:
        self.engine, self.store, self.loop, row = engine, engine.store, engine.node.loop, loaded.row
        self.row, self.pen = row, (row.key, row.epoch, row.generation)
        self._ready = deque([fact for fact in loaded.facts if fact.position > 0])
        self._length = len(self._ready)
        self.body, self._entry = body_for(loaded, code, fresh, functools.partial(engine.node.post, self.advance_soon))
        self._last_at = max((fact.at for fact in loaded.facts), default=0.0)
        self._effects: list[Step] = []  # Publishes and emits that the carried-over facts are waiting behind.
        self._sent: dict[int, Event] = {}  # By position: the errors and messages that are on their way to the disk.
        self.actions = Actions(self, loaded)
        self._offsets, self._letters, self._mail = loaded.offsets, loaded.letters, row.mail
        self._heard = max(
            (f.origin for f in loaded.facts if f.kind in (EventKind.MESSAGE, EventKind.CANCEL)), default=0
        )
        self._mail_read_at = self.store.now()
        self._shown = Activity(row.waiting_for, None, row.unread, row.undo_pending or 0)
        self._catching_up = True
        if row.crashes:
            self.crashes = CrashTracker()
        self._unreached_sent = self._unreached_stored = loaded.unreached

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
                if body.fault or body.outcome is not None or not (ready or (body.carryover and self._reuse())):
                    break
                body.deliver(ready.popleft())
            else:
                return self.advance_soon()
        if body.outcome is not None and ready:
            body.check_finished(ready)
        body.replaying = False
        if body.fault:
            return self._block()
        while body.patches.unrecorded:
            self.holds += 1  # No step of either branch starts before the choice is on disk.
            name, answer = body.patches.unrecorded.pop()
            self.record(EventKind.PATCH, (0, name, int(answer)), then=self.release_hold)
        if body.outcome is not None:
            return self._end()
        if body.stopped:
            self._stop_dropped()
        if (unreached := body.patches.to_store(body.position)) != self._unreached_sent and not self.holds:
            self._store_unreached(unreached)
        if body.carryover and not self._copy_the_rest():
            return self.engine.touch(self)
        if self._letters or body.timers:
            self._record_due()
        if self._catching_up and not self.in_flight:
            self._catching_up = False  # What happened while the run was down comes before any step starts again.
            self.actions.leave_unwanted_queues()
        if body.fresh and not (self._catching_up or self.holds or self.engine.draining):
            self._launch()
        return self._block() if body.fault else self.engine.touch(self)

    def _store_unreached(self, unreached: int | None) -> None:
        """Tell the store how far the body has got. Its steps from there on wait for that."""
        self._unreached_sent, self._unreached_stored = unreached, self._unreached_stored or 0

        def stored(written: bool | Exception) -> None:
            if written is not True:
                return self.check_written(written)
            self._unreached_stored = unreached
            return self.advance()

        self.store.send(runs.set_unreached, (*self.pen[:2], unreached), stored)

    def _reuse(self) -> bool:
        """A carried-over fact is on disk already, so the body hears it without waiting for its copy to get there."""
        body = self.body
        body.replaying = False
        if self.in_flight or (body.patches.unrecorded and not body.patches.retracing) or self._new_effects():
            return False
        if fact := self._copy_next(lambda _, written: self.check_written(written)):
            self._ready.append(fact)
        return fact is not None

    def _new_effects(self) -> list[Step]:
        """The publishes and emits to be made anew. Also rids `fresh` of kept steps, so that each is looked at once."""
        body = self.body
        if fresh := body.fresh[self._scanned :]:
            body.fresh[self._scanned :] = fresh = [step for step in fresh if not step.is_kept]
        effects = [step for step in fresh if step.key and step.key[1] in EFFECTS and not (step.launched or step.done())]
        self._scanned = self._scanned if effects else len(body.fresh)
        return effects

    def _copy_the_rest(self) -> bool:
        """Copy the facts that must keep their place behind new ones. False while they wait for publishes and emits."""
        for step in self._new_effects():
            self._effects.append(step)
            self._start(step)
        self._effects = [step for step in self._effects if not step.done()]
        while not self._effects and self._copy_next(lambda fact, written: self._recorded(fact, None, written)):
            self.in_flight += 1
        return not self._effects

    def _copy_next(self, done: Callable[[Event, bool | Exception], None]) -> Event | None:
        body = self.body
        if not (body.carryover and (found := body.carryover.take(body.steps, body.timers))):
            return None
        (fact, made), self._length = found, self._length + 1
        if made and made.key:
            origin, name, occurrence = made.key
            fact = fact._replace(origin=origin, name=name, occurrence=occurrence)
            fact = fact._replace(fingerprint=made.fingerprint, repeat=made.repeat)
        earlier = Details.load(fact.details)
        of_outcome = {name: getattr(earlier, name) for name in ("target", "own_key", "in_doubt")}
        about = made.details._replace(**of_outcome) if made else None
        fact = fact._replace(position=self._length, seen=body.position, details=self._with_draws(about))
        self.store.send(journal.append, (self.pen, fact), functools.partial(done, fact))
        return fact

    def _with_draws(self, about: Details | None) -> str | None:
        if self.body.matcher.draws:
            about, self.body.matcher.draws = (about or Details())._replace(draws=self.body.matcher.draws), []
        return details.dump(about) if about else None

    def _stop_dropped(self) -> None:
        body = self.body
        stopped, interrupted, body.stopped, body.interrupted = body.stopped, body.interrupted, [], {}
        for step in interrupted.values():
            self.actions.note_interruption(step)
        for step in stopped:
            self.actions.stop(step)

    def _launch(self) -> None:
        body = self.body
        fresh, body.fresh, self._scanned = body.fresh, [], 0
        if (unreached := self._unreached_stored) is not None:
            count = bisect.bisect_left(fresh, unreached, key=lambda step: step.key[0] if step.key else 0)
            fresh, body.fresh = fresh[:count], fresh[count:]
        if body.carryover:
            for step in fresh:
                body.block_for(body.matcher.object_to_running(step))
        for step in fresh if not body.fault else ():
            self._start(step)

    def _start(self, step: Step) -> None:
        if not (step.done() or step.launched or step.is_kept):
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
            events: list[tuple[float, Message | Timer]] = [(timer.deadline, timer) for timer in body.take_due(now)]
            times = itertools.accumulate((letter.at for letter in self._letters), max)
            events += zip(times, self._letters, strict=True)
            self._heard, self._letters = self._letters[-1].number if self._letters else self._heard, []
            for _, event in sorted(events, key=lambda event: event[0]):
                if isinstance(event, Message):
                    self.record(event.kind, (event.number, event.topic, 0), event.payload)
                else:
                    self.record(EventKind.TIMER, (*event.key, event.fingerprint, event.repeat), about=event.details)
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
        fields: tuple[Any, ...],
        payload: bytes = b"",
        effect: tuple[Any, ...] = (),
        then: Callable[[], object] | None = None,
        about: Details | None = None,
    ) -> None:
        """Append a fact, with these `fields` from `origin` on, and do `effect` in the same transaction."""
        if self.closed:
            return
        self._length += 1
        self.in_flight += 1
        # No two facts of a run have one time, and none is earlier than the last, whatever the clock does.
        at = self._last_at = max(self.store.now(), self._last_at + _INSTANT)
        own = self._length, kind, at, self.body.position, *fields, *_BLANK[len(fields) :]
        fact = Event._make((*own, self._with_draws(about), payload))
        if kind in (EventKind.ERROR, EventKind.MESSAGE):
            self._sent[fact.position] = fact
        if self.crashes and self.crashes.is_past_the_crash(fact, self.body.steps):
            self.crashes = None  # In the fact's own commit, so that a crash just after it counts as the first.
            self.store.send(runs.reset_crashes, self.pen[:2])
        done = functools.partial(self._recorded, fact, then)
        if effect:
            self.store.send(journal.append_with, (self.pen, fact, *effect), done)
        else:
            self.store.send(journal.append, (self.pen, fact), done)

    def _recorded(self, fact: Event, then: Callable[[], object] | None, written: bool | Exception) -> None:
        self.in_flight -= 1
        self._sent.pop(fact.position, None)
        if written is not True:
            return self.check_written(written)
        if self.body.patches.retracing and is_news(fact):
            self.body.patches.retracing = False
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

    def _untold(self, kind: int) -> list[Event]:
        return [fact for fact in (*self._ready, *self._sent.values()) if fact.kind == kind]

    def _unread(self) -> str | None:
        """How many messages the body has not received, by topic, among those that are in the log or on their way."""
        body = self.body
        if not (body.mailboxes or body.carryover or self._heard):
            return None
        counts = Counter({topic: len(messages) for topic, messages in body.mailboxes.items()})
        counts.update(fact.name for fact in self._untold(EventKind.MESSAGE))
        counts.update(fact.name for fact in (body.carryover.messages if body.carryover else ()))
        return counts_text(+counts)

    def show(self) -> bool:
        """Tell the store what it is doing, if that has changed. True if it should be asked again soon."""
        # Describing an error is expensive, so only those of new attempts are described.
        attempts = [(step, getattr(step.action, "attempt", 1)) for step in self._slow_steps()]
        self._errors = {key: self._errors.get(key) or _last_error(key[0]) for key in attempts}
        running = [(step.key and step.key[1], step.began_at, n, error) for (step, n), error in self._errors.items()]
        undo_pending = int(bool(self.body.sagas_pending))
        shown = Activity(self.waiting_for(), json.dumps(running) if running else None, self._unread(), undo_pending)
        if shown != self._shown:
            self._shown = shown
            self.store.send(runs.show, (*self.pen[:2], shown))
        return bool(self.actions.working)

    def hand_back(self) -> None:
        """Leave it to the store until it has mail or its next timer is due."""
        wake_at = self.store.now() if self.body.fresh or self.is_working() else self.body.next_deadline()
        unread, undo_pending = self._unread(), int(bool(self.body.sagas_pending))
        keeps_crashes = int(bool(self.crashes and self.crashes.interrupted))
        release = runs.Release(
            *self.pen[:2], self._mail, wake_at, self.waiting_for(), unread, undo_pending, keeps_crashes
        )
        self.store.send(runs.release, release)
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
        self.actions.abandon()
        if self.body.tasks or self.body.has_generators():
            self.loop.call_soon(self.engine.unwind, self.body, context=self.engine.context)
        else:
            self.body.closed = True
        return True

    def _block(self) -> None:
        body = self.body
        if not body.replaying and not self._catching_up:  # What it stops now is then known to a later generation.
            for step in self.actions.working:
                self.actions.note_interruption(step)
        self._close()
        is_final = body.final_fault
        blockage = runs.Blockage(
            printable(str(body.fault)),
            blame=details.UNDONE if body.undone and is_final else None,
            mismatch=body.mismatch and details.dump(body.mismatch),
            undo_pending=1 if body.sagas_pending else 0 if is_final else None,
        )
        self.engine.block(self.row, blockage, retry=not is_final)
        self.engine.left(self, None)

    def _end(self) -> None:
        body, outcome = self.body, self.body.outcome
        for step in list(body.steps.values()):
            body.drop_step(step)
        self._stop_dropped()
        if self.actions.stopping_children:
            return  # They clean up first.
        self._close()
        if isinstance(outcome, Restart):
            self.store.send(control.restart, (*self.pen[:2], outcome.input, body.received))
            self.engine.left(self, None)
            return
        mail = -1 if self._letters else self._mail  # Those that are not in the log yet are counted by the store.
        assert outcome is not None
        ending = ending_of(body, outcome, [fact.position for fact in self._untold(EventKind.ERROR)])
        ending = ending._replace(unread=self._unread(), last_message=self._heard, mail=mail)
        self.store.send(runs.end, ending, self._ended)

    def _ended(self, ending: Ending | Exception | None) -> None:
        if not isinstance(ending, Ending):
            return self.engine.left(self, None)
        log_ending(self.row.id, ending)
        return self.engine.left(self, Finish(self.row.id, ending.status, ending.error, ending.result))

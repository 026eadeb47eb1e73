"""Reading a run's history for a resume: which calls it made, and which of them came after a failure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from actorflow._store.details import Details
from actorflow._store.records import TIMEOUT, Event, EventKind
from actorflow._store.replay_records import Past
from actorflow.workflow._replay.comparing import digest_of
from actorflow.workflow._replay.cursor import ancestry
from actorflow.workflow._replay.steps import plain_repeat

# Of two events about one call, an outcome says most. That it was begun matters next: it may be one to run at most once.
_WEIGHT = {EventKind.STOPPED: 0, EventKind.BEGIN: 1}


class Entry:
    """A call, timer or message of the run, by the event that says most about it."""

    is_before_error: bool = False  # An error showed at the position of its call, but only afterwards.

    def __init__(self, event: Event, details: Details, digest: bytes) -> None:
        self.event = event
        self.details = details
        self.digest = digest

    @property
    def is_reached(self) -> bool:
        """False if it was carried over, and the run ended before it asked for it again."""
        return self.event.position > 0

    @property
    def called_at(self) -> float:
        """The position at which it was called. Of one that was not reached, only the order is known."""
        return self.event.origin - self.is_before_error / 2 if self.is_reached else self.event.position - 1

    @property
    def is_call(self) -> bool:
        return self.event.is_step or self.event.kind == EventKind.BEGIN

    @property
    def succeeded(self) -> bool:
        return self.event.kind == EventKind.RESULT and self.event.is_step

    @property
    def failed(self) -> bool:
        return self.event.kind == EventKind.ERROR or (self.event.kind == EventKind.TIMER and self.event.name == TIMEOUT)


def entries_of(past: Past) -> list[Entry]:
    """One entry for each call, timer and message: those of this generation, then carried-over ones not reached."""
    best: dict[object, Entry] = {}
    before = set(past.summary.before)
    ended = {event.key for event in past.events if event.position > 0 and event.is_step}
    children: set[str] = set()  # Those that this generation called, perhaps with other arguments than the last.
    for event in sorted(past.events, key=lambda event: event.position < 0):
        details = Details.load(event.details)
        if event.kind == EventKind.BEGIN and details.target:
            children.add(details.target)
            if event.key in ended:
                continue
            event = event._replace(kind=EventKind.STOPPED)
        elif details.unfinished and details.target in children:
            continue
        entry = Entry(event, details, bytes.fromhex(details.key) or digest_of(event.fingerprint, past.row.format))
        entry.is_before_error = details.number in before
        if event.kind == EventKind.MESSAGE:
            best.setdefault(event.origin, entry)
        elif event.kind in (EventKind.TIMER, EventKind.PATCH, EventKind.CANCEL):
            best.setdefault(event.mark, entry)
        else:
            call = event.name, entry.digest, plain_repeat(event.repeat)
            known = best.setdefault(call, entry)
            if known is not entry and _weight(entry) > _weight(known):
                best[call] = entry
    reached = {event.mark for event in past.events if event.position > 0}
    for entry in best.values():
        if not entry.is_reached and entry.event.mark in reached:  # A call with other arguments has kept it.
            entry.details = entry.details._replace(early=False, late=False)
    return sorted(best.values(), key=lambda entry: (not entry.is_reached, entry.event.position))


def _weight(entry: Entry) -> tuple[int, int]:
    return entry.event.repeat, _WEIGHT.get(entry.event.kind, 2)


class Failure(NamedTuple):
    """An error that is not to stand: a step's, a timeout, a cancel, or the body's own, which has no entry."""

    observed_at: float  # The position at which the body saw it.
    entry: Entry | None
    calls: Sequence[Entry] = ()  # Those that failed with it.

    @property
    def is_reached(self) -> bool:
        return self.entry is None or self.entry.is_reached


def failures_of(past: Past, entries: Sequence[Entry], retried: Iterable[Entry]) -> list[Failure]:
    """The failures that a resume does not let stand: the `retried` entries, cancels, and the body's own error."""
    observed_at = {position: at or math.inf for position, at in past.summary.heard}
    interrupted: dict[str, list[Entry]] = defaultdict(list)  # Under each task that they are within.
    for entry in entries:
        if entry.event.kind in (EventKind.STOPPED, EventKind.BEGIN):
            for task, _ in ancestry(entry.details.task):
                interrupted[task].append(entry)
    failures = [Failure(past.summary.raised - 1, None)] if past.summary.raised else []
    failures += [Failure(entry.event.position, entry) for entry in entries if entry.event.kind == EventKind.CANCEL]
    for entry in retried:
        event, calls = entry.event, [entry]
        if event.kind == EventKind.TIMER:
            within = interrupted[entry.details.task]
            calls = [call for call in within if event.origin <= call.event.origin < event.position]
        failures.append(Failure(observed_at.get(event.position, event.position), entry, calls))
    return failures


class FailureTimeline:
    """Says how a call stands to some failures: before or after them, in a handler, or unaffected.

    The failures are all of this generation, or all carried over, since the positions of the two do not compare.
    """

    def __init__(self, failures: Sequence[Failure]) -> None:
        self.first = min((failure.observed_at for failure in failures), default=math.inf)
        self._first_outside = min((failure.observed_at for failure in failures if failure.entry), default=math.inf)
        self._first_by_task: dict[str, float] = {}
        self._first_by_name: dict[str, float] = {}
        self._by_arguments: dict[tuple[str, bytes], list[Failure]] = defaultdict(list)
        for failure in sorted(failures, key=lambda failure: failure.observed_at):
            for task, _ in ancestry(failure.entry.details.task if failure.entry else ""):
                self._first_by_task.setdefault(task, failure.observed_at)
            for call in failure.calls:
                self._first_by_name.setdefault(call.event.name, failure.observed_at)
                self._by_arguments[call.event.name, call.digest].append(failure)

    def is_after(self, entry: Entry) -> bool:
        """Whether a call was made after the body first saw one of the failures."""
        return entry.called_at >= self.first

    def _repeats_a_failed_step(self, entry: Entry) -> bool:
        """Whether a call is of a step that the body had already seen fail."""
        return self._first_by_name.get(entry.event.name, math.inf) <= entry.called_at

    def failures_fixed_by(self, entry: Entry) -> list[Failure]:
        """The earlier failures of the same step with the same arguments, of which this result may be the retry."""
        alike = self._by_arguments.get((entry.event.name, entry.digest), ()) if entry.succeeded else ()
        return [failure for failure in alike if failure.observed_at <= entry.called_at]

    def is_clean_up(self, entry: Entry) -> bool:
        """Whether it was called while an error was being handled, and so may have undone something."""
        if not (entry.is_call and entry.details.handling and self.is_after(entry)) or entry.details.in_graph:
            return False
        if entry.succeeded:
            return not self.failures_fixed_by(entry)
        # One that failed may have had its effect all the same. But it is no clean-up for its own failure or its like.
        return entry.called_at >= self._first_outside and not self._repeats_a_failed_step(entry)

    def is_unaffected(self, entry: Entry) -> bool:
        """Whether it is a further call of a retried step, by a task that never saw any of the errors.

        An error counts as seen by the task that made the call, by those that started it, and by those that any of
        them started afterwards.
        """
        if entry.details.in_graph:
            return True
        if not (self._repeats_a_failed_step(entry) and entry.details.number and entry.is_reached):
            return False
        for task, started_next in ancestry(entry.details.task):
            if self._first_by_task.get(task, math.inf) <= min(started_next, entry.called_at):
                return False
        return not self.failures_fixed_by(entry)

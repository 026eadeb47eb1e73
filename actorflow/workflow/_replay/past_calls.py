"""Reading a run's log for a resume: which calls it made, and which of them came after a failure. There is no I/O."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from actorflow._store.details import Details
from actorflow._store.queries.resuming import Past
from actorflow._store.records import TIMEOUT, Event, EventKind
from actorflow.workflow._replay.comparing import digest_of
from actorflow.workflow._replay.cursor import ancestry
from actorflow.workflow._replay.steps import plain_repeat

# Of two facts about one call, an outcome says most. That it was begun matters next: it may be one to run at most once.
_WEIGHT = {EventKind.STOPPED: 0, EventKind.BEGIN: 1}


@dataclasses.dataclass(eq=False)
class Entry:
    """A call, timer or message of the run, by the fact that says most about it."""

    fact: Event
    details: Details
    digest: bytes
    is_before_error: bool = False  # An error showed at the position of its call, but only afterwards.

    @property
    def is_reached(self) -> bool:
        """False if it was carried over, and the run ended before it asked for it again."""
        return self.fact.position > 0

    @property
    def called_at(self) -> float:
        """The position at which it was called. Of one that was not reached, only the order is known."""
        return self.fact.origin - self.is_before_error / 2 if self.is_reached else self.fact.position - 1

    @property
    def is_call(self) -> bool:
        return self.fact.is_step or self.fact.kind == EventKind.BEGIN

    @property
    def succeeded(self) -> bool:
        return self.fact.kind == EventKind.RESULT and self.fact.is_step

    @property
    def failed(self) -> bool:
        return self.fact.kind == EventKind.ERROR or (self.fact.kind == EventKind.TIMER and self.fact.name == TIMEOUT)


def entries_of(past: Past) -> list[Entry]:
    """In the order for the next generation: what this one did, then what it was given and did not get to."""
    best: dict[object, Entry] = {}
    before = set(past.summary.before)
    ended = {fact.key for fact in past.facts if fact.position > 0 and fact.is_step}
    children: set[str] = set()  # Those that this generation called, perhaps with other arguments than the last.
    for fact in sorted(past.facts, key=lambda fact: fact.position < 0):
        details = Details.load(fact.details)
        if fact.kind == EventKind.BEGIN and details.target:
            children.add(details.target)
            if fact.key in ended:
                continue
            fact = fact._replace(kind=EventKind.STOPPED)
        elif details.unfinished and details.target in children:
            continue
        entry = Entry(fact, details, bytes.fromhex(details.key) or digest_of(fact.fingerprint, past.row.format))
        entry.is_before_error = details.number in before
        if fact.kind == EventKind.MESSAGE:
            best.setdefault(fact.origin, entry)
        elif fact.kind in (EventKind.TIMER, EventKind.PATCH, EventKind.CANCEL):
            best.setdefault(fact.mark, entry)
        else:
            call = fact.name, entry.digest, plain_repeat(fact.repeat)
            if (known := best.setdefault(call, entry)) is not entry and _weight(entry) > _weight(known):
                best[call] = entry
    reached = {fact.mark for fact in past.facts if fact.position > 0}
    for entry in best.values():
        if not entry.is_reached and entry.fact.mark in reached:  # A call with other arguments has kept it.
            entry.details = entry.details._replace(early=False, late=False)
    return sorted(best.values(), key=lambda entry: (not entry.is_reached, entry.fact.position))


def _weight(entry: Entry) -> tuple[int, int]:
    return entry.fact.repeat, _WEIGHT.get(entry.fact.kind, 2)


class Failure(NamedTuple):
    """An error that is not to stand: a step's, a timeout, a cancel, or the body's own, which has no entry."""

    heard_at: float  # The position at which the body heard it.
    entry: Entry | None
    calls: Sequence[Entry] = ()  # Those that failed with it.

    @property
    def is_reached(self) -> bool:
        return self.entry is None or self.entry.is_reached


def failures_of(past: Past, entries: Sequence[Entry], retried: Iterable[Entry]) -> list[Failure]:
    heard = {position: at or math.inf for position, at in past.summary.heard}
    interrupted: dict[str, list[Entry]] = defaultdict(list)  # Under each task that they are within.
    for entry in entries:
        if entry.fact.kind in (EventKind.STOPPED, EventKind.BEGIN):
            for task, _ in ancestry(entry.details.task):
                interrupted[task].append(entry)
    failures = [Failure(past.summary.raised - 1, None)] if past.summary.raised else []
    failures += [Failure(entry.fact.position, entry) for entry in entries if entry.fact.kind == EventKind.CANCEL]
    for entry in retried:
        fact, calls = entry.fact, [entry]
        if fact.kind == EventKind.TIMER:
            within = interrupted[entry.details.task]
            calls = [call for call in within if fact.origin <= call.fact.origin < fact.position]
        failures.append(Failure(heard.get(fact.position, fact.position), entry, calls))
    return failures


class Aftermath:
    """Sorts calls by how they stand to some failures, all of them reached or all of them not."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self.first = min((failure.heard_at for failure in failures), default=math.inf)
        self._first_outside = min((failure.heard_at for failure in failures if failure.entry), default=math.inf)
        self._first_by_task: dict[str, float] = {}
        self._first_by_name: dict[str, float] = {}
        self._by_arguments: dict[tuple[str, bytes], list[Failure]] = defaultdict(list)
        for failure in sorted(failures, key=lambda failure: failure.heard_at):
            for task, _ in ancestry(failure.entry.details.task if failure.entry else ""):
                self._first_by_task.setdefault(task, failure.heard_at)
            for call in failure.calls:
                self._first_by_name.setdefault(call.fact.name, failure.heard_at)
                self._by_arguments[call.fact.name, call.digest].append(failure)

    def is_after(self, entry: Entry) -> bool:
        return entry.called_at >= self.first

    def _repeats_a_failed_step(self, entry: Entry) -> bool:
        return self._first_by_name.get(entry.fact.name, math.inf) <= entry.called_at

    def made_good(self, entry: Entry) -> list[Failure]:
        """The earlier failures of the same step with the same arguments, which the body may have retried by this."""
        alike = self._by_arguments.get((entry.fact.name, entry.digest), ()) if entry.succeeded else ()
        return [failure for failure in alike if failure.heard_at <= entry.called_at]

    def is_clean_up(self, entry: Entry) -> bool:
        """Whether it was called while an error was being handled, and so may have undone something."""
        if not (entry.is_call and entry.details.handling and self.is_after(entry)) or entry.details.in_graph:
            return False
        if entry.succeeded:
            return not self.made_good(entry)
        # One that failed may have had its effect all the same. But it is no clean-up for its own failure or its like.
        return entry.called_at >= self._first_outside and not self._repeats_a_failed_step(entry)

    def is_unaffected(self, entry: Entry) -> bool:
        """Whether it is a further call of a retried step, by a task that never heard any of the errors.

        An error counts as heard by the task that made the call, by those that started it, and by those that any of
        them started afterwards.
        """
        if entry.details.in_graph:
            return True
        if not (self._repeats_a_failed_step(entry) and entry.details.number and entry.is_reached):
            return False
        for task, started_next in ancestry(entry.details.task):
            if self._first_by_task.get(task, math.inf) <= min(started_next, entry.called_at):
                return False
        return not self.made_good(entry)

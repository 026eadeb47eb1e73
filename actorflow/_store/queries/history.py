"""What a run's owner reads: all that it takes to replay the run, and then its updates."""

from collections.abc import Sequence
from typing import NamedTuple

from actorflow._store.codes import INPUT_SLOT, RESULT_SLOT
from actorflow._store.compiled import history as sql
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import inbox, journal, queues
from actorflow._store.records import (
    Event,
    EventKind,
    Message,
    RunRow,
)


class Loaded(NamedTuple):
    """All that it takes to replay a run."""

    row: RunRow
    input: bytes
    facts: list[Event]  # Of its present generation, with the carried-over ones first.
    letters: list[Message]  # Those in its inbox that are not yet in its history.
    offsets: dict[str, int]  # The next offset of each stream.
    attempts: dict[str, int]  # The last attempt that emitted anything, by step key.
    recovery: str | None = None
    unreached: int | None = None
    tied: int = 0  # 1 if its end concerns a queue or another run.


def load(tx: Tx, rows: Sequence[RunRow]) -> list[Loaded]:
    keys = [row.key for row in rows]
    stored = {row.key: row for row in sql.replay_rows(tx, keys)}
    events = journal.facts_of(tx, keys)
    loaded = {row.key: _load(tx, row, stored.get(row.key), events[row.key]) for row in rows}
    for end in sql.stream_ends(tx, keys):
        run = loaded[end.run]
        run.offsets[end.stream] = max(run.offsets.get(end.stream, 0), end.position + 1)
        run.attempts[end.step_key] = max(run.attempts.get(end.step_key, 0), end.attempt)
    return list(loaded.values())


def _load(tx: Tx, row: RunRow, stored: sql.ReplayRow | None, events: list[Event]) -> Loaded:
    recorded = [event.origin for event in events if event.kind in (EventKind.MESSAGE, EventKind.CANCEL)]
    messages = inbox.messages(tx, row.key, max(recorded, default=0)) if row.mail else []
    if stored is None:  # It has just been deleted.
        return Loaded(row, b"", events, messages, {}, {})
    given = journal.get(tx, row.key, INPUT_SLOT, stored.input)
    return Loaded(row, given, events, messages, {}, {}, stored.recovery, stored.unreached, stored.has_dependents)


class Outcome(NamedTuple):
    row: RunRow
    result: bytes


def outcomes(tx: Tx, keys: Sequence[int]) -> list[Outcome]:
    """The outcomes of those among the runs that have ended."""
    ended = sql.ended(tx, list(keys)) if keys else []
    return [Outcome(run, journal.get(tx, run.key, RESULT_SLOT, result)) for run, result in ended]


class News(NamedTuple):
    """A run's updates: what has happened to it in the store that its owner should hear of."""

    mail: int  # The count of all its updates so far.
    letters: list[Message]
    ended: dict[int, Outcome | None]  # The runs that it waits for. None for one that was deleted.
    admitted: list[str]  # The keys of its steps that their queues have let in.


def news(tx: Tx, key: int, after: int, watching: bool, queueing: bool) -> News:
    """Read a run's updates, with its messages after the number `after`."""
    count = sql.update_count(tx, key) or 0  # First, so that whatever it counts is among what is read next.
    ended: dict[int, Outcome | None] = dict.fromkeys(inbox.ended_for(tx, key) if watching else ())
    ended |= {outcome.row.key: outcome for outcome in outcomes(tx, list(ended))}
    return News(count, inbox.messages(tx, key, after), ended, queues.admitted_steps(tx, key) if queueing else [])

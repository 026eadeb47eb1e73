"""What a run's owner reads: all that it takes to replay the run, and then its news."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from actorflow._store.driver.sql import Int, Ints, Statement, Tx
from actorflow._store.queries import inbox, journal, queues
from actorflow._store.queries.runs import COLUMNS
from actorflow._store.records import ENDED, Event, EventKind, Message, RunRow
from actorflow._store.schema import runs


class Loaded(NamedTuple):
    row: RunRow
    input: bytes
    facts: list[Event]
    letters: list[Message]
    offsets: dict[str, int]  # The next offset of each stream.
    attempts: dict[str, int]  # The last attempt that emitted anything, by step key.
    recovery: str | None = None
    unreached: int | None = None
    tied: int = 0


@Statement
def _inputs(keys: Ints) -> Any:
    return select(runs.c.key, runs.c.input, runs.c.recovery, runs.c.unreached, runs.c.tied).where(runs.c.key.in_(keys))


def load(tx: Tx, rows: Sequence[RunRow]) -> list[Loaded]:
    keys = [row.key for row in rows]
    inputs = {key: rest for key, *rest in tx.all(_inputs, keys)}
    facts = journal.facts_of(tx, keys)
    loaded = {}
    for row in rows:
        heard = [fact.origin for fact in facts[row.key] if fact.kind in (EventKind.MESSAGE, EventKind.CANCEL)]
        letters = inbox.letters(tx, row.key, max(heard, default=0)) if row.mail else []
        inline, *rest = inputs.get(row.key) or [b""]
        given = journal.get(tx, row.key, journal.INPUT, inline)
        loaded[row.key] = Loaded(row, given, facts[row.key], letters, {}, {}, *rest)
    for key, stream, step_key, place, attempt in journal.emitted(tx, keys):
        run = loaded[key]
        run.offsets[stream] = max(run.offsets.get(stream, 0), place + 1)
        run.attempts[step_key] = max(run.attempts.get(step_key, 0), attempt)
    return list(loaded.values())


class Outcome(NamedTuple):
    row: RunRow
    result: bytes


@Statement
def _ended(keys: Ints) -> Any:
    return select(*COLUMNS, runs.c.result).where(runs.c.key.in_(keys), runs.c.status.concat("").in_(ENDED))


def outcomes(tx: Tx, keys: Sequence[int]) -> list[Outcome]:
    """Of those among the runs that have ended."""
    rows = tx.all(_ended, list(keys)) if keys else []
    return [Outcome(RunRow._make(row[:-1]), journal.get(tx, row[0], journal.RESULT, row[-1])) for row in rows]


class News(NamedTuple):
    mail: int
    letters: list[Message]
    ended: dict[int, Outcome | None]  # The runs that it waits for. None for one that was deleted.
    admitted: list[str]


@Statement
def _mail(key: Int) -> Any:
    return select(runs.c.mail).where(runs.c.key == key)


def news(tx: Tx, key: int, after: int, watching: bool, queueing: bool) -> News:
    count = next(iter(tx.column(_mail, key)), 0)  # First, so that whatever it counts is among what is read next.
    ended: dict[int, Outcome | None] = dict.fromkeys(inbox.ended_for(tx, key) if watching else ())
    ended |= {outcome.row.key: outcome for outcome in outcomes(tx, list(ended))}
    return News(count, inbox.letters(tx, key, after), ended, queues.admitted_steps(tx, key) if queueing else [])

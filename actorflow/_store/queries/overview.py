"""What the dashboard shows of a store. The work of each query is bounded, however many runs the store holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import case, func, select

from actorflow._store import schema
from actorflow._store.driver.sql import Int, Statement, Str, Tx
from actorflow._store.queries import journal, lookups, queues
from actorflow._store.records import EFFECTS, ENDED, EventKind, RunRow
from actorflow._store.schema import actors, log, output, payloads, published, runs, tickets

_BLANK = RunRow._make([None] * len(RunRow._fields))


@Statement
def _count_ended(status: Str, most: Int) -> Any:
    some = select(runs.c.key).where(runs.c.status == status).order_by(runs.c.key.desc()).limit(most).subquery()
    return select(func.count()).select_from(some)


@Statement
def _count_unfinished(status: Str, most: Int) -> Any:
    columns = runs.c.route, runs.c.owner, runs.c.tried
    some = select(*columns).where(runs.c.status == status).order_by(runs.c.key.desc()).limit(most).subquery()
    return select(*some.c, func.count()).group_by(*some.c)


def counts(tx: Tx, stored: Iterable[str], most: int) -> tuple[Counter[str], set[str]]:
    """Runs by true status, among the newest `most` of each stored one; and the statuses that may have more."""
    cover, found, cut = lookups.Coverage(tx), Counter[str](), set[str]()
    for status in stored:
        some = Counter[str]()
        if status in ENDED:
            some[status] = tx.one(_count_ended, status, most)[0]
        else:
            for route, owner, tried, count in tx.all(_count_unfinished, status, most):
                some[cover.applied(_BLANK._replace(status=status, route=route, owner=owner, tried=tried)).status] += (
                    count
                )
        found += some
        cut |= set(some) if some.total() == most else set()
    return found, cut


@Statement
def _next_name(after: Str) -> Any:
    return select(runs.c.name).where(runs.c.name > after).order_by(runs.c.name).limit(1)


def names(tx: Tx, most: int) -> list[str]:
    """The names of workflows that have runs, by one look at the index for each."""
    found = [""]
    while len(found) <= most and (row := tx.one(_next_name, found[-1])):
        found.append(row[0])
    return found[1:]


_GENERATION = 1 << 32


class Entry(NamedTuple):
    position: int  # Counted across the generations of the log.
    kind: int
    name: str
    attempts: int
    began_at: float
    at: float
    note: str | None
    value: bytes | int  # Its size, if it is too large to show.


class Story(NamedTuple):
    row: RunRow
    parent: str | None
    input: bytes | int
    result: bytes | int | None
    entries: list[Entry]
    earlier: int | None  # The position before which there are more.
    published: list[tuple[str, bytes | int]]
    output: list[tuple[float, int, str, str]]


@Statement
def _entries(key: Int, before: Int, count: Int) -> Any:
    generation, position = log.c.generation, log.c.position
    place = generation * _GENERATION + position
    found = (log.c.run == key, position > 0, place < before)
    shown = (log.c.kind.not_in((EventKind.BEGIN, EventKind.PATCH)), log.c.name.not_in(EFFECTS))
    columns = [place, *(log.c[name] for name in Entry._fields[1:-1]), log.c.slot, log.c.payload]
    return select(*columns).where(*found, *shown).order_by(generation.desc(), position.desc()).limit(count)


@Statement
def _size(key: Int, slot: Int) -> Any:
    return select(func.length(payloads.c.data)).where(payloads.c.run == key, payloads.c.slot == slot)


@Statement
def _ends(key: Int) -> Any:
    parent = runs.alias()
    parent_id = select(parent.c.id).where(parent.c.key == runs.c.parent).scalar_subquery()
    return select(parent_id, runs.c.input, runs.c.result).where(runs.c.key == key)


@Statement
def _published(key: Int, largest: Int, count: Int) -> Any:
    size = func.length(published.c.payload)
    columns = published.c.name, size, case((size <= largest, published.c.payload))
    return select(*columns).where(published.c.run == key).order_by(published.c.name).limit(count)


@Statement
def _last_output(key: Int, count: Int) -> Any:
    columns = output.c.at, output.c.descriptor, output.c.label, output.c.text
    return select(*columns).where(output.c.run == key).order_by(output.c.number.desc()).limit(count)


def story(tx: Tx, workflow_id: str, before: int, count: int, largest: int) -> Story | Exception:
    """A run, with the last `count` entries of its log before a position, and its values up to `largest` bytes."""
    if isinstance(row := lookups.look_up(tx, workflow_id), Exception):
        return row

    def value(slot: int, inline: bytes | None) -> bytes | int:
        size = 0 if inline is not None else next(iter(tx.column(_size, row.key, slot)), 0)
        return size if size > largest else journal.get(tx, row.key, slot, inline)

    found = tx.all(_entries, row.key, before, count + 1)
    entries = [Entry._make((*fields, value(slot, inline))) for *fields, slot, inline in reversed(found[:count])]
    once = {(entry.name, entry.kind, entry.began_at, entry.at): entry for entry in entries}  # A resume copies them.
    parent, given, result = tx.one(_ends, row.key) or (None, None, None)
    return Story(
        row,
        parent,
        value(journal.INPUT, given),
        value(journal.RESULT, result) if row.status == "SUCCESSFUL" else None,
        list(once.values()),
        entries[0].position if len(found) > count else None,
        [(name, data or size) for name, size, data in tx.all(_published, row.key, largest, count)],
        tx.all(_last_output, row.key, count)[::-1],
    )


class QueueLoad(NamedTuple):
    name: str
    concurrency: int | None
    per_key: int | None
    rate_count: int | None
    rate_seconds: float | None
    running: int
    waiting: int


@Statement
def _queues(most: Int) -> Any:
    table = schema.queues

    def count(states: Any) -> Any:
        some = select(tickets.c.id).where(tickets.c.queue == table.c.name, states).limit(most).correlate(table)
        return select(func.count()).select_from(some.subquery()).scalar_subquery()

    load = count(tickets.c.state == queues.ADMITTED), count(tickets.c.state < queues.ADMITTED)
    return select(*(table.c[name] for name in QueueLoad._fields[:5]), *load).order_by(table.c.name)


def queue_loads(tx: Tx, most: int) -> list[QueueLoad]:
    """Each count stops at `most`."""
    return list(map(QueueLoad._make, tx.all(_queues, most)))


@Statement
def _schedules() -> Any:
    c = schema.schedules.c
    return select(c.name, c.cron, c.timezone, c.last_due, c.last_run).order_by(c.name)


def schedules(tx: Tx) -> list[tuple[str, str, str, float, RunRow | None]]:
    """Each schedule's name, cron and time zone, the time up to which it is done, and its last run."""
    rows = tx.all(_schedules)
    last = lookups.standing(tx, [row[4] for row in rows if row[4] is not None])
    return [(name, cron, zone, due, last.get(key)) for name, cron, zone, due, key in rows]


@Statement
def _owned(node: Str) -> Any:
    return select(func.count()).where(runs.c.owner == node)


def loaded_runs(tx: Tx, nodes: list[str]) -> dict[str, int]:
    return {node: tx.one(_owned, node)[0] for node in nodes}


@Statement
def _next_class(after: Str) -> Any:
    return select(actors.c.kind).where(actors.c.kind > after).order_by(actors.c.kind).limit(1)


@Statement
def _count_keys(kind: Str, most: Int) -> Any:
    return select(func.count()).select_from(select(actors.c.key).where(actors.c.kind == kind).limit(most).subquery())


@Statement
def _loaded_keys() -> Any:
    kind = actors.c.kind.concat("")  # An expression, so that the index of owners is the one used.
    return select(kind, func.count()).where(actors.c.owner > "").group_by(kind)


def durable_classes(tx: Tx, most: int) -> list[tuple[str, int, int]]:
    """Each class, with its number of keys up to `most`, and how many are loaded."""
    loaded: dict[str, int] = dict(tx.all(_loaded_keys))
    found: list[tuple[str, int, int]] = []
    while row := tx.one(_next_class, found[-1][0] if found else ""):
        found.append((row[0], tx.one(_count_keys, row[0], most)[0], loaded.get(row[0], 0)))
    return found

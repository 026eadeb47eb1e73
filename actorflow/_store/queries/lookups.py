"""Reading about runs. Nothing here unpickles."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, select

from actorflow._store import schema
from actorflow._store.driver.sql import Float, Int, Ints, Statement, Str, Strs, Tx
from actorflow._store.queries import inbox, journal, nodes, runs
from actorflow._store.records import (
    ACTIVE,
    ENDED,
    Event,
    EventKind,
    Finish,
    RunRow,
    Search,
    Status,
    StepInfo,
    key_at,
    metadata_text,
    moment,
)

table = schema.runs
_NEWEST = (1 << 63) - 1
_PAGE_BYTES = 16 << 20
_STEP_STATUSES = {
    EventKind.RESULT: Status.SUCCESSFUL,
    EventKind.ERROR: Status.FAILED,
    EventKind.STOPPED: Status.CANCELED,
}


class Coverage:
    """What the live nodes will carry on, and so a run's true status."""

    def __init__(self, tx: Tx) -> None:
        live = nodes.list_nodes(tx)[0]
        self.ids = [node.id for node in live]
        self.routes: dict[str, list[str]] = {}
        for node in live:
            for route in node.details.get("homes", ()):
                self.routes.setdefault(route, []).append(node.id)

    def applied(self, row: RunRow) -> RunRow:
        if row.status in ACTIVE and row.owner not in self.ids:
            return row._replace(
                status=row.status if row.route in self.routes else "RESUMABLE", owner=None, running=None
            )
        if (
            row.status == "BLOCKED"
            and row.tried
            and any(node not in row.tried for node in self.routes.get(row.route, ()))
        ):
            return row._replace(status="RUNNING", error=None)  # A node with other code is about to try it.
        return row


def look_up(tx: Tx, workflow_id: str) -> RunRow | Exception:
    row = runs.by_id(tx, workflow_id)
    if row is None:
        return inbox.not_found(workflow_id)
    return row if row.status in ENDED else Coverage(tx).applied(row)


def _contains(column: Any, text: Str) -> Any:
    return func.replace(column, text, "") != column


@functools.cache
def _page(by_status: bool, by_name: bool, unserved: bool, by_metadata: bool, by_wait: bool, common: bool) -> Statement:
    """Of a status and a name, the status picks the index unless it is the `common` one. The other is an expression."""
    statuses = table.c.status.concat("") if by_name and common else table.c.status
    names = table.c.name.concat("") if by_status and not common else table.c.name

    def build(
        before: Int, floor: Int, since: Float, status: Str, name: Str, routes: Strs, pair: Str, wait: Str, count: Int
    ) -> Any:
        optional = (
            (by_status, statuses == status),
            (by_name, names == name),
            (unserved, table.c.route.not_in(routes)),
            (by_metadata, _contains(table.c.metadata, pair)),
            (by_wait, _contains(table.c.waiting_for, wait)),
        )
        found = (table.c.key < before, table.c.key >= floor, table.c.created_at >= since)
        query = select(*runs.COLUMNS).where(*found, *(test for wanted, test in optional if wanted))
        return query.order_by(table.c.key.desc()).limit(count)

    return Statement(build)


def find(tx: Tx, search: Search) -> list[RunRow] | Exception:
    """Newest first. SQL narrows the search by an index, one stored status at a time, and the rest is checked here."""
    before = _NEWEST
    if search.after is not None:
        if (last := runs.by_id(tx, search.after)) is None:
            return inbox.not_found(search.after)
        before = last.key
    cover, wanted = Coverage(tx), set(search.statuses)
    stored = wanted - {"RESUMABLE"} | set(ACTIVE if "RESUMABLE" in wanted else ())
    stored |= {"BLOCKED"} if "RUNNING" in wanted else set()
    if search.waiting_for:  # The runs that have ended wait for nothing, and there may be millions.
        stored = stored.difference(ENDED) if stored else set(ACTIVE)
    found: list[RunRow] = []
    for status in stored if wanted or search.waiting_for else [None]:
        found += _find_some(tx, search, cover, status, before)
    return sorted(found, reverse=True)[: search.limit]


def _find_some(tx: Tx, search: Search, cover: Coverage, status: str | None, before: int) -> list[RunRow]:
    metadata, wait, since = search.metadata or {}, search.waiting_for, search.since or 0.0
    unserved = status in ACTIVE and bool(search.statuses) and status not in search.statuses
    filters = (status is not None, search.name is not None, unserved, bool(metadata), bool(wait))
    statement = _page(*filters, status == "SUCCESSFUL")
    pair = metadata_text(dict(list(metadata.items())[:1]))[1:-1]
    # Keys come from the clocks of the nodes, which may differ from the store's.
    values = (key_at(since - 3600), since, status, search.name, list(cover.routes), pair, wait)
    found: list[RunRow] = []
    count = min(search.limit or 1000, 1000)
    while search.limit is None or len(found) < search.limit:
        rows = [cover.applied(RunRow._make(row)) for row in tx.all(statement, before, *values, count)]
        found += [
            row
            for row in rows
            if (not search.statuses or row.status in search.statuses)
            and (not metadata or metadata.items() <= json.loads(row.metadata or "{}").items())
            and (not wait or f", {wait}, " in f", {row.waiting_for}, ")
        ]
        if len(rows) < count:
            break
        before, count = rows[-1].key, 1000
    return found


def _may_be_used(carried: Event, row: RunRow) -> bool:
    return carried.kind != EventKind.STOPPED and row.status != "SUCCESSFUL"


def steps(tx: Tx, workflow_id: str) -> list[StepInfo] | Exception:
    """The recorded steps in the order in which they ended, then those that have been running for a moment."""
    if isinstance(row := look_up(tx, workflow_id), Exception):
        return row
    generations = journal.generations(tx, row.key)
    # What was carried over and not used may still be, until the run has succeeded.
    kept = {f.mark for f in generations.get(row.generation, ()) if f.position > 0 or _may_be_used(f, row)}
    found: list[StepInfo] = []
    for fact in journal.steps_of(generations):
        error, metadata = (None, json.loads(fact.note or "{}")) if fact.kind == EventKind.RESULT else (fact.note, {})
        times, status = (moment(fact.began_at), moment(fact.at)), _STEP_STATUSES[fact.kind]
        found.append(
            StepInfo(len(found), fact.name, status, fact.attempts, *times, error, metadata, fact.mark not in kept)
        )
    ended = {(step.name, step.started_at) for step in found}
    for name, began_at, attempts, error in json.loads(row.running or "[]"):
        if (name, moment(began_at)) not in ended:
            found.append(StepInfo(len(found), name, Status.RUNNING, attempts, moment(began_at), None, error))
    return found


@Statement
def _step_results(key: Int, generation: Int, name: Str) -> Any:
    log = schema.log
    found = (log.c.run == key, log.c.generation == generation, log.c.position > 0, log.c.name == name)
    return (
        select(log.c.kind, log.c.note, log.c.slot, log.c.payload, log.c.name, log.c.fingerprint, log.c.repeat)
        .where(*found, log.c.kind <= EventKind.ERROR)
        .order_by(log.c.position)
    )


def step_result(tx: Tx, workflow_id: str, name: str) -> tuple[RunRow, list[tuple[Finish, Any]]] | Exception:
    """The outcome, and the name, fingerprint and repeat, of a step. The second of a name is `name_1`, and so on."""
    if isinstance(row := look_up(tx, workflow_id), Exception):
        return row
    found = tx.all(_step_results, row.key, row.generation, name)
    if not found and (stem := name.rpartition("_"))[2].isdecimal():
        found = tx.all(_step_results, row.key, row.generation, stem[0])[int(stem[2]) :]
    if not found:
        return row, []
    kind, note, slot, payload, *identity = found[0]
    status = "FAILED" if kind == EventKind.ERROR else "SUCCESSFUL"
    return row, [(Finish(workflow_id, status, note, journal.get(tx, row.key, slot, payload)), identity)]


@Statement
def _count_steps(key: Int, generation: Int) -> Any:
    log = schema.log
    found = (log.c.run == key, log.c.generation == generation, log.c.position > 0, log.c.kind == EventKind.RESULT)
    return select(func.count()).where(*found)


def count_steps(tx: Tx, row: RunRow) -> int:
    return int(tx.one(_count_steps, row.key, row.generation)[0])


@Statement
def _rows(keys: Ints) -> Any:
    return select(*runs.COLUMNS).where(table.c.key.in_(keys))


def standing(tx: Tx, keys: Sequence[int]) -> dict[int, RunRow]:
    """The runs as they truly stand. A deleted one is absent."""
    cover = Coverage(tx)
    return {row[0]: cover.applied(RunRow._make(row)) for row in tx.all(_rows, list(keys))}


class BlockedChild(NamedTuple):
    ancestor: int
    id: str
    error: str


@Statement
def _blocked_below(keys: Ints) -> Any:
    blocked = select(table.c.parent, table.c.id, table.c.error).where(table.c.status == "BLOCKED")
    line = blocked.cte(recursive=True)
    line = line.union(select(table.c.parent, line.c.id, line.c.error).where(table.c.key == line.c.parent))
    return select(line).where(line.c.parent.in_(keys))


def blocked_below(tx: Tx, keys: Sequence[int]) -> list[BlockedChild]:
    """The blocked children of these runs, at any depth."""
    return list(map(BlockedChild._make, tx.all(_blocked_below, list(keys))))


@Statement
def _published(key: Int, name: Str) -> Any:
    return select(schema.published.c.payload).where(schema.published.c.run == key, schema.published.c.name == name)


def published(tx: Tx, workflow_id: str, name: str) -> tuple[RunRow, list[bytes]] | Exception:
    row = look_up(tx, workflow_id)
    return row if isinstance(row, Exception) else (row, tx.column(_published, row.key, name))


@Statement
def _items(key: Int, stream: Str, offset: Int) -> Any:
    c = schema.items.c
    found = (c.run == key, c.stream == stream, c.place >= offset)
    page = select(c.place, func.length(c.payload).label("size")).where(*found).order_by(c.place).limit(256).subquery()
    before = func.sum(page.c.size).over(order_by=page.c.place) - page.c.size
    sums = select(page.c.place, before.label("before")).subquery()
    last = select(func.max(sums.c.place)).where(sums.c.before < _PAGE_BYTES).scalar_subquery()
    return select(c.place, c.payload, c.step_key, c.attempt).where(*found, c.place <= last).order_by(c.place)


def items(tx: Tx, workflow_id: str, stream: str, offset: int) -> tuple[RunRow, list[Any]] | Exception:
    row = look_up(tx, workflow_id)
    return row if isinstance(row, Exception) else (row, tx.all(_items, row.key, stream, offset))


@Statement
def _output(key: Int, after: Int) -> Any:
    c = schema.output.c
    return (
        select(c.number, c.at, c.descriptor, c.label, c.pid, c.text)
        .where(c.run == key, c.number > after)
        .order_by(c.number)
    )


@Statement
def _last_output(keys: Ints) -> Any:
    c = schema.output.c
    last = select(func.max(c.number)).where(c.run == table.c.key).scalar_subquery()
    return select(table.c.key, func.coalesce(last, -1), table.c.status).where(table.c.key.in_(keys))


def output(tx: Tx, workflow_id: str, after: int) -> tuple[RunRow, list[Any]] | Exception:
    row = look_up(tx, workflow_id)
    return row if isinstance(row, Exception) else (row, tx.all(_output, row.key, after))


@Statement
def _children(keys: Ints, floor: Int) -> Any:
    return select(table.c.key).where(table.c.parent.in_(keys), table.c.key.op("+")(0) >= floor)


def new_output(tx: Tx, cursors: dict[int, int], floor: int) -> tuple[dict[int, list[Any]], set[int], list[int]]:
    """The lines after each run's cursor, the runs that may still print more, and their children from a key on."""
    rows = tx.all(_last_output, list(cursors))
    lines = {key: tx.all(_output, key, cursors[key]) for key, last, _ in rows if last > cursors[key]}
    return lines, {key for key, _, status in rows if status not in ENDED}, tx.column(_children, list(cursors), floor)

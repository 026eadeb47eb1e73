"""Statements that read about runs."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    func,
    select,
)

from actorflow._store.records import (
    EventKind,
    RunRow,
)
from actorflow._store.schema import (
    events,
    items,
    output,
    published,
    runs,
)
from actorflow._store.statements._runs import RUN_COLUMNS
from actorflow._store.statements._types import (
    Condition,
    Expression,
    Given,
    Int,
    Ints,
    Many,
    One,
    Str,
    columns,
    unindexed,
)


class Page(NamedTuple):
    """One page of a search. A filter that is None is not applied."""

    before: int  # A key.
    floor: int  # The lowest key that can have been made `since`.
    since: float
    only_unserved: int  # 1 to leave out the runs of `served_routes`.
    served_routes: list[str]
    metadata_part: str | None
    waiting_for: str | None
    size: int


class StepIdentity(NamedTuple):
    name: str
    fingerprint: bytes
    repeat: int


class StepOutcome(NamedTuple):
    kind: int
    note: str | None
    slot: int | None
    payload: bytes | None
    identity: StepIdentity


class BlockedChild(NamedTuple):
    ancestor: int
    id: str
    error: str


class Item(NamedTuple):
    """An item of a stream."""

    position: int
    payload: bytes
    step_key: str | None
    attempt: int


class OutputLine(NamedTuple):
    number: int
    at: float
    descriptor: int
    label: str
    pid: int
    text: str


class LastLine(NamedTuple):
    key: int
    number: int  # -1 if the run has printed nothing.
    status: str


_PAGE_ITEMS = 256
_PAGE_BYTES = 16 << 20


def _contains_if_given(column: Expression, text: Str) -> Condition:
    return text.is_(None) | (func.replace(column, text, "") != column)


def _page(page: Given[Page], *conditions: Condition) -> Many[RunRow]:
    """Newest first. The `conditions` decide the index, so each choice of them is a statement of its own."""
    found = (
        runs.c.key < page.before,
        runs.c.key >= page.floor,
        runs.c.created_at >= page.since,
        (page.only_unserved == 0) | runs.c.route.not_in(page.served_routes),
        _contains_if_given(runs.c.metadata, page.metadata_part),
        _contains_if_given(runs.c.waiting_for, page.waiting_for),
    )
    return select(*RUN_COLUMNS).where(*conditions, *found).order_by(runs.c.key.desc()).limit(page.size)


def page_of_all(page: Given[Page]) -> Many[RunRow]:
    return _page(page)


def page_by_status(page: Given[Page], status: Str) -> Many[RunRow]:
    return _page(page, runs.c.status == status)


def page_by_name(page: Given[Page], name: Str) -> Many[RunRow]:
    return _page(page, runs.c.name == name)


def page_by_status_then_name(page: Given[Page], status: Str, name: Str) -> Many[RunRow]:
    return _page(page, runs.c.status == status, unindexed(runs.c.name) == name)


def page_by_name_then_status(page: Given[Page], name: Str, status: Str) -> Many[RunRow]:
    return _page(page, runs.c.name == name, unindexed(runs.c.status) == status)


def step_outcomes(key: Int, generation: Int, name: Str) -> Many[StepOutcome]:
    found = (events.c.run == key, events.c.generation == generation, events.c.position > 0, events.c.name == name)
    outcomes = select(events.c.kind, events.c.note, events.c.slot, events.c.payload, *columns(events, StepIdentity))
    return outcomes.where(*found, events.c.kind <= EventKind.ERROR).order_by(events.c.position)


def count_steps(key: Int, generation: Int) -> One[int]:
    found = (
        events.c.run == key,
        events.c.generation == generation,
        events.c.position > 0,
        events.c.kind == EventKind.RESULT,
    )
    return select(func.count()).where(*found)


def by_keys(keys: Ints) -> Many[RunRow]:
    return select(*RUN_COLUMNS).where(runs.c.key.in_(keys))


def blocked_below(keys: Ints) -> Many[BlockedChild]:
    blocked = select(runs.c.parent.label("ancestor"), runs.c.id, runs.c.error).where(runs.c.status == "BLOCKED")
    chain = blocked.cte(recursive=True)
    chain = chain.union(select(runs.c.parent, chain.c.id, chain.c.error).where(runs.c.key == chain.c.ancestor))
    return select(chain).where(chain.c.ancestor.in_(keys))


def published_value(key: Int, name: Str) -> Many[bytes]:
    return select(published.c.payload).where(published.c.run == key, published.c.name == name)


def stream_page(key: Int, stream: Str, offset: Int) -> Many[Item]:
    """The items from an offset on, bounded in number and in bytes."""
    position = items.c.position
    found = (items.c.run == key, items.c.stream == stream, position >= offset)
    sizes = select(position, func.length(items.c.payload).label("size")).where(*found)
    page = sizes.order_by(position).limit(_PAGE_ITEMS).subquery()
    before = func.sum(page.c.size).over(order_by=page.c.position) - page.c.size
    sums = select(page.c.position, before.label("before")).subquery()
    last = select(func.max(sums.c.position)).where(sums.c.before < _PAGE_BYTES).scalar_subquery()
    return select(*columns(items, Item)).where(*found, position <= last).order_by(position)


def lines_after(key: Int, after: Int) -> Many[OutputLine]:
    found = (output.c.run == key, output.c.number > after)
    return select(*columns(output, OutputLine)).where(*found).order_by(output.c.number)


def last_lines(keys: Ints) -> Many[LastLine]:
    last = select(func.max(output.c.number)).where(output.c.run == runs.c.key).scalar_subquery()
    return select(runs.c.key, func.coalesce(last, -1).label("number"), runs.c.status).where(runs.c.key.in_(keys))


def children_from(keys: Ints, floor: Int) -> Many[int]:
    # Adding 0 keeps the query planner on the index of parents.
    return select(runs.c.key).where(runs.c.parent.in_(keys), runs.c.key.op("+")(0) >= floor)

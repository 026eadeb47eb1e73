"""Statements for what a run's owner writes. Each write checks the owner's epoch."""

from __future__ import annotations

from typing import Any, NamedTuple

from sqlalchemy import (
    Select,
    Table,
    case,
    delete,
    null,
    select,
)

from actorflow._store.codes import INPUT_SLOT
from actorflow._store.records import (
    Event,
    EventKind,
    FencingToken,
)
from actorflow._store.schema import (
    commits,
    events,
    items,
    output,
    payloads,
    published,
    runs,
)
from actorflow._store.statements._types import (
    Bytes,
    Count,
    Each,
    Expression,
    Given,
    Insert,
    Int,
    Ints,
    Many,
    Maybe,
    Str,
    columns,
)


class StoredEvent(NamedTuple):
    run: int
    slot: int | None  # If there is one, the event's payload is null and lies there.
    event: Event


class PastEvent(NamedTuple):
    generation: int
    event: Event  # Its payload is null.


class History(NamedTuple):
    """One generation of a run's history."""

    run: int
    generation: int


class NewItem(NamedTuple):
    """An item for a stream, from the run's owner at `epoch`."""

    run: int
    epoch: int
    stream: str
    position: int
    step_key: str | None
    attempt: int
    payload: bytes


class NewLine(NamedTuple):
    """A line that a run has printed, from its owner at `epoch`."""

    run: int
    epoch: int
    number: int  # The epoch and a count.
    at: float
    descriptor: int
    label: str
    pid: int
    text: str


def _if_owned(run: Int, epoch: Int, *values: Expression) -> Select[Any]:
    """One row of `values` if the writer still owns the run, whose row is then locked against a takeover."""
    owned = select(*values).where(runs.c.key == run, runs.c.epoch == epoch)
    # FOR KEY SHARE stops a change of epoch, which is in a unique index. It lets messages through, which would deadlock.
    return owned.with_for_update(read=True, key_share=True, of=runs)


def _fenced_insert(insert: Insert, table: Table, run: Int, epoch: Int, values: dict[str, Expression]) -> Each:
    """Insert a row of a run, unless the row exists or the run has another owner."""
    source = _if_owned(run, epoch, run, *values.values())
    return insert(table).from_select(["run", *values], source).on_conflict_do_nothing()


def owned(run: Int, epoch: Int) -> Maybe[int]:
    return _if_owned(run, epoch, runs.c.key)


def put(insert: Insert, run: Int, slot: Int, data: Bytes) -> Count:
    statement = insert(payloads).values(run=run, slot=slot, data=data)
    return statement.on_conflict_do_update(index_elements=["run", "slot"], set_={"data": statement.excluded.data})


def get(run: Int, slot: Int | None) -> Maybe[bytes]:
    return select(payloads.c.data).where(payloads.c.run == run, payloads.c.slot == slot)


def append(insert: Insert, token: Given[FencingToken], event: Given[Event]) -> Each:
    return _fenced_insert(insert, events, token.run, token.epoch, {"generation": token.generation, **event._asdict()})


def append_large(insert: Insert, token: Given[FencingToken], event: Given[Event], slot: Int) -> Count:
    """Append an event whose payload is to lie in a slot."""
    values = {"generation": token.generation, **event._asdict(), "slot": slot}
    del values["payload"]
    return _fenced_insert(insert, events, token.run, token.epoch, values)


def current_events(keys: Ints) -> Many[StoredEvent]:
    current = events.join(runs, (runs.c.key == events.c.run) & (runs.c.generation == events.c.generation))
    return select(events.c.run, events.c.slot, *columns(events, Event)).select_from(current).where(runs.c.key.in_(keys))


def all_events(run: Int) -> Many[PastEvent]:
    event = [null().label("payload") if column is events.c.payload else column for column in columns(events, Event)]
    return (
        select(events.c.generation, *event).where(events.c.run == run).order_by(events.c.generation, events.c.position)
    )


def copy_event(
    insert: Insert, source: Given[History], event: Given[Event], target: Given[History], new_position: Int
) -> Each:
    """Copy the row at an event's position, but with that event's kind, repeat and details."""
    values: dict[str, Expression] = {column.name: column for column in events.c}
    values |= {"run": target.run, "generation": target.generation, "position": new_position}
    values |= {name: case((event.kind != EventKind.STOPPED, events.c[name])) for name in ("note", "payload", "slot")}
    values |= {"kind": event.kind, "repeat": event.repeat, "details": event.details}
    found = (events.c.run == source.run, events.c.generation == source.generation, events.c.position == event.position)
    return insert(events).from_select(list(values), select(*values.values()).where(*found))


def copy_payloads(insert: Insert, source: Int, target: Int) -> Count:
    """Copy the input, and the large values that the target's events refer to."""
    used = select(events.c.slot).where(events.c.run == target)
    found = (payloads.c.run == source, payloads.c.slot.in_(used) | (payloads.c.slot == INPUT_SLOT))
    copies = select(target, payloads.c.slot, payloads.c.data).where(*found)
    return insert(payloads).from_select(["run", "slot", "data"], copies)


def publish(insert: Insert, run: Int, name: Str, payload: Bytes) -> Count:
    statement = insert(published).values(run=run, name=name, payload=payload)
    return statement.on_conflict_do_update(index_elements=["run", "name"], set_={"payload": statement.excluded.payload})


def emit(insert: Insert, item: Given[NewItem]) -> Each:
    values = item._asdict()
    return _fenced_insert(insert, items, values.pop("run"), values.pop("epoch"), values)


def add_line(insert: Insert, line: Given[NewLine]) -> Each:
    values = line._asdict()
    return _fenced_insert(insert, output, values.pop("run"), values.pop("epoch"), values)


def trim_output(run: Int, kept: Int) -> Count:
    newest = select(output.c.number).where(output.c.run == run).order_by(output.c.number.desc())
    edge = newest.offset(kept).limit(1).correlate(None).scalar_subquery()
    return delete(output).where(output.c.run == run, output.c.number <= edge)


def committed(run: Int, step_key: Str) -> Maybe[bytes]:
    return select(commits.c.payload).where(commits.c.run == run, commits.c.step_key == step_key)


def commit(insert: Insert, run: Int, epoch: Int, step_key: Str, payload: Bytes) -> Count:
    return _fenced_insert(insert, commits, run, epoch, {"step_key": step_key, "payload": payload})

"""A run's log and large values, and the other things that its owner writes. Each write checks the owner's epoch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import case, delete, func, select

from actorflow._store.driver.sql import Bytes, Float, Insert, Int, Ints, Statement, Str, Tx, batched
from actorflow._store.records import Event, EventKind, Topic
from actorflow._store.schema import commits, items, log, output, payloads, published, runs

# Larger values go in `payloads`, so that scanning runs and logs stays cheap.
INLINE_IN_LOG, INLINE_IN_RUN = 8192, 256
INPUT, RESULT = -1, -2  # Slots.
KEPT_OUTPUT = 10_000

# A run, the epoch of the owner that writes, and the generation of its log.
Pen = tuple[int, int, int]


def _fenced(*values: Any, run: Int, epoch: Int) -> Any:
    """One row of `values` if the writer still owns the run, whose row is then locked against a takeover."""
    owned = select(*values).where(runs.c.key == run, runs.c.epoch == epoch)
    # FOR KEY SHARE stops a change of epoch, which is in a unique index. It lets mail through, which would deadlock.
    return owned.with_for_update(read=True, key_share=True, of=runs)


@Statement
def _owned(run: Int, epoch: Int) -> Any:
    return _fenced(runs.c.key, run=run, epoch=epoch)


def owns(tx: Tx, run: int, epoch: int) -> bool:
    return tx.one(_owned, run, epoch) is not None


@Statement
def _put(insert: Insert, run: Int, slot: Int, data: Bytes) -> Any:
    statement = insert(payloads).values(run=run, slot=slot, data=data)
    return statement.on_conflict_do_update(index_elements=["run", "slot"], set_={"data": statement.excluded.data})


@Statement
def _get(run: Int, slot: Int) -> Any:
    return select(payloads.c.data).where(payloads.c.run == run, payloads.c.slot == slot)


def put(tx: Tx, run: int, slot: int, data: bytes) -> None:
    tx.run(_put, run, slot, data)


def get(tx: Tx, run: int, slot: int, inline: bytes | None) -> bytes:
    return inline if inline is not None else next(iter(tx.column(_get, run, slot)), b"")


def inline(data: bytes) -> bytes | None:
    return data if len(data) <= INLINE_IN_RUN else None


@Statement
def _append(
    insert: Insert,
    run: Int,
    epoch: Int,
    generation: Int,
    position: Int,
    kind: Int,
    at: Float,
    seen: Int,
    origin: Int,
    name: Str,
    occurrence: Int,
    fingerprint: Bytes,
    repeat: Int,
    attempts: Int,
    began_at: Float,
    note: Str,
    details: Str,
    payload: Bytes,
    slot: Int,
) -> Any:
    fact = (position, kind, at, seen, origin, name, occurrence, fingerprint, repeat, attempts, began_at, note)
    source = _fenced(run, generation, *fact, payload, slot, details, run=run, epoch=epoch)
    return insert(log).from_select(list(log.c), source).on_conflict_do_nothing()


@batched(rank=-1)
def append(tx: Tx, entries: list[tuple[Pen, Event]]) -> list[bool]:
    """For each fact, whether its writer still owns the run."""
    rows = [(*pen, *fact, None) for pen, fact in entries if len(fact.payload) <= INLINE_IN_LOG]
    small = len(rows) == len(entries)
    if tx.each(_append, rows, whole=small) == len(rows) and small:
        return [True] * len(entries)
    owned = {pen: owns(tx, *pen[:2]) for pen in {pen for pen, _ in entries}}
    for pen, fact in entries:
        if len(fact.payload) > INLINE_IN_LOG:
            slot = int.from_bytes(os.urandom(7))
            if tx.run(_append, *pen, *fact[:-1], None, slot):
                put(tx, pen[0], slot, fact.payload)
    return [owned[pen] for pen, _ in entries]


def append_with(tx: Tx, pen: Pen, fact: Event, effect: Callable[..., object], *arguments: Any) -> bool:
    """Record a fact, and in the same transaction do what it records."""
    tx.solitary = False
    if owned := append.function(tx, [(pen, fact)])[0]:
        effect(tx, pen[0], *arguments)
    return bool(owned)


@Statement
def _facts(keys: Ints) -> Any:
    current = log.join(runs, (runs.c.key == log.c.run) & (runs.c.generation == log.c.generation))
    columns = [log.c[name] for name in Event._fields]
    return select(log.c.run, log.c.slot, *columns).select_from(current).where(runs.c.key.in_(keys))


def facts_of(tx: Tx, keys: Sequence[int]) -> dict[int, list[Event]]:
    """The current generation of each run's log, with the carried-over facts first."""
    found: dict[int, list[Event]] = {key: [] for key in keys}
    for row in tx.all(_facts, list(keys)):
        fact = Event._make(row[2:])
        if row[1] is not None:
            fact = fact._replace(payload=get(tx, row[0], row[1], None))
        found[row[0]].append(fact)
    for facts in found.values():
        facts.sort()
    return found


@Statement
def _generations(run: Int) -> Any:
    columns = [log.c[name] for name in Event._fields if name != "payload"]
    return select(log.c.generation, *columns).where(log.c.run == run).order_by(log.c.generation, log.c.position)


def generations(tx: Tx, run: int) -> dict[int, list[Event]]:
    """A run's whole log without its values, oldest first."""
    found: dict[int, list[Event]] = {}
    for generation, *fields in tx.all(_generations, run):
        found.setdefault(generation, []).append(Event(*fields))
    return found


def steps_of(generations: Mapping[int, Sequence[Event]]) -> list[Event]:
    """Each time that a step ended, once however many generations kept it."""
    steps: dict[object, Event] = {}
    for facts in generations.values():
        for fact in facts:
            if fact.position > 0 and fact.is_step:
                steps.setdefault(fact.mark, fact)
    return list(steps.values())


@Statement
def _copy(
    insert: Insert,
    source: Int,
    generation: Int,
    position: Int,
    target: Int,
    next: Int,
    carried: Int,
    kind: Int,
    repeat: Int,
    details: Str,
) -> Any:
    values: dict[str, Any] = {column.name: column for column in log.c}
    values |= {"run": target, "generation": next, "position": carried}
    values |= {name: case((kind != EventKind.STOPPED, log.c[name])) for name in ("note", "payload", "slot")}
    values |= {"kind": kind, "repeat": repeat, "details": details}
    found = (log.c.run == source, log.c.generation == generation, log.c.position == position)
    return insert(log).from_select(list(values), select(*values.values()).where(*found))


@Statement
def _copy_payloads(insert: Insert, source: Int, target: Int) -> Any:
    used = select(log.c.slot).where(log.c.run == target)
    found = (payloads.c.run == source, payloads.c.slot.in_(used) | (payloads.c.slot == INPUT))
    return insert(payloads).from_select(
        list(payloads.c), select(target, payloads.c.slot, payloads.c.data).where(*found)
    )


def carry_over(tx: Tx, source: tuple[int, int], target: tuple[int, int], facts: Sequence[Event]) -> None:
    """Copy facts, in this order, from one run and generation to before the start of another.

    The copies take their kind, repeat and details from `facts`.
    """
    places = enumerate(facts, -len(facts))
    tx.each(_copy, [(*source, f.position, *target, place, f.kind, f.repeat, f.details) for place, f in places])
    if source[0] != target[0]:
        tx.run(_copy_payloads, source[0], target[0])


@Statement
def _publish(insert: Insert, run: Int, name: Str, payload: Bytes) -> Any:
    statement = insert(published).values(run=run, name=name, payload=payload)
    return statement.on_conflict_do_update(index_elements=["run", "name"], set_={"payload": statement.excluded.payload})


def publish(tx: Tx, run: int, name: str, payload: bytes) -> None:
    tx.run(_publish, run, name, payload)
    tx.topics |= Topic.RUNS


@Statement
def _emit(
    insert: Insert, run: Int, epoch: Int, stream: Str, place: Int, step_key: Str, attempt: Int, payload: Bytes
) -> Any:
    source = _fenced(run, stream, place, step_key, attempt, payload, run=run, epoch=epoch)
    return insert(items).from_select(list(items.c), source).on_conflict_do_nothing()


@batched(rank=-1)
def emit(tx: Tx, rows: list[tuple[int, int, str, int, str | None, int, bytes]]) -> list[None]:
    tx.each(_emit, rows, whole=True)
    tx.topics |= Topic.RUNS
    return [None] * len(rows)


def emit_one(tx: Tx, run: int, *item: Any) -> None:
    tx.run(_emit, run, *item)
    tx.topics |= Topic.RUNS


@Statement
def _emitted(keys: Ints) -> Any:
    groups = (items.c.run, items.c.stream, items.c.step_key)
    return (
        select(*groups, func.max(items.c.place), func.max(items.c.attempt))
        .where(items.c.run.in_(keys))
        .group_by(*groups)
    )


def emitted(tx: Tx, keys: Sequence[int]) -> list[tuple[Any, ...]]:
    return tx.all(_emitted, list(keys))


@Statement
def _print(
    insert: Insert, run: Int, epoch: Int, number: Int, at: Float, descriptor: Int, label: Str, pid: Int, text: Str
) -> Any:
    source = _fenced(run, number, at, descriptor, label, pid, text, run=run, epoch=epoch)
    return insert(output).from_select(list(output.c), source).on_conflict_do_nothing()


@Statement
def _trim(run: Int) -> Any:
    newest = select(output.c.number).where(output.c.run == run).order_by(output.c.number.desc())
    edge = newest.offset(KEPT_OUTPUT).limit(1).correlate(None).scalar_subquery()
    return delete(output).where(output.c.run == run, output.c.number <= edge)


@batched(rank=-1)
def keep_output(tx: Tx, rows: list[tuple[int, int, int, float, int, str, int, str]]) -> list[None]:
    """A line's number is its owner's epoch and a count. Only a run's latest lines are kept."""
    tx.each(_print, rows)
    for run in {row[0] for row in rows if row[2] % 1024 == 0}:
        tx.run(_trim, run)
    tx.topics |= Topic.OUTPUT
    return [None] * len(rows)


@Statement
def _committed(run: Int, step_key: Str) -> Any:
    return select(commits.c.payload).where(commits.c.run == run, commits.c.step_key == step_key)


@Statement
def _commit(insert: Insert, run: Int, epoch: Int, step_key: Str, payload: Bytes) -> Any:
    source = _fenced(run, step_key, payload, run=run, epoch=epoch)
    return insert(commits).from_select(list(commits.c), source).on_conflict_do_nothing()


def committed(tx: Tx, run: int, step_key: str) -> bytes | None:
    """The result of a transactional step that has committed before."""
    return next(iter(tx.column(_committed, run, step_key)), None)


def commit(tx: Tx, run: int, epoch: int, step_key: str, payload: bytes) -> bool:
    """False if the run has another owner, or the step has committed meanwhile."""
    return tx.run(_commit, run, epoch, step_key, payload) == 1

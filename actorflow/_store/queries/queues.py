"""Queues: limits on runs and steps that hold across all nodes.

Whatever waits in a queue, or holds one of its slots, has a ticket. A slot belongs to the run and not to its owner, so
no death can lose one. Only the first waiting ticket of each key is READY, so admitting never scans those behind it.
A queue is locked before its tickets and their runs are changed, since admitting locks them in that order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlalchemy import case, delete, func, select, update

from actorflow._store.driver.sql import Float, Insert, Int, Statement, Str, Tx
from actorflow._store.queries import inbox
from actorflow._store.records import Limits, Topic
from actorflow._store.schema import admissions, queues, runs, tickets

DELAYED, BEHIND, READY, ADMITTED = range(4)
_NO_LIMIT = 1 << 30
_LIMITS = [queues.c[name] for name in ("concurrency", "per_key", "rate_count", "rate_seconds")]


@Statement
def _declare(insert: Insert, name: Str, concurrency: Int, per_key: Int, rate_count: Int, rate_seconds: Float) -> Any:
    limits = {"concurrency": concurrency, "per_key": per_key, "rate_count": rate_count, "rate_seconds": rate_seconds}
    return insert(queues).values(name=name, **limits).on_conflict_do_update(index_elements=["name"], set_=limits)


@Statement
def _enter(insert: Insert, queue: Str, run: Int, step: Str, key: Str, rank: Int, state: Int, due_at: Float) -> Any:
    values = {"queue": queue, "run": run, "step": step, "key": key, "rank": rank, "state": state, "due_at": due_at}
    return insert(tickets).inline().values(values).on_conflict_do_nothing()


@Statement
def _wake_by(name: Str, at: Float) -> Any:
    later = queues.c.next_at.is_(None) | (queues.c.next_at > at)
    return update(queues).where(queues.c.name == name, later).values(next_at=at)


def declare(tx: Tx, limits: Limits) -> None:
    """The limits last given for a name are the ones that hold."""
    tx.run(_declare, *limits[:5])


def enter(tx: Tx, queue: str, run: int, step: str, key: str | None, priority: int, delay: float = 0.0) -> None:
    state = DELAYED if delay else BEHIND if key else READY
    if delay:
        tx.run(_wake_by, queue, tx.now + delay)
        tx.topics |= Topic.WORK
    tx.run(_enter, queue, run, step, key, -priority, state, tx.now + delay)
    tx.defer(_admit_all, (queue, key))


@Statement
def _leave(run: Int, step: Str) -> Any:
    return delete(tickets).where(tickets.c.run == run, tickets.c.step == step).returning(tickets.c.queue, tickets.c.key)


@Statement
def _steps_of(run: Int) -> Any:
    return select(tickets.c.step).where(tickets.c.run == run)


@Statement
def _lock_queue_of(run: Int, step: Str) -> Any:
    held = select(tickets.c.queue).where(tickets.c.run == run, tickets.c.step == step)
    return select(queues.c.name).where(queues.c.name.in_(held)).with_for_update()


def leave(tx: Tx, run: int, step: str) -> None:
    if tx.dialect != "sqlite":
        tx.run(_lock_queue_of, run, step)
    for place in tx.all(_leave, run, step):
        tx.defer(_admit_all, tuple(place))


def leave_all(tx: Tx, run: int, *, but_its_own: bool = False) -> None:
    for step in tx.column(_steps_of, run):
        if step or not but_its_own:
            leave(tx, run, step)


@Statement
def _tickets_of(run: Int) -> Any:
    return select(tickets.c.step, tickets.c.queue).where(tickets.c.run == run, tickets.c.step != "")


def leave_others(tx: Tx, run: int, wanted: Mapping[str, str]) -> None:
    """Give up a run's tickets for steps, but for those in the queue that `wanted` has under their step key."""
    for step, queue in tx.all(_tickets_of, run):
        if wanted.get(step) != queue:
            leave(tx, run, step)


@Statement
def _admitted_steps(run: Int) -> Any:
    return select(tickets.c.step).where(tickets.c.run == run, tickets.c.state == ADMITTED)


def admitted_steps(tx: Tx, run: int) -> list[str]:
    return tx.column(_admitted_steps, run)


@Statement
def _count(queue: Str, least: Int, most: Int) -> Any:
    return select(func.count()).where(tickets.c.queue == queue, tickets.c.state.between(least, most))


def is_full(tx: Tx, limits: Limits) -> bool:
    if limits.max_pending is None or limits.concurrency is None:
        return False
    return bool(tx.one(_count, limits.name, DELAYED, ADMITTED)[0] >= limits.concurrency + limits.max_pending)


@Statement
def _due(now: Float) -> Any:
    return select(queues.c.name).where(queues.c.next_at <= now)


@Statement
def _next_time() -> Any:
    return select(func.min(queues.c.next_at))


def next_time(tx: Tx) -> float | None:
    return tx.one(_next_time)[0]  # type: ignore[no-any-return]


def admit_due(tx: Tx) -> None:
    for name in tx.column(_due, tx.now):
        tx.defer(_admit_all, (name, None))


def _admit_all(tx: Tx, changes: list[tuple[str, str | None]]) -> None:
    keys: dict[str, set[str | None]] = {}
    for queue, key in changes:
        keys.setdefault(queue, set()).add(key)
    for queue in sorted(keys):  # One order of locking for all nodes.
        _admit(tx, queue, keys[queue])


@Statement
def _lock(name: Str) -> Any:
    return select(*_LIMITS, queues.c.next_at).where(queues.c.name == name).with_for_update()


@Statement
def _end_delays(queue: Str, now: Float) -> Any:
    due = (tickets.c.queue == queue, tickets.c.state == DELAYED, tickets.c.due_at <= now)
    state = case((tickets.c.key.is_(None), READY), else_=BEHIND)
    return update(tickets).where(*due).values(state=state).returning(tickets.c.key)


@Statement
def _first_delay(queue: Str) -> Any:
    return select(func.min(tickets.c.due_at)).where(tickets.c.queue == queue, tickets.c.state == DELAYED)


@Statement
def _promote(queue: Str, key: Str, per_key: Int) -> Any:
    other = tickets.alias("other")

    def of_key(column: Any, state: int) -> Any:
        return (
            select(column).where(other.c.queue == queue, other.c.key == key, other.c.state == state).scalar_subquery()
        )

    has_room = (of_key(func.count(), READY) == 0, of_key(func.count(), ADMITTED) < per_key)
    return update(tickets).where(tickets.c.id == of_key(func.min(other.c.id), BEHIND), *has_room).values(state=READY)


@Statement
def _first(queue: Str, count: Int) -> Any:
    c = tickets.c
    return (
        select(c.id, c.run, c.step, c.key).where(c.queue == queue, c.state == READY).order_by(c.rank, c.id).limit(count)
    )


@Statement
def _let_in(id: Int) -> Any:
    return update(tickets).where(tickets.c.id == id).values(state=ADMITTED)


@Statement
def _wake(run: Int, now: Float) -> Any:
    return update(runs).where(runs.c.key == run, runs.c.owner.is_(None)).values(wake_at=now)


@Statement
def _forget_admissions(queue: Str, before: Float) -> Any:
    return delete(admissions).where(admissions.c.queue == queue, admissions.c.at <= before)


@Statement
def _recent(queue: Str) -> Any:
    return select(func.count(), func.min(admissions.c.at)).where(admissions.c.queue == queue)


@Statement
def _note_admission(insert: Insert, queue: Str, at: Float, ticket: Int) -> Any:
    return insert(admissions).values(queue=queue, at=at, ticket=ticket).on_conflict_do_nothing()


@Statement
def _set_next(name: Str, at: Float) -> Any:
    return update(queues).where(queues.c.name == name).values(next_at=at)


def limits_of(tx: Tx, queue: str) -> Limits:
    return Limits(queue, *tx.one(_lock, queue)[:-1])


def _admit(tx: Tx, queue: str, keys: set[str | None]) -> None:
    concurrency, per_key, rate_count, rate_seconds, old_next = tx.one(_lock, queue)
    if is_due := old_next is not None and old_next <= tx.now:
        keys.update(tx.column(_end_delays, queue, tx.now))
    room = concurrency - tx.one(_count, queue, ADMITTED, ADMITTED)[0] if concurrency else _NO_LIMIT
    if rate_count:
        tx.run(_forget_admissions, queue, tx.now - rate_seconds)
        room = min(room, rate_count - tx.one(_recent, queue)[0])
    while True:
        for key in filter(None, keys):
            tx.run(_promote, queue, key, per_key or _NO_LIMIT)
        first = tx.all(_first, queue, max(room, 0))
        if not first:
            break
        room, keys = room - len(first), {key for *_, key in first}
        tx.each(_let_in, [ticket[:1] for ticket in first])
        for ticket, run, step, _ in first:
            if rate_count:
                tx.run(_note_admission, queue, tx.now, ticket)
            inbox.poke(tx, run) if step else tx.run(_wake, run, tx.now)
        tx.topics |= Topic.WORK
    times = tx.column(_first_delay, queue) if is_due else [old_next]
    if rate_count and (recent := tx.one(_recent, queue))[0] >= rate_count:
        times.append(recent[1] + rate_seconds)
    if (next_at := min(filter(None, times), default=None)) != old_next:
        tx.run(_set_next, queue, next_at)
        tx.topics |= Topic.WORK

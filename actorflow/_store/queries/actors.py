"""The state of durable actors, and the inbox through which other nodes call them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Text, case, cast, delete, func, literal, null, select, update

from actorflow._store.driver.sql import Bytes, Float, Insert, Int, Ints, Statement, Str, Strs, Tx, batched
from actorflow._store.records import (
    ENDED,
    GIVEN_KEY,
    MADE_UP_KEY,
    PASSING_KEY,
    RUN_DIGITS,
    STEP_KEY,
    EventKind,
    Topic,
    new_key,
)
from actorflow._store.schema import actor_calls as calls
from actorflow._store.schema import actors, inbox, nodes, runs

DUE_AT_ONCE = 1000
# Of a reply that nobody may ever ask for. Only such replies have an `answered_at`.
_REPLY_LIFE = 7 * 86400
# In place of `failed`, marks a row that is no call but the record of an inner call. It lies with the outer call's
# actor, and its key begins as the outer call's does, so that it is kept for as long.
_RECORD = 2
_RECORD_DIGITS = 9


class Address(NamedTuple):
    kind: str
    key: str
    call_key: str


class Waiting(NamedTuple):
    id: int
    kind: str
    key: str
    call_key: str
    tries: int
    request: bytes


class Reply(NamedTuple):
    failed: int
    payload: bytes


class Posting(NamedTuple):
    id: int  # Never used again, as SQLite's own would be, so that nobody reads the reply to another's call.
    kind: str
    key: str
    call_key: str
    request: bytes
    due_at: float

    def address(self) -> Address:
        return Address(self.kind, self.key, self.call_key)


class Known(NamedTuple):
    """What the store has of a call's key."""

    row: int = 0
    reply: Reply | None = None
    has_records: bool = False


class Posted(NamedTuple):
    """The row of a posting, or of an earlier call with its key."""

    id: int
    due_at: float | None


_WAITING = [calls.c[name] for name in Waiting._fields]


def _is(table: Any, kind: Str, key: Str) -> Any:
    return (table.c.kind == kind) & (table.c.key == key)


def _key_is(kind: str) -> Any:
    return func.substr(calls.c.call_key, 1, 2) == kind


@Statement
def _claim(insert: Insert, kind: Str, key: Str, node: Str, epoch: Int) -> Any:
    free = actors.c.owner.is_(None) | (actors.c.owner == node)
    member = select(kind, key, nodes.c.id, epoch).where(nodes.c.id == node)  # None for a node that was taken for dead.
    statement = insert(actors).from_select(["kind", "key", "owner", "epoch"], member)
    taking = statement.on_conflict_do_update(
        index_elements=["kind", "key"], set_={"owner": node, "epoch": epoch}, where=free
    )
    return taking.returning(actors.c.state)


@Statement
def _waiting_for(kind: Str, key: Str, now: Float) -> Any:
    return select(*_WAITING).where(_is(calls, kind, key), calls.c.due_at <= now).order_by(calls.c.due_at, calls.c.id)


@Statement
def _count_try(id: Int) -> Any:
    return update(calls).where(calls.c.id == id).values(tries=calls.c.tries + 1)


def claim(tx: Tx, kind: str, key: str, node: str, now: float) -> tuple[int, bytes | None, list[Waiting]] | None:
    """The epoch, the state and the calls that wait; or None if another node has the actor."""
    if not (row := tx.one(_claim, kind, key, node, epoch := new_key())):
        return None
    if waiting := list(map(Waiting._make, tx.all(_waiting_for, kind, key, max(now, tx.now)))):
        tx.run(_count_try, waiting[0].id)  # In case it is what kills the actor's owners.
        waiting[0] = waiting[0]._replace(tries=waiting[0].tries + 1)
    return epoch, row[0], waiting


@Statement
def _forget(kind: Str, key: Str, epoch: Int) -> Any:
    return delete(actors).where(_is(actors, kind, key), actors.c.epoch == epoch, actors.c.state.is_(None))


@Statement
def _release(kind: Str, key: Str, epoch: Int) -> Any:
    return update(actors).where(_is(actors, kind, key), actors.c.epoch == epoch).values(owner=None, epoch=epoch + 1)


@batched(rank=-3)
def release(tx: Tx, rows: list[tuple[str, str, int]]) -> list[None]:
    tx.each(_forget, rows)
    tx.each(_release, rows)
    tx.topics |= Topic.CALLS
    return [None] * len(rows)


class Commit(NamedTuple):
    kind: str
    key: str
    epoch: int
    state: bytes | None
    call_key: str | None
    reply: Reply | None
    later: Sequence[Posting]
    deletes: bool
    also: Sequence[Callable[[Tx], object]]  # Further writes, which come before the postings.


@Statement
def _save(kind: Str, key: Str, epoch: Int, state: Bytes) -> Any:
    return update(actors).where(_is(actors, kind, key), actors.c.epoch == epoch).values(state=state)


@Statement
def _answer(insert: Insert, id: Int, kind: Str, key: Str, call_key: Str, failed: Int, reply: Bytes, at: Float) -> Any:
    values = {"due_at": None, "answered_at": at, "failed": failed, "reply": reply, "request": None}
    statement = insert(calls).values(id=id, kind=kind, key=key, call_key=call_key, tries=0, **values)
    unanswered = calls.c.reply.is_(None) | (calls.c.failed == 1)
    saving = statement.on_conflict_do_update(index_elements=["kind", "key", "call_key"], set_=values, where=unanswered)
    return saving.returning(calls.c.id)


def _expires(tx: Tx, call_key: str) -> float | None:
    """The `answered_at` of a row with this key."""
    return tx.now if call_key.startswith((MADE_UP_KEY, PASSING_KEY)) else None


def answer(tx: Tx, kind: str, key: str, call_key: str, reply: Reply) -> None:
    if tx.column(_answer, row := new_key(), kind, key, call_key, *reply, _expires(tx, call_key)) != [row]:
        tx.topics |= Topic.REPLIES  # Only a call that was in the inbox has a caller who waits there.


@Statement
def _forget_keys(kind: Str, key: Str, now: Float) -> Any:
    """The replies stay for a while, since their callers may not have read them yet."""
    answered = (_is(calls, kind, key), _key_is(GIVEN_KEY), calls.c.due_at.is_(None))
    return (
        update(calls).where(*answered).values(call_key=literal(PASSING_KEY) + cast(calls.c.id, Text), answered_at=now)
    )


@batched(rank=-1)
def commit(tx: Tx, commits: list[Commit]) -> list[Sequence[Posted] | None]:
    """State, key, reply and delayed calls together. None for a writer that no longer had the actor."""
    plain = not any(entry.call_key or entry.later or entry.deletes or entry.also for entry in commits)
    rows = [entry[:4] for entry in commits]
    results: list[Sequence[Posted] | None] = [()] * len(rows)
    if tx.each(_save, rows, whole=plain) < len(rows):
        results = [() if tx.run(_save, *row) else None for row in rows]
    for index, entry in enumerate(() if plain else commits):
        if results[index] is None:
            continue
        for write in entry.also:
            write(tx)
        if entry.deletes:
            tx.run(_forget_keys, entry.kind, entry.key, tx.now)
        if entry.call_key and entry.reply:
            answer(tx, entry.kind, entry.key, entry.call_key, entry.reply)
        results[index] = [post(tx, posting) for posting in entry.later]
    return results


@Statement
def _owned(kind: Str, key: Str, epoch: Int) -> Any:
    return select(actors.c.epoch).where(_is(actors, kind, key), actors.c.epoch == epoch).with_for_update()


def owns(tx: Tx, kind: str, key: str, epoch: int) -> bool:
    return tx.one(_owned, kind, key, epoch) is not None


@Statement
def _lock(kind: Str, key: Str) -> Any:
    return select(actors.c.epoch).where(_is(actors, kind, key)).with_for_update()


@Statement
def _state(kind: Str, key: Str) -> Any:
    return select(actors.c.state).where(_is(actors, kind, key))


def state_of(tx: Tx, kind: str, key: str) -> bytes | None:
    return next(iter(tx.column(_state, kind, key)), None)


def _record_key(place: Address, number: int) -> str:
    return f"{place.call_key}r{number:0{_RECORD_DIGITS}}"


def _record_range(place: Address) -> tuple[str, str]:
    return _record_key(place, 0), _record_key(place, 10**_RECORD_DIGITS - 1)


def _are_records(kind: Str, key: Str, first: Str, last: Str) -> Any:
    return _is(calls, kind, key) & calls.c.call_key.between(first, last) & (calls.c.failed == _RECORD)


@Statement
def _records(kind: Str, key: Str, first: Str, last: Str) -> Any:
    return select(calls.c.call_key, calls.c.reply).where(_are_records(kind, key, first, last))


def records(tx: Tx, place: Address) -> dict[int, bytes]:
    """The records of a call's inner calls, by number."""
    rows = tx.all(_records, place.kind, place.key, *_record_range(place))
    return {int(call_key[-_RECORD_DIGITS:]): record for call_key, record in rows}


def lock_record(tx: Tx, place: Address, number: int) -> bool:
    """Whether this record exists, once any transaction that `owns` its actor has ended."""
    tx.all(_lock, place.kind, place.key)
    return tx.one(_by_key, place.kind, place.key, _record_key(place, number)) is not None


@Statement
def _save_record(insert: Insert, id: Int, kind: Str, key: Str, call_key: Str, record: Bytes, at: Float) -> Any:
    values = {"reply": record, "answered_at": at}
    statement = insert(calls).values(id=id, kind=kind, key=key, call_key=call_key, tries=0, failed=_RECORD, **values)
    return statement.on_conflict_do_update(index_elements=["kind", "key", "call_key"], set_=values)


def save_record(tx: Tx, place: Address, number: int, record: bytes) -> None:
    expires = _expires(tx, place.call_key)
    tx.run(_save_record, new_key(), place.kind, place.key, _record_key(place, number), record, expires)


@Statement
def _forget_answered(kind: Str, key: Str, call_key: Str) -> Any:
    return delete(calls).where(_is(calls, kind, key), calls.c.call_key == call_key, calls.c.due_at.is_(None))


def forget_reply(tx: Tx, address: Address) -> None:
    tx.run(_forget_answered, *address)


def forget_records(tx: Tx, place: Address, numbers: Sequence[int]) -> None:
    tx.each(_forget_answered, [(place.kind, place.key, _record_key(place, number)) for number in numbers])


@Statement
def _take_records(kind: Str, key: Str) -> Any:
    found = (_is(calls, kind, key), _key_is(GIVEN_KEY), calls.c.failed == _RECORD)
    return delete(calls).where(*found).returning(calls.c.call_key, calls.c.reply)


def take_records_of_given_keys(tx: Tx, kind: str, key: str) -> list[bytes]:
    """Remove them all, and give all but those numbered 0."""
    return [record for call_key, record in tx.all(_take_records, kind, key) if int(call_key[-_RECORD_DIGITS:])]


@Statement
def _by_key(kind: Str, key: Str, call_key: Str) -> Any:
    return select(calls.c.id, calls.c.due_at).where(_is(calls, kind, key), calls.c.call_key == call_key)


@Statement
def _look_up(kind: Str, key: Str, call_key: Str, first: Str, last: Str) -> Any:
    own = select(calls.c.id, calls.c.failed, calls.c.reply).where(_is(calls, kind, key), calls.c.call_key == call_key)
    return own.union_all(select(calls.c.id, calls.c.failed, null()).where(_are_records(kind, key, first, last)))


def look_up(tx: Tx, address: Address, place_of_records: Address) -> Known:
    row, reply, has_records = 0, None, False
    for found, failed, payload in tx.all(_look_up, *address, *_record_range(place_of_records)):
        if failed == _RECORD:
            has_records = True
        else:
            row, reply = found, None if payload is None else Reply(failed, payload)
    return Known(row, reply, has_records)


@Statement
def _post(insert: Insert, id: Int, kind: Str, key: Str, call_key: Str, request: Bytes, due_at: Float) -> Any:
    values = {"request": request, "due_at": due_at, "tries": 0, "failed": 0, "answered_at": None, "reply": None}
    statement = insert(calls).values(id=id, kind=kind, key=key, call_key=call_key, **values)
    # A call that raised changed nothing, so its key may be tried again, though not by repeating this very write.
    had_failed = (calls.c.failed == 1) & (calls.c.id != id)
    return statement.on_conflict_do_update(index_elements=["kind", "key", "call_key"], set_=values, where=had_failed)


def post(tx: Tx, posting: Posting) -> Posted:
    tx.run(_post, *posting)
    tx.topics |= Topic.CALLS
    return Posted(*tx.one(_by_key, *posting.address()))


@Statement
def _unanswered(kind: Str, key: Str, call_key: Str) -> Any:
    found = (_is(calls, kind, key), calls.c.call_key == call_key, calls.c.due_at.is_not(None))
    return select(calls.c.id, calls.c.due_at, calls.c.request).where(*found)


def unanswered(tx: Tx, address: Address) -> tuple[Posted, bytes] | None:
    """The row and the request of a call that waits in the inbox."""
    row = tx.one(_unanswered, *address)
    return row and (Posted(row[0], row[1]), row[2])


@Statement
def _withdraw(id: Int) -> Any:
    return delete(calls).where(calls.c.id == id, calls.c.due_at.is_not(None))


def withdraw(tx: Tx, row: int) -> None:
    """Remove a call from the inbox. One whose method is already running still takes effect."""
    if tx.run(_withdraw, row):
        tx.topics |= Topic.REPLIES


@Statement
def _postpone(id: Int, due_at: Float) -> Any:
    return update(calls).where(calls.c.id == id, calls.c.due_at.is_not(None)).values(due_at=due_at, tries=0)


def postpone(tx: Tx, row: int, due_at: float) -> None:
    tx.run(_postpone, row, due_at)
    tx.topics |= Topic.REPLIES


@Statement
def _repost(id: Int, request: Bytes, due_at: Float) -> Any:
    return update(calls).where(calls.c.id == id, calls.c.due_at.is_not(None)).values(request=request, due_at=due_at)


def repost(tx: Tx, row: int, request: bytes, due_at: float) -> Posted:
    tx.run(_repost, row, request, due_at)
    tx.topics |= Topic.CALLS
    return Posted(row, due_at)


@Statement
def _due_times(ids: Ints) -> Any:
    return select(calls.c.id, calls.c.due_at).where(calls.c.id.in_(ids))


def due_times(tx: Tx, ids: list[int]) -> dict[int, float | None]:
    """Of those among these calls that have not been withdrawn."""
    return dict(tx.all(_due_times, ids))


@Statement
def _generation(run: Int) -> Any:
    return select(runs.c.generation).where(runs.c.key == run, runs.c.status.not_in(ENDED))


def generation_of(tx: Tx, run: int) -> int | None:
    """None if the run has ended, or is gone."""
    return next(iter(tx.column(_generation, run)), None)


@Statement
def _sent_to(run: Int, since: Float, until: Float) -> Any:
    matters = (inbox.c.kind == EventKind.CANCEL) | (inbox.c.at <= until)
    return select(inbox.c.number).where(inbox.c.run == run, inbox.c.at > since, matters).limit(1)


def was_sent_to(tx: Tx, run: int, since: float, until: float) -> bool:
    """Whether a run got a message between these times, or a request to cancel after the first."""
    return tx.one(_sent_to, run, since, until) is not None


@Statement
def _due(kinds: Strs, node: Str, in_hand: Ints, now: Float) -> Any:
    taken = select(actors.c.key).where(_is(actors, calls.c.kind, calls.c.key), actors.c.owner != node).exists()
    found = (calls.c.kind.in_(kinds), calls.c.due_at <= now, calls.c.id.not_in(in_hand), ~taken)
    return select(*_WAITING).where(*found).order_by(calls.c.due_at, calls.c.id).limit(DUE_AT_ONCE)


@Statement
def _next_time(kind: Str, now: Float) -> Any:
    return select(func.min(calls.c.due_at)).where(calls.c.kind == kind, calls.c.due_at > now)


def due(tx: Tx, kinds: list[str], node: str, in_hand: list[int]) -> tuple[list[Waiting], float | None]:
    """The calls that this node could serve now, and when the next delayed one is due."""
    times = filter(None, (tx.one(_next_time, kind, tx.now)[0] for kind in kinds))  # By kind, each is one look-up.
    return list(map(Waiting._make, tx.all(_due, kinds, node, in_hand, tx.now))), min(times, default=None)


@Statement
def _overdue(before: Float) -> Any:
    taken = select(actors.c.key).where(_is(actors, calls.c.kind, calls.c.key), actors.c.owner.is_not(None)).exists()
    return select(calls.c.kind, func.count()).where(calls.c.due_at < before, ~taken).group_by(calls.c.kind)


def overdue(tx: Tx, by: float) -> dict[str, int]:
    """By class, how many calls have been due for that many seconds with no node taking them up."""
    return dict(tx.all(_overdue, tx.now - by))


@Statement
def _replies(ids: Ints) -> Any:
    return select(calls.c.id, calls.c.failed, calls.c.reply).where(calls.c.id.in_(ids), calls.c.due_at.is_(None))


def replies(tx: Tx, ids: list[int]) -> dict[int, Reply]:
    return {row[0]: Reply(*row[1:]) for row in tx.all(_replies, ids)}


@Statement
def _drop_read(ids: Ints) -> Any:
    return delete(calls).where(calls.c.id.in_(ids), _key_is(MADE_UP_KEY), calls.c.due_at.is_(None))


@Statement
def _drop_expired(before: Float) -> Any:
    return delete(calls).where(calls.c.answered_at < before)


@Statement
def _drop_of_deleted_runs() -> Any:
    run = case((_key_is(STEP_KEY), cast(func.substr(calls.c.call_key, 3, RUN_DIGITS), BigInteger)))
    is_kept = select(runs.c.key).where(runs.c.key == run).exists()
    return delete(calls).where(_key_is(STEP_KEY), calls.c.due_at.is_(None), ~is_kept)


def drop_replies(tx: Tx, ids: list[int]) -> None:
    tx.run(_drop_read, ids)


def drop_expired(tx: Tx, before: float | None = None) -> None:
    tx.run(_drop_expired, tx.now - _REPLY_LIFE if before is None else before)


def prune(tx: Tx) -> None:
    """Forget the calls of runs that are gone."""
    tx.run(_drop_of_deleted_runs)

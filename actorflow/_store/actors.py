"""The state of durable actors, and the inbox through which other nodes call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Text, case, cast, delete, func, literal, select, update

from actorflow._store import journal
from actorflow._store.records import GIVEN_KEY, MADE_UP_KEY, PASSING_KEY, RUN_DIGITS, STEP_KEY, Topic, new_key
from actorflow._store.schema import actor_calls as calls
from actorflow._store.schema import actors, nodes, runs
from actorflow._store.sql import Bytes, Float, Insert, Int, Ints, Statement, Str, Strs, Tx, batched
from actorflow.exceptions import NodeDiedError

DUE_AT_ONCE = 1000
# Of a reply that nobody may ever ask for. Only such replies have an `answered_at`.
_REPLY_LIFE = 7 * 86400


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


def answer(tx: Tx, kind: str, key: str, call_key: str, reply: Reply) -> None:
    passing = call_key.startswith((MADE_UP_KEY, PASSING_KEY))
    if tx.column(_answer, row := new_key(), kind, key, call_key, *reply, tx.now if passing else None) != [row]:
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
    plain = not any(entry.call_key or entry.later or entry.deletes for entry in commits)
    rows = [entry[:4] for entry in commits]
    results: list[Sequence[Posted] | None] = [()] * len(rows)
    if tx.each(_save, rows, whole=plain) < len(rows):
        results = [() if tx.run(_save, *row) else None for row in rows]
    for index, entry in enumerate(() if plain else commits):
        if results[index] is None:
            continue
        if entry.deletes:
            tx.run(_forget_keys, entry.kind, entry.key, tx.now)
        if entry.call_key and entry.reply:
            answer(tx, entry.kind, entry.key, entry.call_key, entry.reply)
        results[index] = [post(tx, posting) for posting in entry.later]
    return results


@Statement
def _by_key(kind: Str, key: Str, call_key: Str) -> Any:
    columns = (calls.c.id, calls.c.due_at, calls.c.failed, calls.c.reply)
    return select(*columns).where(_is(calls, kind, key), calls.c.call_key == call_key)


def look_up(tx: Tx, kind: str, key: str, call_key: str) -> tuple[bool, Reply | None]:
    """Whether the store has a call of this key, and its reply if it has been answered."""
    row = tx.one(_by_key, kind, key, call_key)
    return row is not None, Reply(*row[2:]) if row and row[3] is not None else None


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
    return Posted(*tx.one(_by_key, *posting[1:4])[:2])


def post_step(tx: Tx, posting: Posting, run: int, epoch: int) -> Posted | Exception:
    """A replaced owner must not bring back a call whose error the run has since acted on."""
    return post(tx, posting) if journal.owns(tx, run, epoch) else NodeDiedError("the run has gone to another node")


@Statement
def _withdraw(id: Int, now: Float) -> Any:
    return delete(calls).where(calls.c.id == id, calls.c.due_at > now)


def withdraw(tx: Tx, row: int) -> None:
    """Remove a delayed call, unless it is due."""
    tx.run(_withdraw, row, tx.now)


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

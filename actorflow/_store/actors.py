"""The state of durable actors, and the inbox through which other nodes call them."""

from __future__ import annotations

from typing import Any, NamedTuple

from sqlalchemy import delete, func, select, update

from actorflow._store.records import Topic, new_key
from actorflow._store.schema import actor_calls as calls
from actorflow._store.schema import actors
from actorflow._store.sql import Bytes, Float, Insert, Int, Ints, Statement, Str, Strs, Tx, batched

# What a call's key begins with: the user's own, a workflow step's, or one made up for a trip through the inbox.
GIVEN, OF_STEP, MADE_UP = "k:", "s:", "n:"
_UNREAD_REPLY_LIFE = 3600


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


_WAITING = [calls.c[name] for name in Waiting._fields]


def _is(table: Any, kind: Str, key: Str) -> Any:
    return (table.c.kind == kind) & (table.c.key == key)


@Statement
def _claim(insert: Insert, kind: Str, key: Str, node: Str, epoch: Int) -> Any:
    free = actors.c.owner.is_(None) | (actors.c.owner == node)
    statement = insert(actors).values(kind=kind, key=key, owner=node, epoch=epoch)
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


def claim(tx: Tx, kind: str, key: str, node: str) -> tuple[int, bytes | None, list[Waiting]] | None:
    """The epoch, the state and the calls that wait; or None if another node has the actor."""
    if not (row := tx.one(_claim, kind, key, node, epoch := new_key())):
        return None
    if waiting := list(map(Waiting._make, tx.all(_waiting_for, kind, key, tx.now))):
        tx.run(_count_try, waiting[0].id)  # In case it is what kills the actor's owners.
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
    state: bytes | None  # None deletes it.
    call_key: str | None
    reply: Reply


@Statement
def _save(kind: Str, key: Str, epoch: Int, state: Bytes) -> Any:
    return update(actors).where(_is(actors, kind, key), actors.c.epoch == epoch).values(state=state)


@Statement
def _answer(insert: Insert, kind: Str, key: Str, call_key: Str, failed: Int, reply: Bytes, now: Float) -> Any:
    values = {"due_at": None, "answered_at": now, "failed": failed, "reply": reply, "request": None}
    statement = insert(calls).values(kind=kind, key=key, call_key=call_key, tries=0, **values)
    return statement.on_conflict_do_update(index_elements=["kind", "key", "call_key"], set_=values)


@Statement
def _forget_keys(kind: Str, key: Str) -> Any:
    return delete(calls).where(
        _is(calls, kind, key), func.substr(calls.c.call_key, 1, 2) == GIVEN, calls.c.due_at.is_(None)
    )


@batched(rank=-1)
def commit(tx: Tx, commits: list[Commit]) -> list[bool]:
    """State, key and reply together. For each, whether its writer still had the actor."""
    plain = not any(entry.call_key or entry.state is None for entry in commits)
    rows = [entry[:4] for entry in commits]
    owned = [True] * len(rows)
    if tx.each(_save, rows, whole=plain) < len(rows):
        owned = [tx.run(_save, *row) == 1 for row in rows]
    for entry, is_owned in zip(commits, owned, strict=True) if not plain else ():
        if is_owned and entry.state is None and not entry.reply.failed:
            tx.run(_forget_keys, entry.kind, entry.key)
        if is_owned and entry.call_key:
            tx.run(_answer, entry.kind, entry.key, entry.call_key, *entry.reply, tx.now)
            tx.topics |= Topic.REPLIES
    return owned


@Statement
def _by_key(kind: Str, key: Str, call_key: Str) -> Any:
    return select(calls.c.id, calls.c.failed, calls.c.reply).where(_is(calls, kind, key), calls.c.call_key == call_key)


def look_up(tx: Tx, kind: str, key: str, call_key: str) -> tuple[bool, Reply | None]:
    """Whether the store has a call of this key, and its reply if it has been answered."""
    row = tx.one(_by_key, kind, key, call_key)
    return row is not None, Reply(*row[1:]) if row and row[2] is not None else None


@Statement
def _post(insert: Insert, kind: Str, key: Str, call_key: Str, request: Bytes, due_at: Float, again: Int) -> Any:
    values = {"request": request, "due_at": due_at, "tries": 0, "failed": 0, "answered_at": None, "reply": None}
    statement = insert(calls).values(kind=kind, key=key, call_key=call_key, **values)
    # A call that raised changed nothing, so its key may be tried again.
    had_failed = (calls.c.failed == 1) & (again == 1)
    return statement.on_conflict_do_update(index_elements=["kind", "key", "call_key"], set_=values, where=had_failed)


def post(tx: Tx, kind: str, key: str, call_key: str, request: bytes, delay: float) -> int:
    tx.run(_post, kind, key, call_key, request, tx.now + delay, int(not call_key.startswith(MADE_UP)))
    tx.topics |= Topic.CALLS
    return int(tx.one(_by_key, kind, key, call_key)[0])


@Statement
def _due(kinds: Strs, node: Str, now: Float) -> Any:
    taken = select(actors.c.key).where(_is(actors, calls.c.kind, calls.c.key), actors.c.owner != node).exists()
    found = (calls.c.kind.in_(kinds), calls.c.due_at <= now, ~taken)
    return select(*_WAITING).where(*found).order_by(calls.c.due_at, calls.c.id).limit(1000)


@Statement
def _next_time(kinds: Strs, now: Float) -> Any:
    return select(func.min(calls.c.due_at)).where(calls.c.kind.in_(kinds), calls.c.due_at > now)


def due(tx: Tx, kinds: list[str], node: str) -> tuple[list[Waiting], float | None]:
    """The calls that this node could serve now, and when the next delayed one is due."""
    return list(map(Waiting._make, tx.all(_due, kinds, node, tx.now))), tx.one(_next_time, kinds, tx.now)[0]


@Statement
def _replies(ids: Ints) -> Any:
    return select(calls.c.id, calls.c.failed, calls.c.reply).where(calls.c.id.in_(ids), calls.c.due_at.is_(None))


def replies(tx: Tx, ids: list[int]) -> dict[int, Reply]:
    return {row[0]: Reply(*row[1:]) for row in tx.all(_replies, ids)}


def _is_made_up() -> Any:
    return func.substr(calls.c.call_key, 1, 2) == MADE_UP


@Statement
def _drop_read(ids: Ints) -> Any:
    return delete(calls).where(calls.c.id.in_(ids), _is_made_up(), calls.c.due_at.is_(None))


@Statement
def _drop_unread(before: Float) -> Any:
    return delete(calls).where(calls.c.answered_at < before, _is_made_up())


def drop_replies(tx: Tx, ids: list[int]) -> None:
    tx.run(_drop_read, ids)


def drop_unread_replies(tx: Tx) -> None:
    tx.run(_drop_unread, tx.now - _UNREAD_REPLY_LIFE)


@Statement
def _summary() -> Any:
    return (
        select(actors.c.kind, func.count(), func.count(actors.c.owner)).group_by(actors.c.kind).order_by(actors.c.kind)
    )


def summary(tx: Tx) -> list[tuple[Any, ...]]:
    """Each class, with its number of keys and how many of them are loaded."""
    return tx.all(_summary)

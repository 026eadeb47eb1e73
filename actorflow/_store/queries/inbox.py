"""Telling a run something: a message, a request to cancel, or that what it waits for has happened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import case, delete, func, select, update

from actorflow._store.driver.sql import Bytes, Float, Insert, Int, Ints, Statement, Str, Tx
from actorflow._store.records import ENDED, EventKind, Message, Topic
from actorflow._store.schema import inbox, runs, watchers
from actorflow.exceptions import WorkflowConflictError, WorkflowNotFoundError

# What an inbox key begins with: the user's own key, or one made up so that a repeated commit is harmless.
GIVEN, MADE_UP = "k:", "n:"


def not_found(workflow_id: str) -> Exception:
    return WorkflowNotFoundError(workflow_id, "is not in this store")


@Statement
def _poke(key: Int, node: Str, now: Float) -> Any:
    # A run that has not started keeps its place, and this node hears of its own runs without a wake-up.
    unchanged = (runs.c.status != "RUNNING") | (runs.c.owner == node)
    wake_at = case((unchanged, runs.c.wake_at), else_=now)
    return update(runs).where(runs.c.key == key).values(mail=runs.c.mail + 1, wake_at=wake_at).returning(runs.c.owner)


def poke(tx: Tx, key: int) -> None:
    if row := tx.one(_poke, key, tx.node, tx.now):
        if row[0] is not None and row[0] == tx.node:
            tx.woken.append(key)
        else:
            tx.topics |= Topic.WORK


@Statement
def _addressee(id: Str) -> Any:
    return select(runs.c.key, runs.c.status, runs.c.mail).where(runs.c.id == id).with_for_update(key_share=True)


@Statement
def _has_key(run: Int, key: Str) -> Any:
    return select(inbox.c.number).where(inbox.c.run == run, inbox.c.key == key)


@Statement
def _deliver(insert: Insert, run: Int, number: Int, key: Str, kind: Int, topic: Str, at: Float, payload: Bytes) -> Any:
    values = {"run": run, "number": number, "key": key, "kind": kind, "topic": topic, "at": at, "payload": payload}
    return insert(inbox).values(values).on_conflict_do_nothing()


def send(
    tx: Tx, workflow_id: str, key: str, topic: str, payload: bytes, kind: int = EventKind.MESSAGE
) -> bool | Exception:
    if not (row := tx.one(_addressee, workflow_id)):
        return not_found(workflow_id)
    run, status, mail = row
    if status in ENDED:
        if tx.one(_has_key, run, key):
            return key.startswith(MADE_UP)
        return WorkflowConflictError(workflow_id, f"has ended as {status}, so it cannot get a message")
    if not tx.run(_deliver, run, mail + 1, key, kind, topic, tx.now, payload):
        return key.startswith(MADE_UP)
    poke(tx, run)
    return True


@Statement
def _letters(run: Int, after: Int) -> Any:
    unread = (inbox.c.run == run, inbox.c.number > after, inbox.c.kind.is_not(None))
    return select(*(inbox.c[name] for name in Message._fields)).where(*unread).order_by(inbox.c.number)


def letters(tx: Tx, run: int, after: int) -> list[Message]:
    return list(map(Message._make, tx.all(_letters, run, after)))


@Statement
def _count_messages(run: Int, after: Int) -> Any:
    later = (inbox.c.run == run, inbox.c.number > after, inbox.c.kind == EventKind.MESSAGE)
    return select(inbox.c.topic, func.count()).where(*later).group_by(inbox.c.topic)


def count_messages(tx: Tx, run: int, after: int) -> Counter[str]:
    """How many messages came after that number, by topic."""
    return Counter(dict(tx.all(_count_messages, run, after)))


@Statement
def _discard(run: Int, numbers: Ints) -> Any:
    return delete(inbox).where(
        inbox.c.run == run, inbox.c.number.in_(numbers), func.substr(inbox.c.key, 1, 2) == MADE_UP
    )


@Statement
def _spend(run: Int, numbers: Ints, nothing: Bytes) -> Any:
    return update(inbox).where(inbox.c.run == run, inbox.c.number.in_(numbers)).values(kind=None, payload=nothing)


def spend(tx: Tx, run: int, numbers: Sequence[int]) -> None:
    """Forget messages that were received, but for the keys that must still be known as repeats."""
    tx.run(_discard, run, list(numbers))
    tx.run(_spend, run, list(numbers), b"")


@Statement
def _withdraw_cancel(run: Int) -> Any:
    return delete(inbox).where(inbox.c.run == run, inbox.c.kind == EventKind.CANCEL)


def withdraw_cancel(tx: Tx, run: int) -> None:
    tx.run(_withdraw_cancel, run)


@Statement
def _tie(key: Int) -> Any:
    return update(runs).where(runs.c.key == key).values(tied=1).returning(runs.c.status)


def tie(tx: Tx, key: int) -> str | None:
    """Mark a run whose end takes more than a change of its own row. Gives its status."""
    return next(iter(tx.column(_tie, key)), None)


@Statement
def _watch(insert: Insert, run: Int, watcher: Int, ended: Int) -> Any:
    statement = insert(watchers).values(run=run, watcher=watcher, ended=ended)
    return statement.on_conflict_do_update(index_elements=["run", "watcher"], set_={"ended": ended})


def watch(tx: Tx, run: int, watcher: int) -> None:
    """Have `watcher` poked when `run` has ended."""
    ended = tie(tx, run) in (*ENDED, None)
    tx.run(_watch, run, watcher, int(ended))
    if ended:
        poke(tx, watcher)


@Statement
def _mark_ended(run: Int) -> Any:
    return update(watchers).where(watchers.c.run == run).values(ended=1).returning(watchers.c.watcher)


def tell_watchers(tx: Tx, run: int) -> None:
    for watcher in tx.column(_mark_ended, run):
        poke(tx, watcher)


@Statement
def _ended(watcher: Int) -> Any:
    return select(watchers.c.run).where(watchers.c.watcher == watcher, watchers.c.ended == 1)


def ended_for(tx: Tx, watcher: int) -> list[int]:
    return tx.column(_ended, watcher)


@Statement
def _unwatch(run: Int, watcher: Int) -> Any:
    return delete(watchers).where(watchers.c.run == run, watchers.c.watcher == watcher)


def unwatch(tx: Tx, watcher: int, run: int) -> None:
    tx.run(_unwatch, run, watcher)

"""Telling a run something: a message, a request to cancel, or that what it waits for has happened."""

from collections import Counter
from collections.abc import Sequence

from actorflow._store.compiled import inbox as sql
from actorflow._store.driver.sql import Tx
from actorflow._store.records import (
    ENDED,
    GIVEN_KEY,
    MADE_UP_KEY,
    EventKind,
    Message,
    Topic,
)
from actorflow.exceptions import WorkflowConflictError, WorkflowNotFoundError

# What an inbox key begins with: the user's own key, or one made up so that a repeated commit is harmless.
GIVEN, MADE_UP = GIVEN_KEY, MADE_UP_KEY


def not_found(workflow_id: str) -> Exception:
    return WorkflowNotFoundError(workflow_id, "is not in this store")


def wake(tx: Tx, key: int) -> None:
    """Have a run's owner read its updates, or have somebody claim it."""
    run = sql.wake(tx, key, tx.node, tx.now)
    if run is None:
        return
    if run.owner is not None and run.owner == tx.node:
        tx.woken.append(key)
    else:
        tx.topics |= Topic.WORK


def send(
    tx: Tx, workflow_id: str, key: str, topic: str, payload: bytes, kind: int = EventKind.MESSAGE
) -> bool | Exception:
    """Put a message in a run's inbox. False if the run has had one with this key, and the user gave that key."""
    run = sql.lock_recipient(tx, workflow_id)
    if run is None:
        return not_found(workflow_id)
    if run.status in ENDED:
        if sql.number_of(tx, run.key, key) is not None:
            return key.startswith(MADE_UP)
        return WorkflowConflictError(workflow_id, f"has ended as {run.status}, so it cannot get a message")
    if not sql.deliver(tx, run.key, key, Message(run.updates + 1, kind, topic, tx.now, payload)):
        return key.startswith(MADE_UP)
    wake(tx, run.key)
    return True


def messages(tx: Tx, run: int, after: int) -> list[Message]:
    """The messages and requests to cancel that came after that number."""
    return sql.messages(tx, run, after)


def count_messages(tx: Tx, run: int, after: int) -> Counter[str]:
    """How many messages came after that number, by topic."""
    return Counter({row.topic: row.messages for row in sql.count_messages(tx, run, after)})


def forget_received(tx: Tx, run: int, numbers: Sequence[int]) -> None:
    """Forget messages that were received, but for the keys that must still be known as repeats."""
    sql.delete_unkeyed(tx, run, list(numbers))
    sql.keep_only_keys(tx, run, list(numbers), b"")


def withdraw_cancel(tx: Tx, run: int) -> None:
    sql.withdraw_cancel(tx, run)


def mark_has_dependents(tx: Tx, key: int) -> str | None:
    """Mark a run whose end concerns a queue or another run. Gives its status, or None if it is gone."""
    return sql.mark_has_dependents(tx, key)


def watch(tx: Tx, run: int, watcher: int) -> None:
    """Have `watcher` woken when `run` has ended."""
    ended = mark_has_dependents(tx, run) in (*ENDED, None)
    sql.watch(tx, run, watcher, int(ended))
    if ended:
        wake(tx, watcher)


def wake_watchers(tx: Tx, run: int) -> None:
    for watcher in sql.mark_ended(tx, run):
        wake(tx, watcher)


def ended_for(tx: Tx, watcher: int) -> list[int]:
    """The runs that `watcher` waits for and that have ended."""
    return sql.ended_for(tx, watcher)


def unwatch(tx: Tx, watcher: int, run: int) -> None:
    sql.unwatch(tx, run, watcher)

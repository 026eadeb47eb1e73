"""Cancelling and deleting a run from outside. Also its own restart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, func, select, update

from actorflow._store import schema
from actorflow._store.driver.sql import Bytes, Float, Int, Ints, Statement, Str, Strs, Tx
from actorflow._store.queries import actors, inbox, journal, queues, runs
from actorflow._store.records import ACTIVE, ENDED, FINGERPRINTS, MANAGER_ROUTE, EventKind, RunRow, Topic, new_key
from actorflow.exceptions import WorkflowConflictError, WorkflowStillActiveError

table = schema.runs
_UNUSED_CODE_LIFE = 3600
_SKIPPED = "it was cancelled while it was blocked, so the steps in its `except` and `finally` blocks did not run"


@Statement
def _give_up(key: Int, error: Str) -> Any:
    values = {"status": "CANCELED", "error": error, "epoch": table.c.epoch + 1}
    return update(table).where(table.c.key == key).values(values)


@Statement
def _failed_children(parent: Int) -> Any:
    return select(table.c.id).where(table.c.parent == parent, table.c.status.concat("") == "FAILED")


def cancel(tx: Tx, workflow_id: str, kill: bool) -> RunRow | Exception:
    """Gives the run as it was."""
    if not (row := runs.by_id(tx, workflow_id, lock=True)):
        return inbox.not_found(workflow_id)
    if row.status == "FAILED":
        tx.run(_give_up, row.key, f"it was cancelled after it had failed:\n{row.error}")
        tx.topics |= Topic.RUNS
        for child in tx.column(_failed_children, row.key):
            cancel(tx, child, kill)
    elif row.status in ENDED:
        pass
    elif kill or row.status == "PENDING":
        runs.stop(tx, row.key, row.epoch, "it was killed" if kill else "it was cancelled")
    elif row.status == "RUNNING":
        inbox.send(tx, workflow_id, "cancel", "", b"", EventKind.CANCEL)
    elif row.undo_pending:
        return WorkflowConflictError(
            row.id,
            "is blocked, so cancelling it would skip the undo steps that its saga has pending. Fix what blocks it, "
            "resume it and then cancel it; or undo its steps by hand, and kill it (`cancel --kill`)",
        )
    elif not row.format and row.undo_pending is None and row.tried is not None:
        return WorkflowConflictError(
            row.id,
            "is blocked, and the release that started it did not note whether a saga has undo steps pending. Fix what "
            "blocks it, resume it and then cancel it; or undo any steps by hand, and kill it (`cancel --kill`)",
        )
    else:
        runs.stop(tx, row.key, row.epoch, _SKIPPED)
    return row


@Statement
def _live_child(parent: Int, id: Str) -> Any:
    return select(table.c.key).where(table.c.id == id, table.c.parent == parent, runs.ENDS_WITH_ITS_PARENT)


def live_child(tx: Tx, parent: int, workflow_id: str) -> int | None:
    return next(iter(tx.column(_live_child, parent, workflow_id)), None)


@Statement
def _set_input(key: Int, input: Bytes, seed: Int) -> Any:
    return update(table).where(table.c.key == key).values(input=input, seed=seed)


def replace_input(tx: Tx, key: int, given: bytes, seed: int) -> None:
    tx.run(_set_input, key, journal.inline(given), seed)
    if journal.inline(given) is None:
        journal.put(tx, key, journal.INPUT, given)


def _clearing(part: Any) -> Statement:
    def build(keys: Ints) -> Any:
        return delete(part).where(part.c.run.in_(keys))

    return Statement(build)


_CLEAR = {part: _clearing(part) for part in schema.OF_A_RUN}


def clear(tx: Tx, key: int, *parts: Any) -> None:
    """Delete a run's rows from these tables."""
    for part in parts:
        tx.run(_CLEAR[part], [key])


@Statement
def _begin_again(key: Int, epoch: Int, now: Float) -> Any:
    values = {
        "generation": table.c.generation + 1,
        "wake_at": now,
        "crashes": 0,
        "format": FINGERPRINTS,
        "unreached": 0,
    }
    cleared = dict.fromkeys(("started_at", "resumed_at", "waiting_for", "tried", "recovery", "undo_pending"))
    return update(table).where(table.c.key == key, table.c.epoch == epoch).values(runs.UNOWNED | cleared | values)


def restart(tx: Tx, key: int, epoch: int, given: bytes, received: Sequence[int]) -> None:
    """Empty the history. Messages that were not received stay in the inbox."""
    if tx.run(_begin_again, key, epoch, tx.now):
        clear(tx, key, schema.log, schema.payloads, schema.commits)
        inbox.spend(tx, key, received)
        queues.leave_all(tx, key, but_its_own=True)
        replace_input(tx, key, given, new_key())
        tx.topics |= Topic.WORK


@Statement
def _delete(keys: Ints) -> Any:
    return delete(table).where(table.c.key.in_(keys))


@Statement
def _delete_watching(keys: Ints) -> Any:
    return delete(schema.watchers).where(schema.watchers.c.watcher.in_(keys))


def _erase(tx: Tx, keys: list[int]) -> None:
    for part, statement in _CLEAR.items():
        if part is not schema.watchers:  # A run that waits for this one must still hear that it is gone.
            tx.run(statement, keys)
    tx.run(_delete_watching, keys)
    tx.run(_delete, keys)
    tx.topics |= Topic.RUNS


def remove(tx: Tx, seen: RunRow) -> Exception | None:
    """Delete a run that has ended or that nobody is carrying on, as `seen` shows."""
    if (row := runs.by_id(tx, seen.id, lock=True)) is None or row.key != seen.key:
        return None
    if seen.status in ACTIVE or (row.status in ACTIVE and row.owner not in (None, seen.owner)):
        return WorkflowStillActiveError(row.id, "has not ended; cancel it before you delete it")
    if row.status not in ENDED:
        runs.stop(tx, row.key, row.epoch, "it was deleted")
    _erase(tx, [row.key])
    return None


@Statement
def _prunable(before: Float, after: Int, count: Int) -> Any:
    parent = table.alias("parent")
    needed = select(parent.c.key).where(parent.c.key == table.c.parent, parent.c.status.not_in(ENDED)).exists()
    old = (table.c.key > after, table.c.created_at < before, table.c.ended_at < before, ~needed)
    return select(table.c.key).where(*old).order_by(table.c.key).limit(count).with_for_update(of=table)


@Statement
def _prune_code(before: Float) -> Any:
    return delete(schema.code).where(schema.code.c.used_at < before, schema.code.c.digest.not_in(select(table.c.code)))


def prune(tx: Tx, before: float, after: int, count: int) -> list[int]:
    """Delete the next runs that ended before a time, each one whole. Gives their keys."""
    if keys := tx.column(_prunable, before, after, count):
        _erase(tx, keys)
    else:
        tx.run(_prune_code, tx.now - _UNUSED_CODE_LIFE)
        actors.drop_expired(tx, before)
    return keys


@Statement
def _orphans(served: Strs) -> Any:
    of_manager = func.substr(table.c.route, 1, len(MANAGER_ROUTE)) == MANAGER_ROUTE
    found = (table.c.status.in_(ACTIVE), of_manager, table.c.route.not_in(served), table.c.owner.is_(None))
    return select(table.c.route, table.c.code).where(*found).distinct()


@Statement
def _move(route: Str, code: Bytes, new_home: Str) -> Any:
    found = (table.c.status.in_(ACTIVE), table.c.route == route, table.c.code == code, table.c.owner.is_(None))
    return update(table).where(*found).values(route=new_home)


def orphans(tx: Tx, served: list[str]) -> list[tuple[Any, ...]]:
    """The homes and code of the unfinished runs whose manager is gone."""
    return tx.all(_orphans, served)


def move(tx: Tx, route: str, code: bytes, new_home: str) -> None:
    tx.run(_move, route, code, new_home)
    tx.topics |= Topic.WORK


@Statement
def _ownerless(route: Str) -> Any:
    found = (table.c.status.in_(ACTIVE), table.c.route == route, table.c.owner.is_(None))
    return select(table.c.key, table.c.epoch).where(*found)


def block_route(tx: Tx, route: str, why: str) -> None:
    for key, epoch in tx.all(_ownerless, route):
        runs.block(tx, key, epoch, runs.Blockage(why))

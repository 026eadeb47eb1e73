"""A run's life in the store: its start, its owners and its end."""

from __future__ import annotations

import json
import queue
from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import case, func, literal, null, select, update

from actorflow._store.driver.sql import Bytes, Float, Insert, Int, Statement, Str, Strs, Tx, batched
from actorflow._store.queries import inbox, journal, queues
from actorflow._store.records import (
    ACTIVE,
    ENDED,
    FINGERPRINTS,
    QUARANTINED_AFTER,
    Activity,
    Ending,
    EventKind,
    NewRun,
    Program,
    RunRow,
    Topic,
    counts_text,
    new_key,
)
from actorflow._store.schema import code, log, runs
from actorflow.exceptions import StoreError

COLUMNS = [runs.c[name] for name in RunRow._fields]
# What changes whenever a run loses its owner.
UNOWNED: dict[str, Any] = {"owner": None, "epoch": runs.c.epoch + 1, "running": None}
# An unfinished child does, unless its undo steps have failed: that must stay in sight until a person has seen to it.
ENDS_WITH_ITS_PARENT = runs.c.status.concat("").not_in(ENDED) & runs.c.blame.is_(None)
_ANY_MAIL = 1 << 62


@Statement
def _by_id(id: Str) -> Any:
    return select(*COLUMNS).where(runs.c.id == id)


@Statement
def _locked(id: Str) -> Any:
    return select(*COLUMNS).where(runs.c.id == id).with_for_update(key_share=True)


def by_id(tx: Tx, workflow_id: str, lock: bool = False) -> RunRow | None:
    row = tx.one(_locked if lock else _by_id, workflow_id)
    return row and RunRow._make(row)


@Statement
def _save_program(insert: Insert, digest: Bytes, details: Str, data: Bytes, now: Float) -> Any:
    statement = insert(code).values(digest=digest, details=details, data=data, used_at=now)
    return statement.on_conflict_do_update(index_elements=["digest"], set_={"used_at": now})


@Statement
def _program(digest: Bytes) -> Any:
    return select(code.c.digest, code.c.details, code.c.data).where(code.c.digest == digest)


def save_program(tx: Tx, program: Program) -> None:
    tx.run(_save_program, *program, tx.now)


def program(tx: Tx, digest: bytes) -> Program | Exception:
    row = tx.one(_program, digest)
    return Program._make(row) if row else StoreError("the run's code is missing from the store")


@Statement
def _insert(
    insert: Insert,
    key: Int,
    id: Str,
    name: Str,
    route: Str,
    code: Bytes,
    fingerprint: Bytes,
    input: Bytes,
    owner: Str,
    metadata: Str,
    timeout: Float,
    queue: Str,
    queue_key: Str,
    priority: Int,
    parent: Int,
    definition: Str,
    unreached: Int,
    status: Str,
    wake_at: Float,
    tied: Int,
    created_at: Float,
    started_at: Float,
    waiting_for: Str,
) -> Any:
    values = {name: value for name, value in locals().items() if name != "insert"}
    values |= dict.fromkeys(("epoch", "generation", "mail", "crashes"), literal(0)) | {"seed": key}
    values["format"] = literal(FINGERPRINTS)
    source = select(*values.values()).where(key.is_not(None))  # SQLite needs a WHERE before ON CONFLICT.
    return insert(runs).from_select(list(values), source).on_conflict_do_nothing()


def _row(tx: Tx, run: NewRun) -> tuple[Any, ...]:
    queue = run.queue and run.queue.name
    wake_at = None if run.owner or queue else tx.now + run.delay
    state = ("RUNNING" if run.owner else "PENDING", wake_at, int(bool(queue or run.parent)))
    given = (*run[:6], journal.inline(run.input), *run[7:10], queue, *run[12:])
    return (
        *given,
        *state,
        tx.now,
        tx.now if run.owner else None,
        f"queue {queue}" if queue else "timer" if run.delay else None,
    )


@batched(rank=-2)
def start(tx: Tx, requests: list[NewRun]) -> list[float | RunRow | Exception]:
    """For each request: when its run was made, or else the run that already has its id."""
    plain = [run for run in requests if len(run.input) <= journal.INLINE_IN_RUN and not (run.queue or run.parent)]
    if any(not run.owner for run in requests):
        tx.topics |= Topic.WORK
    made = tx.each(_insert, [_row(tx, run) for run in plain], whole=len(plain) == len(requests))
    if made == len(requests):
        return [tx.now] * made
    done = {run.key for run in plain} if made == len(plain) else set()
    return [tx.now if run.key in done else _start_one(tx, run) for run in requests]


def _start_one(tx: Tx, run: NewRun) -> float | RunRow | Exception:
    if run.queue and queues.is_full(tx, run.queue) and not by_id(tx, run.id):
        return queue.Full(f"{run.queue.max_pending} workflows are already waiting, which is max_pending_workflows")
    if not tx.run(_insert, *_row(tx, run)):
        existing = by_id(tx, run.id)
        if existing is None:  # Another process drew the same key, or the run has just been deleted.
            tx.topics |= Topic.WORK
            again = _start_one(tx, run._replace(key=new_key(), owner=None))
            return by_id(tx, run.id) or again
        return existing.created_at if existing.key == run.key else existing
    if len(run.input) > journal.INLINE_IN_RUN:
        journal.put(tx, run.key, journal.INPUT, run.input)
    if run.queue:
        queues.declare(tx, run.queue)
        queues.enter(tx, run.queue.name, run.key, "", run.queue_key, run.priority, run.delay)
    if run.parent:
        inbox.watch(tx, run.key, run.parent)
    return tx.now


class Due(NamedTuple):
    claimable: bool
    woken: bool
    quarantined: int  # The deaths of the one that is nearest to being blocked.
    next_time: float | None


def _is_due(routes: Strs, now: Float) -> Any:
    return runs.c.route.in_(routes) & (runs.c.wake_at <= now)


def _is_suspect(routes: Strs, now: Float) -> Any:
    return _is_due(routes, now) & runs.c.owner.is_(None) & (runs.c.crashes >= QUARANTINED_AFTER)


@Statement
def _due(node: Str, routes: Strs, now: Float, horizon: Float) -> Any:
    due = select(runs.c.key).where(_is_due(routes, now))
    soon = (runs.c.route.in_(routes), runs.c.wake_at > now, runs.c.wake_at <= horizon)
    return select(
        due.where(runs.c.owner.is_(None), runs.c.crashes < QUARANTINED_AFTER).exists(),
        due.where(runs.c.owner.concat("") == node).exists(),  # An expression, to keep off the index of owners.
        select(func.max(runs.c.crashes)).where(_is_suspect(routes, now)).scalar_subquery(),
        select(func.min(runs.c.wake_at)).where(*soon).scalar_subquery(),
    )


def due(tx: Tx, node: str, routes: list[str], horizon: float) -> Due:
    claimable, woken, quarantined, next_time = tx.one(_due, node, routes, tx.now, tx.now + horizon)
    times = filter(None, (next_time, queues.next_time(tx)))
    return Due(bool(claimable), bool(woken), quarantined or 0, min(times, default=None))


def _claiming(candidates: Any, node: Str, now: Float) -> Any:
    values = {"owner": node, "epoch": runs.c.epoch + 1, "status": "RUNNING", "wake_at": None, "error": None}
    chosen = candidates.with_for_update(skip_locked=True, key_share=True).correlate(None)
    started_at = func.coalesce(runs.c.started_at, now)
    return update(runs).where(runs.c.key.in_(chosen)).values(started_at=started_at, **values).returning(*COLUMNS)


@Statement
def _claim(node: Str, routes: Strs, now: Float, count: Int) -> Any:
    found = (_is_due(routes, now), runs.c.owner.is_(None), runs.c.crashes < QUARANTINED_AFTER)
    return _claiming(select(runs.c.key).where(*found).limit(count), node, now)


@Statement
def _claim_suspect(node: Str, routes: Strs, now: Float) -> Any:
    first = select(runs.c.key).where(_is_suspect(routes, now)).order_by(runs.c.crashes.desc()).limit(1)
    return _claiming(first, node, now)


def _claimed(tx: Tx, rows: list[tuple[Any, ...]]) -> list[tuple[RunRow, bool]]:
    """Each run, and whether this is the first time that anyone runs it."""
    return [(row, row.started_at == tx.now) for row in sorted(map(RunRow._make, rows))]


def claim(tx: Tx, node: str, routes: list[str], count: int) -> list[tuple[RunRow, bool]]:
    return _claimed(tx, tx.all(_claim, node, routes, tx.now, count))


def claim_quarantined(tx: Tx, node: str, routes: list[str]) -> list[tuple[RunRow, bool]]:
    """The one nearest to being blocked, so that it is tried before any other could be the death of it."""
    return _claimed(tx, tx.all(_claim_suspect, node, routes, tx.now))


@Statement
def _keep_waiting(routes: Strs, now: Float, why: Str) -> Any:
    untold = func.coalesce(runs.c.waiting_for, "") != why
    return update(runs).where(_is_suspect(routes, now), untold).values(waiting_for=why)


def keep_quarantined_waiting(tx: Tx, routes: list[str], why: str) -> None:
    tx.run(_keep_waiting, routes, tx.now, why)


@Statement
def _reset_crashes(key: Int, epoch: Int) -> Any:
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(crashes=0)


@batched(rank=1)
def reset_crashes(tx: Tx, rows: list[tuple[int, int]]) -> list[None]:
    """Clear the counts of runs that have got past what they were doing when their last owner crashed."""
    tx.each(_reset_crashes, rows, whole=True)
    return [None] * len(rows)


@Statement
def _set_unreached(key: Int, epoch: Int, unreached: Int) -> Any:
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(unreached=unreached)


def set_unreached(tx: Tx, key: int, epoch: int, unreached: int | None) -> bool:
    """False if the run has another owner by now."""
    return bool(tx.run(_set_unreached, key, epoch, unreached))


def _is_untried(node: Str, routes: Strs) -> Any:
    untried = func.replace(runs.c.tried, node, "") == runs.c.tried
    return (runs.c.status == "BLOCKED") & runs.c.route.concat("").in_(routes) & untried


@Statement
def _any_untried(node: Str, routes: Strs) -> Any:
    return select(runs.c.key).where(_is_untried(node, routes)).limit(1)


@Statement
def _claim_untried(node: Str, routes: Strs, now: Float, count: Int) -> Any:
    return _claiming(select(runs.c.key).where(_is_untried(node, routes)).limit(count), node, now)


def any_untried(tx: Tx, node: str, routes: list[str]) -> bool:
    """Whether there are blocked runs that this node's code might fit."""
    return tx.one(_any_untried, node, routes) is not None


def claim_untried(tx: Tx, node: str, routes: list[str], count: int) -> list[tuple[RunRow, bool]]:
    return _claimed(tx, tx.all(_claim_untried, node, routes, tx.now, count))


@Statement
def _take_pokes(node: Str, routes: Strs) -> Any:
    woken = (runs.c.route.in_(routes), runs.c.wake_at.is_not(None), runs.c.owner.concat("") == node)
    return update(runs).where(*woken).values(wake_at=None).returning(runs.c.key)


def take_wakeups(tx: Tx, node: str, routes: list[str]) -> None:
    tx.woken += tx.column(_take_pokes, node, routes)


@Statement
def _owned_by(node: Str) -> Any:
    return select(runs.c.key, runs.c.epoch).where(runs.c.owner == node)


def owned_by(tx: Tx, node: str) -> dict[int, int]:
    return dict(tx.all(_owned_by, node))


@Statement
def _show(key: Int, epoch: Int, waiting_for: Str, running: Str, unread: Str, undo_pending: Int) -> Any:
    values = {"waiting_for": waiting_for, "running": running, "unread": unread, "undo_pending": undo_pending}
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(values)


@batched(rank=1)
def show(tx: Tx, rows: list[tuple[int, int, Activity]]) -> list[None]:
    """Say what runs are waiting for, and which of their steps are running."""
    tx.each(_show, [(key, epoch, *activity) for key, epoch, activity in rows], whole=True)
    return [None] * len(rows)


class Release(NamedTuple):
    key: int
    epoch: int
    mail: int = -1  # The run's count of mail when its owner last looked.
    wake_at: float | None = None
    waiting_for: str | None = None
    unread: str | None = None
    undo_pending: int | None = None  # None if the owner never loaded it.
    keeps_crashes: int = 0  # 1 if it has not got past what it was doing at the last crash.


@Statement
def _release(
    key: Int,
    epoch: Int,
    mail: Int,
    wake_at: Float,
    waiting_for: Str,
    unread: Str,
    undo_pending: Int,
    keeps_crashes: Int,
    now: Float,
) -> Any:
    values = {
        "wake_at": case((runs.c.mail != mail, now), else_=wake_at),  # Something came that its owner has not read.
        "waiting_for": waiting_for,
        "unread": unread,
        "undo_pending": func.coalesce(undo_pending, runs.c.undo_pending),
        "tried": None,
        "crashes": runs.c.crashes * keeps_crashes,
    }
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(UNOWNED | values)


@batched(rank=2)
def release(tx: Tx, rows: list[Release]) -> list[None]:
    """Give runs up until they have mail, or until a time."""
    tx.each(_release, [(*row, tx.now) for row in rows], whole=True)
    tx.topics |= Topic.WORK
    return [None] * len(rows)


@Statement
def _end(
    key: Int,
    epoch: Int,
    status: Str,
    error: Str,
    blame: Str,
    result: Bytes,
    unread: Str,
    mail: Int,
    tied: Int,
    now: Float,
) -> Any:
    values = {"status": status, "error": error, "blame": blame, "result": result, "unread": unread, "ended_at": now}
    values |= dict.fromkeys(("wake_at", "waiting_for", "tried", "undo_pending"), null())
    found = (runs.c.key == key, runs.c.epoch == epoch, runs.c.mail <= mail, runs.c.tied <= tied)
    return update(runs).where(*found).values(UNOWNED | values)


def _end_values(tx: Tx, ending: Ending, tied: int) -> tuple[Any, ...]:
    outcome = ending.status, ending.error, ending.blame, journal.inline(ending.result), ending.unread
    return ending.key, ending.epoch, *outcome, ending.mail, tied, tx.now


@batched(rank=2)
def end(tx: Tx, endings: list[Ending]) -> list[Ending | None]:
    """Each ending with all the run's unread messages counted, or None if it is not the run's."""
    tx.topics |= Topic.RUNS
    rows = [_end_values(tx, ending, 0) for ending in endings if len(ending.result) <= journal.INLINE_IN_RUN]
    if tx.each(_end, rows, whole=len(rows) == len(endings)) == len(endings):
        return list(endings)
    return [end_one(tx, ending) for ending in endings]


@Statement
def _ended_by(key: Int, epoch: Int, status: Str) -> Any:
    return select(runs.c.unread).where(runs.c.key == key, runs.c.epoch == epoch + 1, runs.c.status == status)


@Statement
def _set_unread(key: Int, unread: Str) -> Any:
    return update(runs).where(runs.c.key == key).values(unread=unread)


@Statement
def _live_children(key: Int) -> Any:
    return select(runs.c.key, runs.c.epoch).where(runs.c.parent == key, ENDS_WITH_ITS_PARENT)


def end_one(tx: Tx, ending: Ending) -> Ending | None:
    key = ending.key
    if not tx.run(_end, *_end_values(tx, ending._replace(mail=_ANY_MAIL), 1)):
        repeated = ending.status != "CANCELED" and tx.one(_ended_by, key, ending.epoch, ending.status)
        return ending._replace(unread=repeated[0]) if repeated else None
    if journal.inline(ending.result) is None:
        journal.put(tx, key, journal.RESULT, ending.result)
    if later := inbox.count_messages(tx, key, ending.last_message):  # No more can come, now that the row is locked.
        ending = ending._replace(unread=counts_text(later + Counter(json.loads(ending.unread or "{}"))))
        tx.run(_set_unread, key, ending.unread)
    queues.leave_all(tx, key)
    inbox.tell_watchers(tx, key)
    tx.topics |= Topic.RUNS
    for child in tx.all(_live_children, key):
        tx.defer(_end_children, child)
    return ending


def _end_children(tx: Tx, children: list[tuple[int, int]]) -> None:
    for key, epoch in children:
        stop(tx, key, epoch, "its parent ended")


@Statement
def _known_messages(key: Int) -> Any:
    told = (log.c.run == key, log.c.generation == runs.c.generation, log.c.kind == EventKind.MESSAGE)
    last = select(func.coalesce(func.max(log.c.origin), 0)).where(*told).scalar_subquery()
    return select(runs.c.unread, last).where(runs.c.key == key)


def stop(tx: Tx, key: int, epoch: int, why: str) -> None:
    """End a run from outside, without any clean-up. Its owner, if it has one, is told."""
    unread, last_message = tx.one(_known_messages, key) or (None, 0)
    end_one(tx, Ending(key, epoch, "CANCELED", why, None, b"", unread, last_message))
    tx.topics |= Topic.OWNERS


class Blockage(NamedTuple):
    """Why a run cannot go on."""

    error: str
    tried: str | None = None
    blame: str | None = None
    mismatch: str | None = None
    undo_pending: int | None = None  # None where a replay did not get far enough to know.


@Statement
def _block(key: Int, epoch: Int, error: Str, tried: Str, blame: Str, mismatch: Str, undo_pending: Int) -> Any:
    values: dict[str, Any] = {"status": "BLOCKED", "error": error, "tried": tried, "blame": blame, "mismatch": mismatch}
    values |= {"wake_at": None, "waiting_for": None, "undo_pending": func.coalesce(undo_pending, runs.c.undo_pending)}
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(UNOWNED | values)


def block(tx: Tx, key: int, epoch: int, blockage: Blockage) -> None:
    if tx.run(_block, key, epoch, *blockage):
        queues.leave_all(tx, key, but_its_own=True)
        tx.topics |= Topic.RUNS


@Statement
def _unfinished(route: Str) -> Any:
    return select(runs.c.key).where(runs.c.status.in_(ACTIVE), runs.c.route.concat("") == route).limit(1)


def has_work(tx: Tx, route: str) -> bool:
    return tx.one(_unfinished, route) is not None

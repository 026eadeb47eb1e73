"""What people and programs do to a run from outside: cancel, resume, fork and delete it. Also its own restart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import case, delete, func, select, update

from actorflow._store import actors, journal, mail, queues, runs, schema
from actorflow._store.records import ACTIVE, ENDED, MANAGER_HOME, Fact, Kind, NewRun, RunRow, Topic, new_key
from actorflow._store.sql import Bytes, Float, Int, Ints, Statement, Str, Strs, Tx
from actorflow.exceptions import WorkflowConflictError, WorkflowStillActiveError

table = schema.runs
UNDONE = '"undone"'  # In place of the facts to blame: undo steps have run, so there is no going on.
EFFECTS = ("<publish>", "<emit>")
_UNUSED_CODE_LIFE = 3600


def cancel(tx: Tx, workflow_id: str, kill: bool) -> Exception | None:
    if not (row := runs.by_id(tx, workflow_id, lock=True)):
        return mail.not_found(workflow_id)
    if row.status == "RUNNING" and not kill:
        mail.send(tx, workflow_id, "cancel", "", b"", Kind.CANCEL)
    elif row.status not in ENDED:  # It has not begun or cannot be replayed, so it has no clean-up to run.
        runs.stop(tx, row.key, row.epoch, "it was killed" if kill else "it was cancelled")
    return None


@Statement
def _live_child(parent: Int, id: Str) -> Any:
    return select(table.c.key).where(table.c.id == id, table.c.parent == parent, runs.ENDS_WITH_ITS_PARENT)


def live_child(tx: Tx, parent: int, workflow_id: str) -> int | None:
    return next(iter(tx.column(_live_child, parent, workflow_id)), None)


class Revival(NamedTuple):
    """Where a run should go on, and perhaps with what new code. `row` is the run as the caller saw it."""

    row: RunRow
    home: str
    code: bytes
    input: bytes | None = None
    retry_failed: bool = False


@Statement
def _revive(key: Int, home: Str, code: Bytes, status: Str, generation: Int, wake_at: Float, resumed_at: Float) -> Any:
    values = {"home": home, "code": code, "status": status, "generation": generation, "wake_at": wake_at}
    cleared = dict.fromkeys(("error", "blame", "tried", "ended_at", "result"))
    return (
        update(table)
        .where(table.c.key == key)
        .values(runs.UNOWNED | cleared | values)
        .values(
            deaths=0, streak=0, resumed_at=resumed_at, passed=case((table.c.generation == generation, table.c.passed))
        )
    )


@Statement
def _rest(key: Int) -> Any:
    c = table.c
    return select(c.blame, c.queue, c.queue_key, c.priority, c.wake_at, c.input).where(c.key == key)


@Statement
def _set_input(key: Int, input: Bytes, seed: Int) -> Any:
    return update(table).where(table.c.key == key).values(input=input, seed=seed)


def _replace_input(tx: Tx, key: int, given: bytes, seed: int) -> None:
    tx.run(_set_input, key, journal.inline(given), seed)
    if journal.inline(given) is None:
        journal.put(tx, key, journal.INPUT, given)


def _reusable(facts: Sequence[Fact], blamed: Sequence[int], retry_failed: bool) -> list[Fact]:
    """What a new generation may use again: this one's facts, then the spares that it did not get to."""
    kept: dict[object, Fact] = {}
    # That a step was begun matters only while it has no outcome: one that may run at most once must not run again.
    for fact in sorted(facts, key=lambda fact: (fact.kind == Kind.BEGIN, fact.position < 0)):
        kept.setdefault(fact.origin if fact.kind == Kind.MESSAGE else (fact.name, fact.fingerprint, fact.repeat), fact)
    failures = {fact.position for fact in facts if fact.kind == Kind.ERROR or fact.name == "<timeout>"}
    dropped = failures if retry_failed else set(blamed)
    return [fact for fact in kept.values() if fact.kind != Kind.CANCEL and fact.position not in dropped]


def resume(tx: Tx, revival: Revival) -> Exception | None:
    """Does nothing if the run has changed hands since the caller saw it, so that two resumes make one."""
    row = runs.by_id(tx, revival.row.id, lock=True)
    if row is None:
        return mail.not_found(revival.row.id)
    if (row.key, row.epoch) != (revival.row.key, revival.row.epoch):
        return None
    blame, queue, queue_key, priority, wake_at, _ = tx.one(_rest, row.key)
    if blame == UNDONE:
        return WorkflowConflictError(row.id, "has run its undo steps, so it cannot go on; start it under a new id")
    status, generation, resumed_at = "RUNNING", row.generation, row.resumed_at
    if row.status in ENDED:
        generation, resumed_at = generation + 1, tx.now
        facts = journal.facts_of(tx, [row.key], payloads_too=False)[row.key]
        spares = _reusable(facts, json.loads(blame or "[]"), revival.retry_failed)
        journal.keep_as_spares(tx, (row.key, row.generation), (row.key, generation), spares)
        mail.withdraw_cancel(tx, row.key)
        if queue:
            status, wake_at = "PENDING", None
            queues.enter(tx, queue, row.key, "", queue_key, priority)
    if row.status == "PENDING":
        status = row.status
    elif status == "RUNNING":
        wake_at = tx.now
    tx.run(_revive, row.key, revival.home, revival.code, status, generation, wake_at, resumed_at)
    if revival.input is not None:
        _replace_input(tx, row.key, revival.input, row.seed)
    tx.topics |= Topic.WORK
    return None


def start_over(tx: Tx, revival: Revival) -> Exception | None:
    """Empty the history and go on with the revival's input. Of two callers who saw the same run, one is refused."""
    row = runs.by_id(tx, revival.row.id, lock=True)
    if row is None or row.key != revival.row.key:
        return mail.not_found(revival.row.id)
    if row.generation != revival.row.generation:
        repeated = journal.get(tx, row.key, journal.INPUT, tx.one(_rest, row.key)[-1]) == revival.input
        return None if repeated else WorkflowStillActiveError(row.id, "has just been started again by someone else")
    if row.status not in ENDED:
        runs.stop(tx, row.key, row.epoch, "it was started again")
    for part in (schema.log, schema.payloads):
        tx.run(_CLEAR[part], [row.key])
    return resume(tx, revival._replace(row=runs.by_id(tx, row.id) or row))


@Statement
def _inherit(key: Int, seed: Int, started_at: Float, now: Float) -> Any:
    return update(table).where(table.c.key == key).values(seed=seed, started_at=started_at, resumed_at=now)


@Statement
def _renumber_messages(key: Int) -> Any:
    log = schema.log
    return update(log).where(log.c.run == key, log.c.kind == Kind.MESSAGE).values(origin=log.c.position)


def steps_among(facts: Sequence[Fact]) -> list[Fact]:
    """Publishing and emitting are recorded like steps, under names in angle brackets, but are not shown as steps."""
    return [fact for fact in facts if fact.position > 0 and fact.kind <= Kind.ERROR and fact.name not in EFFECTS]


def fork(tx: Tx, row: RunRow, key: int, new_id: str, home: str, from_step: int) -> Exception | None:
    facts = [fact for fact in journal.facts_of(tx, [row.key], payloads_too=False)[row.key] if fact.position > 0]
    steps = steps_among(facts)
    if from_step > len(steps):
        return ValueError(f"from_step is {from_step}, but workflow {row.id!r} has recorded {len(steps)} steps")
    if existing := runs.by_id(tx, new_id):
        return None if existing.key == key else WorkflowConflictError(new_id, "already exists")
    _, queue, queue_key, priority, _, given = tx.one(_rest, row.key)
    fields = (row.name, home, row.code, row.fingerprint, given or b"", None, row.metadata, row.timeout)
    limits = queues.limits_of(tx, queue) if queue else None
    tx.solitary = False
    runs.start.function(tx, [NewRun(key, new_id, *fields, queue=limits, queue_key=queue_key, priority=priority)])
    tx.run(_set_input, key, given, row.seed)
    tx.run(_inherit, key, row.seed, row.started_at, tx.now)
    before = facts[: steps[from_step].position - 1] if from_step < len(steps) else facts
    spares = [fact for fact in _reusable(before, (), False) if fact.name not in EFFECTS and fact.kind != Kind.BEGIN]
    journal.keep_as_spares(tx, (row.key, row.generation), (key, 0), spares)
    tx.run(_renumber_messages, key)  # They were never in the new run's inbox.
    return None


def _clearing(part: Any) -> Statement:
    def build(keys: Ints) -> Any:
        return delete(part).where(part.c.run.in_(keys))

    return Statement(build)


_CLEAR = {part: _clearing(part) for part in schema.OF_A_RUN}


@Statement
def _begin_again(key: Int, epoch: Int, now: Float) -> Any:
    values = {"generation": table.c.generation + 1, "wake_at": now, "deaths": 0}
    cleared = dict.fromkeys(("started_at", "resumed_at", "waiting_for", "tried", "streak", "passed"))
    return update(table).where(table.c.key == key, table.c.epoch == epoch).values(runs.UNOWNED | cleared | values)


def restart(tx: Tx, key: int, epoch: int, given: bytes, received: Sequence[int]) -> None:
    """Empty the history. Messages that were not received stay in the inbox."""
    if tx.run(_begin_again, key, epoch, tx.now):
        for part in (schema.log, schema.payloads, schema.commits):
            tx.run(_CLEAR[part], [key])
        mail.spend(tx, key, received)
        queues.leave_all(tx, key, but_its_own=True)
        _replace_input(tx, key, given, new_key())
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
    tx.topics |= Topic.NEWS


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
    of_manager = func.substr(table.c.home, 1, len(MANAGER_HOME)) == MANAGER_HOME
    found = (table.c.status.in_(ACTIVE), of_manager, table.c.home.not_in(served), table.c.owner.is_(None))
    return select(table.c.home, table.c.code).where(*found).distinct()


@Statement
def _move(home: Str, code: Bytes, new_home: Str) -> Any:
    found = (table.c.status.in_(ACTIVE), table.c.home == home, table.c.code == code, table.c.owner.is_(None))
    return update(table).where(*found).values(home=new_home)


def orphans(tx: Tx, served: list[str]) -> list[tuple[Any, ...]]:
    """The homes and code of the unfinished runs whose manager is gone."""
    return tx.all(_orphans, served)


def move(tx: Tx, home: str, code: bytes, new_home: str) -> None:
    tx.run(_move, home, code, new_home)
    tx.topics |= Topic.WORK


@Statement
def _ownerless(home: Str) -> Any:
    found = (table.c.status.in_(ACTIVE), table.c.home == home, table.c.owner.is_(None))
    return select(table.c.key, table.c.epoch).where(*found)


def block_home(tx: Tx, home: str, why: str) -> None:
    for key, epoch in tx.all(_ownerless, home):
        runs.block(tx, key, epoch, why, None)

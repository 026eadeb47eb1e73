"""Carrying a stored run on: resuming it, forking it and starting it over. The caller has decided what is kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, select, update

from actorflow._store import details, schema
from actorflow._store.details import Mismatch, Recovery, Summary
from actorflow._store.driver.sql import Bytes, Float, Int, Statement, Str, Strs, Tx
from actorflow._store.queries import control, inbox, journal, queues, runs
from actorflow._store.records import ENDED, Event, EventKind, NewRun, RunRow, Topic
from actorflow.exceptions import WorkflowConflictError, WorkflowStillActiveError

table = schema.runs


class Past(NamedTuple):
    """All that is known of what a run has done, but for its values."""

    row: RunRow
    facts: list[Event]  # Of its present generation, with the carried-over ones first.
    steps: list[Event]  # Of all generations, as `Run.steps` lists them.
    summary: Summary
    recovery: Recovery
    mismatch: Mismatch


class Plan(NamedTuple):
    """How a new generation begins."""

    carried: Sequence[Event] = ()  # Each has the position that it is copied from, and the rest as it is to be.
    recovery: Recovery = Recovery()
    withdrawn: Sequence[str] = ()  # The keys of the values that were published after the failure.


class Redefinition(NamedTuple):
    """What a graph or a child now is, when it is given again."""

    name: str
    fingerprint: bytes
    definition: str


class Revival(NamedTuple):
    """Where a run should go on, and perhaps with what new code. `row` is the run as the caller saw it."""

    row: RunRow
    route: str
    code: bytes
    input: bytes | None = None
    plan: Plan | None = None  # None to go on with the present generation.
    edited: Redefinition | None = None


class _Rest(NamedTuple):
    blame: str | None
    recovery: str | None
    mismatch: str | None
    queue: str | None
    queue_key: str | None
    priority: int
    wake_at: float | None
    input: bytes | None


@Statement
def _rest(key: Int) -> Any:
    return select(*(table.c[name] for name in _Rest._fields)).where(table.c.key == key)


def past(tx: Tx, row: RunRow) -> Past | Exception:
    if not (found := tx.one(_rest, row.key)):
        return inbox.not_found(row.id)
    rest, generations = _Rest._make(found), journal.generations(tx, row.key)
    summary, recovery = Summary.load(rest.blame), Recovery.load(rest.recovery)
    return Past(
        row,
        generations.get(row.generation, []),
        journal.steps_of(generations),
        summary,
        recovery,
        Mismatch.load(rest.mismatch),
    )


def run_with_id(tx: Tx, workflow_id: str) -> RunRow | None:
    return runs.by_id(tx, workflow_id)


@Statement
def _parent(key: Int) -> Any:
    child = table.alias("child")
    return select(*runs.COLUMNS).where(
        table.c.key == select(child.c.parent).where(child.c.key == key).scalar_subquery()
    )


def parent_of(tx: Tx, key: int) -> RunRow | None:
    row = tx.one(_parent, key)
    return row and RunRow._make(row)


@Statement
def _redefine(key: Int, name: Str, fingerprint: Bytes, definition: Str) -> Any:
    return update(table).where(table.c.key == key).values(name=name, fingerprint=fingerprint, definition=definition)


@Statement
def _revive(key: Int, route: Str, code: Bytes, status: Str, wake_at: Float) -> Any:
    values = {"route": route, "code": code, "status": status, "wake_at": wake_at, "crashes": 0}
    cleared = dict.fromkeys(("error", "blame", "tried", "ended_at", "result", "mismatch"))
    return update(table).where(table.c.key == key).values(runs.UNOWNED | cleared | values)


@Statement
def _begin_generation(key: Int, generation: Int, recovery: Str, now: Float) -> Any:
    return (
        update(table)
        .where(table.c.key == key)
        .values(generation=generation, recovery=recovery, resumed_at=now, unreached=0)
    )


@Statement
def _withdraw(run: Int, names: Strs) -> Any:
    return delete(schema.published).where(schema.published.c.run == run, schema.published.c.name.in_(names))


def _follow(tx: Tx, plan: Plan, source: RunRow, key: int, generation: int, epoch: int) -> None:
    journal.carry_over(tx, (source.key, source.generation), (key, generation), plan.carried)
    tx.run(_begin_generation, key, generation, details.dump(plan.recovery._replace(epoch=epoch)), tx.now)


def resume(tx: Tx, revival: Revival) -> Exception | None:
    """Does nothing if the run has changed since the caller saw it, so that two resumes make one."""
    row = runs.by_id(tx, revival.row.id, lock=True)
    if row is None:
        return inbox.not_found(revival.row.id)
    if (row.key, row.epoch) != (revival.row.key, revival.row.epoch):
        return None
    rest = _Rest._make(tx.one(_rest, row.key))
    status, wake_at = ("PENDING", rest.wake_at) if row.status == "PENDING" else ("RUNNING", tx.now)
    if revival.plan is not None:
        _follow(tx, revival.plan, row, row.key, row.generation + 1, row.epoch + 1)
        tx.run(_withdraw, row.key, list(revival.plan.withdrawn))
    if row.status in ENDED:
        inbox.withdraw_cancel(tx, row.key)
        if rest.queue:
            status, wake_at = "PENDING", None
            queues.enter(tx, rest.queue, row.key, "", rest.queue_key, rest.priority)
    tx.run(_revive, row.key, revival.route, revival.code, status, wake_at)
    if revival.input is not None:
        control.replace_input(tx, row.key, revival.input, row.seed)
    if revival.edited:
        tx.run(_redefine, row.key, *revival.edited)
    tx.topics |= Topic.WORK | Topic.OWNERS if row.owner else Topic.WORK
    return None


def start_over(tx: Tx, revival: Revival) -> Exception | None:
    """Empty the history and go on with the revival's input. Of two callers who saw the same run, one is refused."""
    row = runs.by_id(tx, revival.row.id, lock=True)
    if row is None or row.key != revival.row.key:
        return inbox.not_found(revival.row.id)
    if row.generation != revival.row.generation:
        stored = journal.get(tx, row.key, journal.INPUT, _Rest._make(tx.one(_rest, row.key)).input)
        if stored == revival.input:
            return None
        return WorkflowStillActiveError(row.id, "has just been started again by someone else")
    if row.status not in ENDED:
        runs.stop(tx, row.key, row.epoch, "it was started again")
    control.clear(tx, row.key, schema.log, schema.payloads)
    return resume(tx, revival._replace(row=runs.by_id(tx, row.id) or row, plan=Plan()))


@Statement
def _inherit(key: Int, input: Bytes, seed: Int, started_at: Float, format: Int) -> Any:
    return update(table).where(table.c.key == key).values(input=input, seed=seed, started_at=started_at, format=format)


@Statement
def _renumber_messages(key: Int) -> Any:
    log = schema.log
    return update(log).where(log.c.run == key, log.c.kind == EventKind.MESSAGE).values(origin=log.c.position)


def fork(tx: Tx, revival: Revival, key: int, new_id: str) -> Exception | None:
    """Make a new run that begins as the revival's plan says."""
    row = revival.row
    if existing := runs.by_id(tx, new_id):
        return None if existing.key == key else WorkflowConflictError(new_id, "already exists")
    if (source := runs.by_id(tx, row.id, lock=True)) is None or source.key != row.key:
        return inbox.not_found(row.id)
    if source.seed != row.seed:
        return WorkflowConflictError(row.id, "has just restarted, so its steps are gone")
    rest = _Rest._make(tx.one(_rest, row.key))
    run = NewRun(key, new_id, row.name, revival.route, revival.code, row.fingerprint, rest.input or b"")
    run = run._replace(metadata=row.metadata, timeout=row.timeout, definition=row.definition)
    if rest.queue:
        run = run._replace(queue=queues.limits_of(tx, rest.queue), queue_key=rest.queue_key, priority=rest.priority)
    tx.solitary = False
    runs.start.function(tx, [run])
    tx.run(_inherit, key, rest.input, row.seed, row.started_at, row.format)
    _follow(tx, revival.plan or Plan(), row, key, 0, 0)
    tx.run(_renumber_messages, key)  # They were never in the new run's inbox.
    return None

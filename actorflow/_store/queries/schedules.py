"""How far each cron schedule has got."""

from __future__ import annotations

from typing import Any

from sqlalchemy import case, select, update

from actorflow._store import schema
from actorflow._store.driver.sql import Float, Insert, Int, Statement, Str, Tx
from actorflow._store.queries import runs
from actorflow._store.records import ENDED, NewRun
from actorflow._store.schema import schedules


@Statement
def _register(insert: Insert, name: Str, cron: Str, timezone: Str, now: Float) -> Any:
    unchanged = (schedules.c.cron == cron) & (schedules.c.timezone == timezone)
    values = {"cron": cron, "timezone": timezone, "last_due": case((unchanged, schedules.c.last_due), else_=now)}
    statement = insert(schedules).values(name=name, cron=cron, timezone=timezone, last_due=now)
    return statement.on_conflict_do_update(index_elements=["name"], set_=values).returning(schedules.c.last_due)


def register(tx: Tx, name: str, cron: str, timezone: str) -> float:
    """The time up to which a schedule is done. A new or changed one begins now."""
    return float(tx.one(_register, name, cron, timezone, tx.now)[0])


@Statement
def _lock(name: Str) -> Any:
    return select(schedules.c.last_due, schedules.c.last_run).where(schedules.c.name == name).with_for_update()


@Statement
def _is_unfinished(key: Int) -> Any:
    return select(schema.runs.c.key).where(schema.runs.c.key == key, schema.runs.c.status.concat("").not_in(ENDED))


@Statement
def _advance(name: Str, due: Float, run: Int) -> Any:
    return update(schedules).where(schedules.c.name == name).values(last_due=due, last_run=run)


def fire(tx: Tx, run: NewRun, due: float) -> bool:
    """Start the run for a due time, unless another node has. False if the previous run has yet to end."""
    last_due, last_run = tx.one(_lock, run.name)
    if last_due < due:
        if tx.one(_is_unfinished, last_run):
            return False
        tx.run(_advance, run.name, due, run.key)
        runs.start.function(tx, [run])
    return True

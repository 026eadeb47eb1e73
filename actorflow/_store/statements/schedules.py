"""Statements on cron schedules."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    case,
    select,
    update,
)

from actorflow._store.records import RunRow
from actorflow._store.schema import (
    runs,
    schedules,
)
from actorflow._store.statements._runs import IS_UNFINISHED, RUN_COLUMNS
from actorflow._store.statements._types import (
    Count,
    Float,
    Insert,
    Int,
    Maybe,
    One,
    Str,
    columns,
)


class Progress(NamedTuple):
    last_due: float
    last_run: int | None


def register(insert: Insert, name: Str, cron: Str, timezone: Str, now: Float) -> One[float]:
    unchanged = (schedules.c.cron == cron) & (schedules.c.timezone == timezone)
    values = {"cron": cron, "timezone": timezone, "last_due": case((unchanged, schedules.c.last_due), else_=now)}
    statement = insert(schedules).values(name=name, cron=cron, timezone=timezone, last_due=now)
    return statement.on_conflict_do_update(index_elements=["name"], set_=values).returning(schedules.c.last_due)


def lock(name: Str) -> One[Progress]:
    return select(*columns(schedules, Progress)).where(schedules.c.name == name).with_for_update()


def unfinished(key: Int | None) -> Maybe[RunRow]:
    return select(*RUN_COLUMNS).where(runs.c.key == key, IS_UNFINISHED)


def advance(name: Str, due: Float, run: Int) -> Count:
    return update(schedules).where(schedules.c.name == name).values(last_due=due, last_run=run)

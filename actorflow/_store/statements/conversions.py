"""Statements that give a run that a client started its code and its workflow's options."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import func, select, update

from actorflow._store.schema import runs
from actorflow._store.statements._runs import UNOWNED
from actorflow._store.statements._types import Bytes, Count, Float, Int, Many, Maybe, Str, columns


class QueuePlace(NamedTuple):
    created_at: float
    key: int
    queue_key: str | None
    priority: int


def convert(key: Int, epoch: Int, name: Str, code: Bytes, timeout: Float | None) -> Count:
    values = {"name": name, "code": code, "timeout": func.coalesce(runs.c.timeout, timeout)}
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(values)


def unqueued(key: Int, epoch: Int) -> Maybe[int]:
    return select(runs.c.key).where(runs.c.key == key, runs.c.epoch == epoch, runs.c.queue.is_(None))


def send_to_queue(route: Str, placeholder: Bytes, queue: Str, waiting_for: Str, now: Float) -> Many[QueuePlace]:
    """Makes pending again all of a route's runs that are owned or due, and have neither code nor a queue."""
    values = {"status": "PENDING", "queue": queue, "waiting_for": waiting_for, "has_dependents": 1}
    cleared = dict.fromkeys(("wake_at", "started_at"))
    has_come = runs.c.owner.is_not(None) | ((runs.c.route == route) & (runs.c.wake_at <= now))
    sent = update(runs).where(has_come, runs.c.code == placeholder, runs.c.queue.is_(None))
    return sent.values(UNOWNED | cleared | values).returning(*columns(runs, QueuePlace))

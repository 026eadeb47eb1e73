"""Statements that give a run that a client started its code and its workflow's options."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import func, update

from actorflow._store.schema import runs
from actorflow._store.statements._runs import UNOWNED
from actorflow._store.statements._types import Bytes, Count, Float, Int, Maybe, Str


class QueuePlace(NamedTuple):
    queue_key: str | None
    priority: int


def convert(key: Int, epoch: Int, name: Str, code: Bytes, timeout: Float | None) -> Count:
    values = {"name": name, "code": code, "timeout": func.coalesce(runs.c.timeout, timeout)}
    return update(runs).where(runs.c.key == key, runs.c.epoch == epoch).values(values)


def send_to_queue(key: Int, queue: Str, waiting_for: Str) -> Maybe[QueuePlace]:
    """Makes a run pending again, unless it has come through a queue already."""
    values = {"status": "PENDING", "queue": queue, "waiting_for": waiting_for, "has_dependents": 1}
    cleared = dict.fromkeys(("wake_at", "started_at"))
    unqueued = update(runs).where(runs.c.key == key, runs.c.queue.is_(None))
    return unqueued.values(UNOWNED | cleared | values).returning(runs.c.queue_key, runs.c.priority)

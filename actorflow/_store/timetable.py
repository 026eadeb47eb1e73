"""When time alone will next give a node something to do."""

from __future__ import annotations

from typing import Any

from sqlalchemy import func, select

from actorflow._store import queues
from actorflow._store.schema import actor_calls, runs
from actorflow._store.sql import Statement, Strs, Tx


@Statement
def _earliest(homes: Strs, kinds: Strs) -> Any:
    return select(
        select(func.min(runs.c.wake_at)).where(runs.c.home.in_(homes)).scalar_subquery(),
        select(func.min(actor_calls.c.due_at)).where(actor_calls.c.kind.in_(kinds)).scalar_subquery(),
    )


def times(tx: Tx, homes: list[str], kinds: list[str]) -> list[float]:
    """For runs of these homes, durable actors of these kinds, and queues. They may have passed."""
    return [time for time in (*tx.one(_earliest, homes, kinds), queues.next_time(tx)) if time is not None]

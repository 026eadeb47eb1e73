"""When time alone will next give a node something to do."""

from __future__ import annotations

from typing import Any

from sqlalchemy import func, select

from actorflow._store.driver.sql import Statement, Strs, Tx
from actorflow._store.queries import queues
from actorflow._store.schema import actor_calls, runs


@Statement
def _earliest(routes: Strs, kinds: Strs) -> Any:
    return select(
        select(func.min(runs.c.wake_at)).where(runs.c.route.in_(routes)).scalar_subquery(),
        select(func.min(actor_calls.c.due_at)).where(actor_calls.c.kind.in_(kinds)).scalar_subquery(),
    )


def times(tx: Tx, routes: list[str], kinds: list[str]) -> list[float]:
    """For runs of these homes, durable actors of these kinds, and queues. They may have passed."""
    return [time for time in (*tx.one(_earliest, routes, kinds), queues.next_time(tx)) if time is not None]

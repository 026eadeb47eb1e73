"""Statements on when the next run or call is due."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    func,
    select,
)

from actorflow._store.schema import (
    actor_calls,
    runs,
)
from actorflow._store.statements._types import (
    One,
    Strs,
)


class Earliest(NamedTuple):
    run: float | None
    call: float | None


def earliest(routes: Strs, kinds: Strs) -> One[Earliest]:
    return select(
        select(func.min(runs.c.wake_at)).where(runs.c.route.in_(routes)).label("run"),
        select(func.min(actor_calls.c.due_at)).where(actor_calls.c.kind.in_(kinds)).label("call"),
    )

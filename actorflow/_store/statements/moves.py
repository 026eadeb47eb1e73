"""Statements that move unfinished runs to new code or another route."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    select,
    update,
)

from actorflow._store.records import (
    ACTIVE,
    RunRow,
)
from actorflow._store.schema import (
    runs,
)
from actorflow._store.statements._runs import ENDS_WITH_ITS_PARENT, IS_UNFINISHED, RUN_COLUMNS
from actorflow._store.statements._types import (
    Given,
    Int,
    Ints,
    Many,
    Maybe,
    Str,
    columns,
    unindexed,
)


class Destination(NamedTuple):
    """Where a run goes on, and the digest of its code there."""

    route: str
    code: bytes


class RunDestination(NamedTuple):
    key: int
    destination: Destination


def move(key: Int, to: Given[Destination]) -> Maybe[int]:
    """Gives the run's seed, or None if it has ended."""
    return update(runs).where(runs.c.key == key, IS_UNFINISHED).values(to._asdict()).returning(runs.c.seed)


def active_on_route(route: Str) -> Many[RunDestination]:
    found = (runs.c.status.in_(ACTIVE), unindexed(runs.c.route) == route)
    return select(runs.c.key, *columns(runs, Destination)).where(*found)


def destinations(keys: Ints) -> Many[RunDestination]:
    return select(runs.c.key, *columns(runs, Destination)).where(runs.c.key.in_(keys))


def unfinished_children(parents: Ints) -> Many[RunRow]:
    return select(*RUN_COLUMNS).where(runs.c.parent.in_(parents), ENDS_WITH_ITS_PARENT)

"""Statements on all that a run has published."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    select,
)

from actorflow._store.schema import (
    published,
)
from actorflow._store.statements._types import (
    Int,
    Many,
    columns,
)


class Publication(NamedTuple):
    name: str
    payload: bytes


def of_run(key: Int) -> Many[Publication]:
    return select(*columns(published, Publication)).where(published.c.run == key).order_by(published.c.name)

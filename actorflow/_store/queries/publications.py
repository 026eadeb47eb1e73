"""Reading all that a run has published and emitted."""

from __future__ import annotations

from typing import Any

from sqlalchemy import select

from actorflow._store.driver.sql import Int, Statement, Tx
from actorflow._store.queries import lookups
from actorflow._store.schema import published


@Statement
def _of_run(key: Int) -> Any:
    return select(published.c.name, published.c.payload).where(published.c.run == key).order_by(published.c.name)


def of_run(tx: Tx, key: int) -> list[tuple[str, bytes]]:
    """Each published name, with its value."""
    return tx.all(_of_run, key)


def emitted(tx: Tx, workflow_id: str, stream: str, offset: int) -> list[tuple[int, bytes]]:
    """A page of a stream's offsets and values. Empty at its end, or if the run has been deleted."""
    found = lookups.items(tx, workflow_id, stream, offset)
    return [] if isinstance(found, Exception) else [(place, payload) for place, payload, *_ in found[1]]

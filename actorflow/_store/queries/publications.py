"""Reading all that a run has published and emitted."""

from typing import NamedTuple

from actorflow._store.compiled import publications as sql
from actorflow._store.compiled.publications import Publication as Publication
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import lookups


class Emitted(NamedTuple):
    offset: int
    payload: bytes


def of_run(tx: Tx, key: int) -> list[Publication]:
    """Each published name, with its value."""
    return sql.of_run(tx, key)


def emitted(tx: Tx, workflow_id: str, stream: str, offset: int) -> list[Emitted]:
    """A page of a stream's offsets and values. Empty at its end, or if the run has been deleted."""
    page = lookups.items(tx, workflow_id, stream, offset)
    return [] if isinstance(page, Exception) else [Emitted(item.position, item.payload) for item in page.found]

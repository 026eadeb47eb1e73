"""Storing what a node makes of a run that a client started by name: its code, arguments and default options."""

from __future__ import annotations

from typing import NamedTuple

from actorflow._store.compiled import conversions as sql
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import control, queues
from actorflow._store.records import Limits, RunRow


class Conversion(NamedTuple):
    """`timeout` and `queue` are the workflow's own, which hold unless the client gave others."""

    name: str
    code: bytes
    input: bytes
    timeout: float | None
    queue: Limits | None


def convert(tx: Tx, row: RunRow, conversion: Conversion) -> bool:
    """Store a conversion. True if the run is still its owner's, and false if it must wait in a queue or was taken."""
    if conversion.queue and sql.unqueued(tx, row.key, row.epoch):
        _send_to_queue(tx, row, conversion.queue)
        return False
    if not sql.convert(tx, row.key, row.epoch, conversion.name, conversion.code, conversion.timeout):
        return False
    control.replace_input(tx, row.key, conversion.input, row.seed)
    return True


def _send_to_queue(tx: Tx, row: RunRow, queue: Limits) -> None:
    """Queue this run and all others like it, in the order of their starts, whichever nodes have claimed them.

    Each is converted once the queue has let it in.
    """
    queues.declare(tx, queue)
    queues.limits_of(tx, queue.name)  # For its lock.
    for place in sorted(sql.send_to_queue(tx, row.route, row.code, queue.name, f"queue {queue.name}", tx.now)):
        queues.enter(tx, queue.name, place.key, "", place.queue_key, place.priority)

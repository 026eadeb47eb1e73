"""When time alone will next give a node something to do."""

from actorflow._store.compiled import timetable as sql
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import queues


def times(tx: Tx, routes: list[str], kinds: list[str]) -> list[float]:
    """The earliest times for runs of these routes, durable actors of these kinds, and queues. They may have passed."""
    earliest = sql.earliest(tx, routes, kinds)
    return [time for time in (earliest.run, earliest.call, queues.next_time(tx)) if time is not None]

"""How far each cron schedule has got."""

from actorflow._store.compiled import schedules as sql
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import lookups, runs
from actorflow._store.records import NewRun, RunRow


def register(tx: Tx, name: str, cron: str, timezone: str) -> float:
    """Store a schedule, and give the time up to which it is done. A new or changed one begins now."""
    return float(sql.register(tx, name, cron, timezone, tx.now))


def fire(tx: Tx, run: NewRun, due: float) -> RunRow | None:
    """Start the run for a due time, unless another node has. Gives the previous run if that has yet to end."""
    progress = sql.lock(tx, run.name)
    if progress.last_due < due:
        if previous := sql.unfinished(tx, progress.last_run):
            return lookups.Coverage(tx).applied(previous)
        sql.advance(tx, run.name, due, run.key)
        runs.start.function(tx, [run])
    return None

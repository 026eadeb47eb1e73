"""One of the store's threads: its connection, and how it gets a batch of jobs committed."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from actorflow._store.driver.sql import Batched, Tx
from actorflow.exceptions import StoreError

if TYPE_CHECKING:
    from actorflow._store.driver.store import Store


_TURNS_AT_THE_LOCK = 72  # About a second in all.
Operation = Batched | Callable[..., Any]


class Request:
    __slots__ = ("arguments", "awaited", "done", "operation", "result", "withdrawn")

    def __init__(self, operation: Operation, arguments: Any, done: Callable[[Any], object] | None) -> None:
        self.operation, self.arguments, self.done = operation, arguments, done
        self.result: Any = None
        self.awaited = self.withdrawn = False


def _perform(tx: Tx, jobs: list[Request]) -> None:
    groups: dict[Batched, list[Request]] = {}
    plain: list[Request] = []
    for job in jobs:
        (groups.setdefault(job.operation, []) if isinstance(job.operation, Batched) else plain).append(job)
    tx.solitary = len(groups) + len(plain) == 1
    for operation in sorted(groups, key=lambda operation: operation.rank) if len(groups) > 1 else groups:
        if operation.rank > 0:
            _perform_plain(tx, plain)
        group = groups[operation]
        for job, result in zip(group, operation.function(tx, [job.arguments for job in group]), strict=True):
            job.result = result
    _perform_plain(tx, plain)
    tx.commit()


def _perform_plain(tx: Tx, jobs: list[Request]) -> None:
    for job in jobs:
        job.result = job.operation(tx, *job.arguments)  # type: ignore[operator]
    jobs.clear()


class Session:
    """One thread's connection."""

    def __init__(self, store: Store, writes: bool) -> None:
        self.store, self.database, self.writes = store, store.database, writes
        self._connection: Any = None
        self._cursor: Any = None
        self._present_until = 0.0

    def transact(self, jobs: list[Request]) -> list[tuple[Tx | None, list[Request]]]:
        store, pause, turns = self.store, 0.02, 0
        while True:
            try:
                tx = self._attempt([job for job in jobs if not job.withdrawn])
            except Exception as error:
                self._roll_back()
                for job in jobs:  # A caller may give up before the next attempt, and must not hear of this one.
                    job.result = None
                if self.database.is_contended(error) and (turns := turns + 1) < _TURNS_AT_THE_LOCK:
                    time.sleep(0.0001 * 1.1**turns)
                    continue
                if self.database.is_passing(error) and not store.closing.is_set():
                    if self.database.leases:  # After a failover, only a new connection finds the new primary.
                        self.disconnect()
                    store.note_trouble(self.database.explain(error))
                    store.closing.wait(pause)
                    pause = min(pause * 2, 0.5)
                    continue
                if len(jobs) > 1:  # Find the one at fault, so that it does not fail the others.
                    return [outcome for job in jobs for outcome in self.transact([job])]
                jobs[0].result = failure = StoreError(
                    f"the store at {self.database.name}: {self.database.explain(error)}"
                )
                failure.__cause__ = error
                return [(None, jobs)]
            if store.trouble and (self.writes or pause > 0.02):
                store.note_trouble(None)
            return [(tx, jobs)]

    def _attempt(self, jobs: list[Request]) -> Tx:
        database = self.database
        if time.monotonic() > self._present_until:  # A file that was removed would go on taking writes.
            database.require_present()
            self._present_until = time.monotonic() + 0.1
        if self._connection is None:
            self._connection = database.connect_writer() if self.writes else database.connect()
            self._cursor = self._connection.cursor()
        tx = Tx(database, self._cursor, database.begin_write if self.writes else database.begin_read, self.store.now())
        tx.node = self.store.node
        if self.writes:
            database.require_safe(tx)
        _perform(tx, jobs)
        return tx

    def _roll_back(self) -> None:
        try:
            if self._connection is not None:
                self._connection.rollback()
        except self.database.errors:
            self.disconnect()

    def tidy(self) -> None:
        if self.writes and self._connection is not None:
            self.database.committed(self._connection)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(self.database.errors):
                connection.close()

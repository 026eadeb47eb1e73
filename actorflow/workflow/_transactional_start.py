"""Starting a run inside the application's own transaction."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from actorflow._model import runtime
from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.driver import database
from actorflow._store.driver.sql import ForeignTx
from actorflow._store.driver.store import Store
from actorflow._store.queries import runs
from actorflow._store.records import RunRow, Topic
from actorflow.exceptions import StoreError
from actorflow.workflow._bridge import in_transaction, load_runs, on_node
from actorflow.workflow._requests import Request, require_same


async def _prepare(node: LocalNode, request: Request, locked: bool) -> tuple[Any, ...]:
    """On SQLite this must write nothing, since the application may hold the only write lock."""
    client, access = await load_runs(node), node.storage
    if node.settings.kind.uses_manager and location.file_of(access.url):
        raise RuntimeError("on SQLite, connection= needs `async with af.Node(...)`: a manager would wait for your lock")
    if not (store := await access.existing(create=not locked)):
        node.spawn(access.open())
        raise StoreError(
            "the store's tables cannot be made while your transaction holds SQLite's write lock. Roll back and try "
            "again, and in future define or import your workflows before af.Node opens"
        )
    # On PostgreSQL the code is saved apart, or its row would make the application's transactions wait for each other.
    run, placed = await client.new_run(request, save=store.database.leases)
    store_id = (await store.read(database.read_settings))["store_id"] if store.database.leases else None
    return store, store_id, run._replace(owner=None), placed.program


def _wrong_database(url: str) -> StoreError:
    return StoreError(f"connection= must be a connection to the store's own database, {location.shown(url)}")


def _file_of(connection: Any) -> str:
    with closing(connection.connection.cursor()) as cursor:  # Past SQLAlchemy, which would begin a transaction.
        cursor.execute("PRAGMA database_list")
        return os.path.realpath(str(cursor.fetchall()[0][2]))


def _holds_lock(connection: Any, url: str) -> bool:
    """Also refuses another kind of database, or another file, before anything is made."""
    file = location.file_of(url)
    if connection.dialect.name != ("sqlite" if file else "postgresql") or (file and _file_of(connection) != file):
        raise _wrong_database(url)
    return bool(file and connection.connection.driver_connection.in_transaction)


def _insert(
    connection: Any, request: Request, node: Any, store: Store, store_id: str | None, run: Any, program: Any
) -> None:
    tx = ForeignTx(store.database, connection, store.now())
    store.database.require_shareable(tx)
    if store_id is None:
        runs.save_program(tx, program)
    elif not store.database.has_tables(tx) or database.read_settings(tx)["store_id"] != store_id:
        raise _wrong_database(store.database.url)
    (outcome,) = runs.start.function(tx, [run])
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, RunRow):
        require_same(request, run, outcome)
    tx.commit()

    def ring() -> None:  # The event comes just before the commit. If these are too early, the poll finds the run.
        for delay in (0.005, 0.05):
            node.loop.call_later(delay, node.storage.notify, Topic.WORK)

    event.listen(connection, "commit", lambda _: node.post(ring), once=True)


async def start_within(connection: Any, request: Request) -> str:
    if isinstance(connection, AsyncSession | async_scoped_session):
        connection = await connection.connection()
    if not isinstance(connection, AsyncConnection):
        raise TypeError(
            f"connection= takes a SQLAlchemy AsyncConnection or AsyncSession, not {type(connection).__name__}"
        )
    if not isinstance(node := runtime.current(), LocalNode):
        raise RuntimeError("connection= cannot be used in a worker")
    locked = await connection.run_sync(_holds_lock, node.settings.storage)
    token = in_transaction.set(False)  # A transactional step may start a run on its own connection.
    try:
        prepared = await on_node(_prepare, request, locked)
    finally:
        in_transaction.reset(token)
    await connection.run_sync(_insert, request, node, *prepared)
    return prepared[2].id  # type: ignore[no-any-return]

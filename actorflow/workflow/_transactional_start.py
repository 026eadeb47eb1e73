"""Starting a run inside the application's own transaction."""

from __future__ import annotations

import os
from contextlib import closing
from typing import NamedTuple

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from actorflow._model import runtime
from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.driver.sql import ForeignTx
from actorflow._store.driver.store import Store
from actorflow._store.queries import history, runs
from actorflow._store.queries.settings import read_settings
from actorflow._store.records import NewRun, Program, RunRow, Topic
from actorflow.exceptions import StoreError
from actorflow.workflow._bridge import in_transaction, on_node, runs_of
from actorflow.workflow._requests import BY_NAME, Request, as_started_here, require_same


class _Insertion(NamedTuple):
    """What is to be written in the application's transaction."""

    store: Store
    store_id: str | None  # On PostgreSQL, to check that the connection leads to the same store.
    run: NewRun
    program: Program


async def _prepare(node: LocalNode, request: Request, locked: bool) -> _Insertion:
    """Make the run's row. On SQLite this writes nothing, since the application may hold the only write lock."""
    if node.settings.kind.uses_manager and location.file_of(node.storage.url):
        raise RuntimeError("on SQLite, connection= needs `async with af.Node(...)`: a manager would wait for your lock")
    if not (store := await node.storage.existing(create=not locked)):
        node.spawn(node.storage.open())
        raise StoreError(
            "the store's tables cannot be made while your transaction holds SQLite's write lock. Roll back and try "
            "again, and in future define or import your workflows before af.Node opens"
        )
    # On PostgreSQL the code is saved apart, or its row would make the application's transactions wait for each other.
    run, routed = await runs_of(node).prepare(request, save=store.database.leases)
    store_id = (await store.read(read_settings))["store_id"] if store.database.leases else None
    return _Insertion(store, store_id, run._replace(owner=None), routed.program)


def _wrong_database(url: str) -> StoreError:
    return StoreError(f"connection= must be a connection to the store's own database, {location.shown(url)}")


def _file_of(connection: Connection) -> str:
    with closing(connection.connection.cursor()) as cursor:  # Past SQLAlchemy, which would begin a transaction.
        cursor.execute("PRAGMA database_list")
        return os.path.realpath(str(cursor.fetchall()[0][2]))


def _holds_lock(connection: Connection, url: str) -> bool:
    """Whether the connection is in a SQLite transaction. Refuses one to another kind of database, or another file."""
    file = location.file_of(url)
    if connection.dialect.name != ("sqlite" if file else "postgresql") or (file and _file_of(connection) != file):
        raise _wrong_database(url)
    driver = connection.connection.driver_connection
    return bool(file and driver and driver.in_transaction)


def _insert(connection: Connection, request: Request, node: LocalNode, insertion: _Insertion) -> None:
    store, store_id, run, program = insertion
    tx = ForeignTx(store.database, connection, store.now())
    store.database.require_shareable(tx)
    if store_id is None:
        runs.save_program(tx, program)
    elif not store.database.has_tables(tx) or read_settings(tx)["store_id"] != store_id:
        raise _wrong_database(store.database.url)
    (outcome,) = runs.start.function(tx, [run])
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, RunRow):
        if outcome.definition == BY_NAME:
            outcome = as_started_here(request, outcome, history.load(tx, [outcome])[0].input)
        require_same(request, run, outcome)
    tx.commit()

    def notify() -> None:  # The event comes just before the commit. If these are too early, the poll finds the run.
        for delay in (0.005, 0.05):
            node.loop.call_later(delay, node.storage.notify, Topic.WORK)

    event.listen(connection, "commit", lambda _: node.post(notify), once=True)


async def start_within(connection: object, request: Request) -> str:
    """Insert a run in the transaction of this connection or session, and give its id."""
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
        insertion = await on_node(_prepare, request, locked)
    finally:
        in_transaction.reset(token)
    await connection.run_sync(_insert, request, node, insertion)
    return insertion.run.id

"""Steps and starts that commit together with the application's own SQL."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import sqlite3
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from actorflow._cluster.access import Access
from actorflow._core import options as opts
from actorflow._core import runtime
from actorflow._core.calls import Call
from actorflow._core.functions import RemoteFunction
from actorflow._core.node import LocalNode
from actorflow._core.objects import ObjectRef, unpack
from actorflow._store import location
from actorflow._store.records import RunRow, Topic
from actorflow.exceptions import StoreError, TaskTimeoutError
from actorflow.workflow._bridge import in_transaction, load_runs, on_node
from actorflow.workflow._definition import Request
from actorflow.workflow._stored import encode

if TYPE_CHECKING:
    from actorflow._store.store import Store

P = ParamSpec("P")
R = TypeVar("R")
TIMEOUT = 30.0
log = logging.getLogger("actorflow")


@functools.cache
def _warn_if_unsafe(dialect: str) -> None:
    from actorflow._store import sharing

    if dialect == "sqlite" and sharing.IS_UNSAFE:
        log.warning(
            "SQLite %s can lose a commit when two connections share a file. The SQLAlchemy connections of this process "
            "are kept from that; any other that writes to the store's file must run PRAGMA wal_autocheckpoint=0, until "
            "you upgrade to SQLite 3.51.3",
            sqlite3.sqlite_version,
        )


class _Again(Exception):
    """The attempt was rolled back, through no fault of the step's."""


class Connections:
    """The pool from which transactional steps get their connections."""

    def __init__(self, node: LocalNode) -> None:
        from sqlalchemy import event

        store = node.part(Access).store
        assert store
        self._node, self._database = node, store.database
        _warn_if_unsafe(store.database.dialect)
        self._engine = store.database.async_engine()
        # SQLite has one writer, and those that wait for it in threads could starve the store's own.
        self._turns = asyncio.Semaphore(10 if store.database.leases else 1)
        self._outages: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._busy: set[asyncio.Future[None]] = set()
        event.listen(self._engine.sync_engine, "handle_error", self._note_error)

    def _note_error(self, context: Any) -> None:
        """The step may catch such an error, or meet a like one in another database, so its own error says nothing."""
        database, error = self._database, context.original_exception
        is_outage = isinstance(error, database.errors) and (context.is_disconnect or database.is_outage(error))
        if is_outage and context.connection is not None:
            self._outages[context.connection] = database.explain(error)

    async def attempt(self, call: Call, work: Callable[[Any], Awaitable[Any]]) -> bytes:
        async with self._turns:
            self._busy.add(over := self._node.loop.create_future())
            try:
                return await self._in_transaction(call, work)
            finally:
                self._busy.remove(over)
                over.set_result(None)

    async def _in_transaction(self, call: Call, work: Callable[[Any], Awaitable[Any]]) -> bytes:
        from sqlalchemy.exc import DBAPIError

        from actorflow._store import journal

        database, tag, plain = self._database, call.tag, None
        try:
            async with self._engine.begin() as connection:
                plain = connection.sync_connection
                # If an earlier commit went through although its reply was lost, this finds its record.
                if (payload := await self._perform(connection, journal.committed, tag.run, tag.step_key)) is None:
                    await self._limit_idling(connection, call.plan.timeout and call.plan.timeout + 1)
                    payload = encode(await self._work(connection, call, work), f"the result of {call.plan.label}")
                    await self._limit_idling(connection, database.lease * 0.7)
                    if not await self._perform(connection, journal.commit, tag.run, tag.epoch, tag.step_key, payload):
                        raise _Again("its run has gone to another node")
                return payload  # type: ignore[no-any-return]
        except Exception as error:
            if plain is None and isinstance(error, DBAPIError) and error.orig and database.is_passing(error.orig):
                raise _Again(database.explain(error.orig)) from None
            if plain is not None and plain in self._outages:
                raise _Again(self._outages[plain]) from None
            raise

    async def _perform(self, connection: Any, operation: Callable[..., Any], *args: Any) -> Any:
        from actorflow._store.sql import ForeignTx

        return await connection.run_sync(lambda plain: operation(ForeignTx(self._database, plain, 0), *args))

    async def _limit_idling(self, connection: Any, seconds: float | None) -> None:
        """So that a node that freezes lets go of its locks."""
        if self._database.leases and seconds:
            limit = min(round(seconds * 1000), 2**31 - 1)
            await connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {limit}")

    async def _work(self, connection: Any, call: Call, work: Callable[[Any], Awaitable[Any]]) -> Any:
        from sqlalchemy import event

        name, limit, plain = call.plan.label, call.plan.timeout, connection.sync_connection
        misuse = RuntimeError(f"{name} must not commit or roll back: that is done for it, with its record")

        def refuse(_: object) -> None:
            plain.connection.rollback()
            raise misuse

        event.listen(plain, "commit", refuse)
        transaction, driver, alarm = plain.get_transaction(), plain.connection.driver_connection, None
        if limit and not self._database.leases:  # Cancelling does not reach a statement on SQLite's thread.
            alarm = self._node.loop.call_later(limit + 0.05, lambda: self._node.spawn(_interrupt(driver)))
        try:
            async with asyncio.timeout(limit) as deadline:
                value = await work(connection)
        except Exception:
            if not deadline.expired():
                raise
        finally:
            event.remove(plain, "commit", refuse)
            if alarm:
                alarm.cancel()
        if deadline.expired():
            self._outages.pop(plain, None)
            raise TaskTimeoutError(f"{name} did not finish within its timeout of {limit:g} s, and was rolled back")
        if not transaction.is_active:
            raise misuse
        return value

    async def stop(self, grace: float) -> None:
        if self._busy:  # They have been cancelled, and are rolling back.
            await asyncio.wait(self._busy, timeout=6)
        await self._engine.dispose()


async def _interrupt(driver: Any) -> None:
    if driver._connection:
        await driver.interrupt()


async def _run(name: str, work: Callable[[Any], Awaitable[Any]]) -> Any:
    node, call = runtime.current(), runtime.scope.get()
    # A call that a step makes has that step's key, under which only one commit can be recorded.
    if not isinstance(call, Call) or not call.tag or call.parent or call.tag.name != call.plan.label:
        raise RuntimeError(f"{name} is a transactional step, so only the body of a workflow can call it")
    if not (isinstance(node, LocalNode) and node.on_own_loop()):
        raise RuntimeError(f"{name} is a transactional step, which runs on the node's loop; give it no other mode")
    call.stop_timer()  # Its time counts only while it has its transaction.
    pool, pause = node.part(Connections), 0.02
    in_transaction.set(True)
    while True:
        try:
            return unpack(await pool.attempt(call, work))
        except _Again as why:
            if 0.3 < pause < 0.5:
                log.warning("the transactional step %s waits: %s", name, why)
        await asyncio.sleep(pause := min(pause * 2, 1))


_Step = Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]


@overload
def transaction(function: _Step[P, R], /) -> RemoteFunction[P, ObjectRef[R]]: ...
@overload
def transaction(**options: Any) -> Callable[[_Step[P, R]], RemoteFunction[P, ObjectRef[R]]]: ...
def transaction(function: Any = None, /, **options: Any) -> Any:
    """Make a step whose SQL commits together with its record, and so exactly once.

    The function gets a SQLAlchemy `AsyncConnection` to the store's database as its first argument, and is called as
    `f.remote(...)` without it. It may run for `timeout` seconds, 30 by default, and cannot itself make durable calls.
    """
    if function is None:
        return functools.partial(transaction, **options)
    opts.refuse_unknown(options, opts.METHOD.keys() - {"max_task_retries"} | {"max_retries"}, "a transactional step")
    if not inspect.iscoroutinefunction(function) or not (signature := inspect.signature(function)).parameters:
        raise TypeError("@workflow.transaction goes on an `async def` whose first parameter is the connection")

    @functools.wraps(function)
    async def step(*args: Any, **kwargs: Any) -> Any:
        return await _run(function.__name__, lambda connection: function(connection, *args, **kwargs))

    step.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    return RemoteFunction(step, {"mode": "loop", "max_retries": 3, "timeout": TIMEOUT} | options)


async def _prepare(node: LocalNode, request: Request, locked: bool) -> tuple[Any, ...]:
    """On SQLite this must write nothing, since the application may hold the only write lock."""
    from actorflow._store.database import read_settings

    client, access = await load_runs(node), node.part(Access)
    if node.settings.detach and location.file_of(access.url):
        raise RuntimeError("on SQLite, connection= needs `async with af.Node(...)`: a manager would wait for your lock")
    if not (store := await access.existing(create=not locked)):
        node.spawn(access.open())
        raise StoreError(
            "the store's tables cannot be made while your transaction holds SQLite's write lock. Roll back and try "
            "again, and in future define or import your workflows before af.Node opens"
        )
    # On PostgreSQL the code is saved apart, or its row would make the application's transactions wait for each other.
    run, placed = await client.new_run(request, save=store.database.leases)
    store_id = (await store.read(read_settings))["store_id"] if store.database.leases else None
    return store, store_id, run._replace(owner=None), placed.program


def _wrong_database(url: str) -> StoreError:
    return StoreError(f"connection= must be a connection to the store's own database, {location.shown(url)}")


def _holds_lock(connection: Any, url: str) -> bool:
    """Also refuses another kind of database, or another file, before anything is made."""
    from actorflow._store import sharing

    file = location.file_of(url)
    if connection.dialect.name != ("sqlite" if file else "postgresql") or (
        file and sharing.file_of(connection) != file
    ):
        raise _wrong_database(url)
    return bool(file and connection.connection.driver_connection.in_transaction)


def _insert(connection: Any, node: Any, store: Store, store_id: str | None, run: Any, program: Any) -> None:
    from sqlalchemy import event

    from actorflow._store import database, runs, sharing
    from actorflow._store.sql import ForeignTx
    from actorflow.workflow._runs import require_same

    tx = ForeignTx(store.database, connection, store.now())
    _warn_if_unsafe(tx.dialect)
    if store_id is None:
        sharing.tame(connection)
        runs.save_program(tx, program)
    elif not store.database.has_tables(tx) or database.read_settings(tx)["store_id"] != store_id:
        raise _wrong_database(store.database.url)
    (outcome,) = runs.start.function(tx, [run])
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, RunRow):
        require_same(run, outcome)
    tx.commit()

    def ring() -> None:  # The event comes just before the commit. If these are too early, the poll finds the run.
        for delay in (0.005, 0.05):
            node.loop.call_later(delay, node.part(Access).ring, Topic.WORK)

    event.listen(connection, "commit", lambda _: node.post(ring), once=True)


async def start_within(connection: Any, request: Request) -> str:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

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
    await connection.run_sync(_insert, node, *prepared)
    return prepared[2].id  # type: ignore[no-any-return]

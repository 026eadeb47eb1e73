"""Steps and starts that commit together with the application's own SQL."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from actorflow._cluster.access import Access
from actorflow._core import options as opts
from actorflow._core import runtime
from actorflow._core.functions import RemoteFunction
from actorflow._core.node import LocalNode
from actorflow._core.objects import ObjectRef, unpack
from actorflow._store.records import RunRow, StepTag, Topic
from actorflow.exceptions import StoreError, TaskTimeoutError
from actorflow.workflow._bridge import in_transaction, on_node
from actorflow.workflow._definition import Request
from actorflow.workflow._stored import encode

if TYPE_CHECKING:
    from actorflow._store.store import Store

P = ParamSpec("P")
R = TypeVar("R")
TIMEOUT = 30.0
# Before this release, a checkpoint that races another connection's commit can lose that commit.
SAFE_TO_SHARE = (3, 51, 3)
log = logging.getLogger("actorflow")


@functools.cache
def _warn_of_old_sqlite() -> None:
    log.warning(
        "sharing the store's file needs SQLite 3.51.3, and this is %s. Until you upgrade or move to PostgreSQL, every "
        "connection of your own to the file must run PRAGMA wal_autocheckpoint=0, or commits can be lost",
        sqlite3.sqlite_version,
    )


def _is_old_sqlite(store: Store) -> bool:
    if old := store.database.dialect == "sqlite" and sqlite3.sqlite_version_info < SAFE_TO_SHARE:
        _warn_of_old_sqlite()
    return old


class Connections:
    """The pool from which transactional steps get their connections."""

    def __init__(self, node: LocalNode) -> None:
        self.store = node.part(Access).store
        assert self.store
        _is_old_sqlite(self.store)
        self.engine = self.store.database.async_engine()
        # SQLite has one writer, and those that wait for it in threads could starve the store's own.
        self.turns = asyncio.Semaphore(1 if self.store.database.dialect == "sqlite" else 10)

    async def stop(self, grace: float) -> None:
        await self.engine.dispose()


class _Replaced(Exception):
    """The step has committed elsewhere, or its run has another owner."""


async def _attempt(
    pool: Connections, tag: StepTag, limit: float, work: Callable[[Any], Awaitable[Any]], name: str
) -> bytes:
    from actorflow._store import journal
    from actorflow._store.sql import ForeignTx

    def within(operation: Callable[..., Any], *args: Any) -> Any:
        assert pool.store
        database = pool.store.database
        return connection.run_sync(lambda plain: operation(ForeignTx(database, plain, 0), tag.run, *args))

    async with pool.turns, pool.engine.begin() as connection:
        if (payload := await within(journal.committed, tag.step_key)) is None:
            transaction = connection.sync_connection.get_transaction()
            try:
                async with asyncio.timeout(limit) as deadline:
                    payload = encode(await work(connection), f"the result of {name}")
            except TimeoutError:
                if deadline.expired():
                    raise TaskTimeoutError(f"{name} did not finish within its timeout of {limit:g} s") from None
                raise
            if not transaction.is_active:
                raise RuntimeError(f"{name} must not commit or roll back: that is done for it, with its record")
            if not await within(journal.commit, tag.epoch, tag.step_key, payload):
                raise _Replaced
        return payload  # type: ignore[no-any-return]


async def _run(
    function: Callable[..., Awaitable[Any]], limit: float, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    from sqlalchemy.exc import DBAPIError

    node: Any = runtime.current()
    if (tag := getattr(runtime.scope.get(), "tag", None)) is None:
        raise RuntimeError(f"{function.__name__} is a transactional step, so only a workflow can call it")
    pool = node.part(Connections)
    in_transaction.set(True)
    while True:
        try:
            return unpack(
                await _attempt(pool, tag, limit, lambda conn: function(conn, *args, **kwargs), function.__name__)
            )
        except DBAPIError as error:
            # The database being locked or away is never the step's failure. If the commit did go through, the next
            # attempt finds its record.
            if not (error.connection_invalidated or pool.store.database.is_outage(error.orig)):
                raise
        except _Replaced:
            pass
        await asyncio.sleep(0.1)


_Step = Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]


@overload
def transaction(function: _Step[P, R], /) -> RemoteFunction[P, ObjectRef[R]]: ...
@overload
def transaction(**options: Any) -> Callable[[_Step[P, R]], RemoteFunction[P, ObjectRef[R]]]: ...
def transaction(function: Any = None, /, *, timeout: opts.Duration = TIMEOUT, **options: Any) -> Any:
    """Make a step whose SQL commits together with its record, and so exactly once.

    The function gets a SQLAlchemy `AsyncConnection` to the store's database as its first argument, and is called as
    `f.remote(...)` without it. It may run for `timeout` seconds, and cannot itself make durable calls.
    """
    if function is None:
        return functools.partial(transaction, timeout=timeout, **options)
    opts.refuse_unknown(options, opts.METHOD.keys() - {"max_task_retries"} | {"max_retries"}, "a transactional step")
    signature, limit = inspect.signature(function), opts.seconds("timeout", timeout)
    if not inspect.iscoroutinefunction(function) or not signature.parameters:
        raise TypeError("@workflow.transaction goes on an `async def` whose first parameter is the connection")

    @functools.wraps(function)
    async def step(*args: Any, **kwargs: Any) -> Any:
        return await _run(function, limit, args, kwargs)

    step.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    return RemoteFunction(step, {"mode": "loop", "max_retries": 3} | options)


async def _prepare(node: LocalNode, request: Request) -> tuple[Any, ...]:
    from actorflow._store.database import read_settings
    from actorflow.workflow._runs import Runs

    store = await node.part(Access).open()
    if node.settings.detach and store.database.dialect == "sqlite":
        raise RuntimeError("on SQLite, connection= needs `async with af.Node(...)`: a manager would wait for your lock")
    run, placed = await node.part(Runs).new_run(request, save=False)
    return store, (await store.read(read_settings))["store_id"], run, placed.program


def _insert(connection: Any, node: Any, store: Store, store_id: str, run: Any, program: Any) -> None:
    from sqlalchemy import event

    from actorflow._store import database, runs
    from actorflow._store.sql import ForeignTx
    from actorflow.workflow._runs import require_same

    tx = ForeignTx(store.database, connection, store.now())
    if (
        connection.dialect.name != tx.dialect
        or not store.database.has_tables(tx)
        or database.read_settings(tx)["store_id"] != store_id
    ):
        raise StoreError(f"connection= must be a connection to the store's own database, {store.database.name}")
    if _is_old_sqlite(store):
        connection.exec_driver_sql("PRAGMA wal_autocheckpoint=0")
    runs.save_program(tx, program)
    (outcome,) = runs.start.function(tx, [run])
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, RunRow):
        require_same(run, outcome)
    tx.commit()

    def ring() -> None:  # The event comes just before the commit. If this is too early, the poll finds the run.
        node.loop.call_later(0.02, node.part(Access).ring, Topic.WORK)

    event.listen(connection, "commit", lambda _: node.post(ring), once=True)


async def start_within(connection: Any, request: Request) -> str:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession

    if isinstance(connection, AsyncSession):
        connection = await connection.connection()
    if not isinstance(connection, AsyncConnection):
        raise TypeError(
            f"connection= takes a SQLAlchemy AsyncConnection or AsyncSession, not {type(connection).__name__}"
        )
    if not isinstance(node := runtime.current(), LocalNode):
        raise RuntimeError("connection= cannot be used in a worker")
    prepared = await on_node(_prepare, request)
    await connection.run_sync(_insert, node, *prepared)
    return prepared[2].id  # type: ignore[no-any-return]

"""What the store needs of a database, and opening one: checking its format and migrating it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import select

from actorflow._store import location, schema
from actorflow._store.driver.sql import SCHEMA, Statement, Tx
from actorflow._store.queries import nodes
from actorflow._version import __version__
from actorflow.exceptions import StoreError

_PACKAGE = Path(__file__).parents[2]
# A wheel has the migrations inside the package, and a checkout beside it.
_MIGRATIONS = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent / "migrations") if path.is_dir())
# The number of the newest migration. Each one records it, and the oldest format whose code can still use the store.
FORMAT = max(int(name[:4]) for name in os.listdir(_MIGRATIONS / "versions") if name[:4].isdigit())
LEASE_VARIABLE = "ACTORFLOW_LEASE"
_PATIENCE = 60.0


def _lease() -> float:
    given = os.environ.get(LEASE_VARIABLE) or "10"
    with suppress(ValueError):
        if 1 <= float(given) <= 3600:
            return float(given)
    raise StoreError(f"{LEASE_VARIABLE} must be a number of seconds from 1 to 3600, not {given!r}")


class Database:
    dialect: str
    style: str
    begin_write: str
    begin_read: str | None
    errors: type[Exception]  # The base of the driver's exceptions.
    leases: bool  # Whether nodes show that they live by a lease.

    def __init__(self, url: str) -> None:
        self.url, self.name = url, location.shown(url)
        self.offset = 0.0  # Its clock minus this machine's, when it was opened.
        self.lease = _lease()

    def prepare(self) -> None:
        """Make room for a new store."""

    def configure(self) -> None:
        """Change what must be changed for commits to last, or raise `StoreError`."""

    def close(self) -> None:
        """Let go of what `configure` took."""

    def require_safe(self, tx: Tx) -> None:
        """Raise `StoreError` if somebody has since undone that, so that this transaction's commit could be lost."""

    def require_shareable(self, tx: Tx) -> None:
        """Raise `StoreError` if the application's own connection, which `tx` is on, could make it lose a commit."""

    def connect(self) -> Any:
        """A connection that begins no transaction by itself."""
        raise NotImplementedError

    def has_tables(self, tx: Tx) -> bool:
        raise NotImplementedError

    def migrating(self) -> AbstractContextManager[Any]:
        """A SQLAlchemy connection in a transaction, while nobody else migrates."""
        raise NotImplementedError

    def async_engine(self) -> Any:
        """A SQLAlchemy `AsyncEngine` for the user's own SQL."""
        raise NotImplementedError

    def connect_writer(self) -> Any:
        return self.connect()

    def is_contended(self, error: BaseException) -> bool:
        """Whether another writer merely had its turn just then."""
        return False

    def durably(self, sql: str) -> str:
        """A statement as it must be outside `begin_write`, for its commit to wait for the disk."""
        return sql

    def fetch(self, cursor: Any, sql: str, values: Sequence[Any]) -> list[Any]:
        """Run a statement, and give its rows with exact values."""
        return cursor.execute(sql, values).fetchall()  # type: ignore[no-any-return]

    def run_often(self, cursor: Any, sql: str, values: Sequence[Any]) -> int:
        """Run one of the few statements that most commits consist of. Gives the number of rows changed."""
        return int(cursor.execute(sql, values).rowcount)

    def is_passing(self, error: BaseException) -> bool:
        """Whether the same work may succeed later."""
        raise NotImplementedError

    def is_gone(self) -> bool:
        """Whether it has been removed or replaced since it was opened."""
        return False

    def require_present(self) -> None:
        if self.is_gone():
            raise StoreError(
                "it was removed while this process used it; call af.shutdown(), or start the program again"
            )

    def is_locked(self, error: BaseException) -> bool:
        return False

    def is_outage(self, error: BaseException) -> bool:
        """Whether an error from the user's own SQL is no fault of that SQL."""
        return self.is_passing(error)

    def explain(self, error: BaseException) -> str:
        return " ".join(str(error).split())

    def clock(self, connection: Any) -> float:
        """The time by a database that keeps leases."""
        raise NotImplementedError

    def uptime(self, connection: Any) -> float:
        raise NotImplementedError

    def committed(self, connection: Any) -> None:
        """Upkeep, between the writer's transactions."""

    def listen(self, on_bell: Callable[[str], None], stopped: Callable[[], bool]) -> None:
        raise NotImplementedError

    def notify(self, tx: Tx, payload: str) -> None:
        raise NotImplementedError


@Statement
def _settings() -> Any:
    return select(schema.settings.c.name, schema.settings.c.value)


def read_settings(tx: Tx) -> dict[str, str]:
    return {name: value for name, value in tx.all(_settings)}  # noqa: C416 - a foreign connection's rows look like mappings


def database_at(url: str) -> Database:
    if location.file_of(url):
        from actorflow._store.driver.sqlite import SQLite

        return SQLite(url)
    try:
        from actorflow._store.driver.postgres import Postgres
    except ImportError:
        raise StoreError('PostgreSQL needs an extra: pip install "actorflow[postgres]"') from None
    return Postgres(url)


def open_database(url: str, create: bool, patient: bool = False) -> Database | None:
    """The database, migrated if need be. None if there is no store there and `create` is false.

    A lock is waited for. An outage is too if `patient`; otherwise it is more likely a mistake in the URL.
    """
    if not create and not location.may_exist(url):
        return None
    database, deadline = database_at(url), time.monotonic() + _PATIENCE
    while True:
        try:
            if create:
                database.prepare()
            found = _format_of(database)
            if found == 0 and not create:
                return None
            if found < FORMAT:
                _require_old_nodes_stopped(database)
            database.configure()
            if found < FORMAT:
                _migrate(database)
            return database
        except (database.errors, OSError) as error:
            if time.monotonic() > deadline or not (database.is_passing if patient else database.is_locked)(error):
                raise StoreError(f"cannot use the store at {database.name}: {database.explain(error)}") from None
            time.sleep(0.1)


def _format_of(database: Database) -> int:
    with closing(database.connect()) as connection:
        database.offset = database.clock(connection) - time.time() if database.leases else 0.0
        if not database.has_tables(tx := Tx(database, connection.cursor(), None, 0)):
            return 0
        settings = read_settings(tx)
    if int(settings["oldest_format"]) > FORMAT:
        raise StoreError(
            f"the store at {database.name} needs actorflow {settings['oldest_release']} or newer; this is {__version__}"
        )
    return int(settings["format"])


def _require_old_nodes_stopped(database: Database) -> None:
    """A node of an earlier release could not read what this one writes."""
    with closing(database.connect()) as connection:
        now = database.clock(connection) if database.leases else time.time()
        if not database.has_tables(tx := Tx(database, connection.cursor(), None, now)):
            return
        live, dead = nodes.list_nodes(tx)
        # Read last, so that a node that has just migrated the store and joined it is not taken for an old one.
        found = int(read_settings(tx)["format"])
    alive = [f"{node.role} {node.id} (process {node.pid} on {node.host})" for node in live]
    # One that is frozen past its lease still holds its lock, and would join again.
    alive += [f"{node} (frozen)" for node in dead if not dead[node] and nodes.lock_path(database.url, node).exists()]
    if alive and found < FORMAT:
        lapse = " One that died on another machine counts until its lease has run out." if database.leases else ""
        raise StoreError(
            f"the store at {database.name} must be upgraded from format {found} to {FORMAT}, which these nodes of an "
            f"earlier release cannot read: {', '.join(alive)}. Stop them, a manager with SIGTERM, and try again.{lapse}"
        )


def _migrate(database: Database) -> None:
    from sqlalchemy.exc import DBAPIError

    try:
        with database.migrating() as connection:
            if _format_of(database) >= FORMAT:  # Another process had the lock first. Importing Alembic takes a while.
                return
            from alembic import command
            from alembic.config import Config

            config = Config(attributes={"connection": connection, "schema": SCHEMA if database.leases else None})
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            _require_old_nodes_stopped(database)  # One may have started meanwhile.
            with _ALEMBIC:
                command.upgrade(config, "head")
    except DBAPIError as error:
        raise error.orig or error from None


_ALEMBIC = threading.Lock()  # It keeps the migration in progress in a global.

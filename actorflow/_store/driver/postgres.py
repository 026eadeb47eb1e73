"""A store in a PostgreSQL database. Behind a transaction pooler it keeps nothing in a session."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from actorflow._store.driver.database import Database
from actorflow._store.driver.sql import SCHEMA, Tx
from actorflow.exceptions import StoreError

# A server that has vanished is noticed within a lease.
_DEFAULTS = {
    "application_name": "actorflow",
    "connect_timeout": 5,
    "keepalives_idle": 4,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 7000,
}
_MIGRATION_LOCK = int.from_bytes(b"actorflw")
_CHANNEL = "actorflow"
# Makes this transaction's commit wait for the disk. Every other value of the setting already does, and some do more.
_SYNCHRONOUS = "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"


class Postgres(Database):
    dialect, style, errors, leases = "postgresql", "numeric_dollar", psycopg.Error, True
    begin_read = None

    def __init__(self, url: str) -> None:
        super().__init__(url)
        # A node that freezes inside a transaction lets go of its locks before its lease runs out.
        limit = f"idle_in_transaction_session_timeout = {round(self.lease * 700)}"
        self.begin_write = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL {limit}; {_SYNCHRONOUS}"
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # Its message would quote the password.
            raise StoreError(f"{self.name} is not a PostgreSQL URL that libpq accepts; check its options") from None

    def connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._options
        )
        # A pooler makes up the process id that it tells its clients. Without one, statements can be prepared.
        if connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,):
            connection.prepare_threshold = sys.maxsize  # Only those that ask to be.
        return connection

    def durably(self, sql: str) -> str:
        # The setting rides on the statement: it takes no round trip, and no session, which a pooler would not keep.
        if not sql.startswith(("INSERT", "UPDATE", "DELETE")):
            return sql
        return f"{sql}{',' if ' RETURNING ' in sql else ' RETURNING'} ({_SYNCHRONOUS})"

    def fetch(self, cursor: Any, sql: str, values: Sequence[Any]) -> list[Any]:
        # As text, a time would be rounded where `extra_float_digits` is below 1.
        return cursor.execute(sql, values, binary=True).fetchall()  # type: ignore[no-any-return]

    def run_often(self, cursor: Any, sql: str, values: Sequence[Any]) -> int:
        # Planning takes most of the time of one row. For many, the plan should follow the table's size.
        return int(cursor.execute(sql, values, prepare="unnest" not in sql).rowcount)

    def has_tables(self, tx: Tx) -> bool:
        return tx.raw(f"SELECT to_regclass('{SCHEMA}.af_settings')", ()).fetchone()[0] is not None

    @contextmanager
    def migrating(self) -> Iterator[Any]:
        from sqlalchemy import NullPool, create_engine

        options = self._options | {"prepare_threshold": None}
        with create_engine("postgresql+psycopg://", connect_args=options, poolclass=NullPool).begin() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            # IF NOT EXISTS would need the right to create schemas, even where somebody has made this one for us.
            if connection.exec_driver_sql(f"SELECT to_regnamespace('{SCHEMA}')").scalar() is None:
                connection.exec_driver_sql(f"CREATE SCHEMA {SCHEMA}")
            connection.exec_driver_sql(f"SET LOCAL search_path = {SCHEMA}")
            connection.exec_driver_sql(_SYNCHRONOUS)
            yield connection

    def async_engine(self) -> Any:
        from sqlalchemy.ext.asyncio import create_async_engine

        options = self._options | {"prepare_threshold": None}
        return create_async_engine("postgresql+psycopg://", connect_args=options, pool_timeout=None)

    def is_passing(self, error: BaseException) -> bool:
        if isinstance(error, psycopg.errors.ProgramLimitExceeded):
            return False
        # Class 25 has the timeout of an idle transaction, and a server that is read-only during a failover.
        state = getattr(error, "sqlstate", None) or ""
        return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError) or state.startswith("25")

    def is_outage(self, error: BaseException) -> bool:
        # Lost connections, deadlocks, a full disk, a shutdown.
        return self.is_passing(error) and (getattr(error, "sqlstate", None) or "08").startswith(
            ("08", "40", "53", "57P")
        )

    def explain(self, error: BaseException) -> str:
        text = super().explain(error)
        password = str(self._options.get("password") or "")
        return text.replace(password, "***") if len(password) > 3 else text

    def clock(self, connection: Any) -> float:
        return float(connection.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0])

    def uptime(self, connection: Any) -> float:
        return float(connection.execute("SELECT extract(epoch FROM now() - pg_postmaster_start_time())").fetchone()[0])

    def listen(self, on_bell: Callable[[str], None], stopped: Callable[[], bool]) -> None:
        while not stopped():
            with suppress(psycopg.Error), self.connect() as connection:
                connection.execute(f"LISTEN {_CHANNEL}")
                while not stopped():
                    for notice in connection.notifies(timeout=0.25):
                        on_bell(notice.payload)
            time.sleep(0 if stopped() else 0.25)

    def notify(self, tx: Tx, payload: str) -> None:
        tx.raw(f"SELECT pg_notify('{_CHANNEL}', $1)", [payload])

"""Keeping an application's own connections from checkpointing the store's file, on a SQLite where that is unsafe.

Before SQLite 3.51.3, a checkpoint that races another connection's commit can lose that commit. A connection
checkpoints by itself unless it is told not to, so every SQLAlchemy connection of this process to the file is told.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Engine, event

if TYPE_CHECKING:
    from actorflow._store.sqlite import SQLite

IS_UNSAFE = sqlite3.sqlite_version_info < (3, 51, 3)
_LOOK_PERIOD = 1.0
_guarded: dict[str, SQLite] = {}  # By path.
_look_at = 0.0


def guard(database: SQLite, path: str) -> None:
    if IS_UNSAFE:
        if not event.contains(Engine, "begin", tame):
            event.listen(Engine, "begin", tame)
        _guarded[path] = database


def _execute(connection: Connection, sql: str) -> Any:
    """Past SQLAlchemy, which would begin a transaction."""
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def file_of(connection: Connection) -> str:
    if "actorflow_file" not in connection.info:
        connection.info["actorflow_file"] = os.path.realpath(_execute(connection, "PRAGMA database_list")[0][2])
    return str(connection.info["actorflow_file"])


def tame(connection: Connection) -> None:
    global _look_at
    if connection.dialect.name != "sqlite" or not (database := _guarded.get(file_of(connection))):
        return
    if "actorflow_tamed" not in connection.info:
        connection.info["actorflow_tamed"] = _execute(connection, "PRAGMA wal_autocheckpoint=0")
    if time.monotonic() > _look_at:  # Its writes must not grow the log for ever while the store's own writer is idle.
        _look_at = time.monotonic() + _LOOK_PERIOD
        if database.has_large_log():
            threading.Thread(target=_checkpoint, args=(database,), name="actorflow-checkpoint", daemon=True).start()


def _checkpoint(database: SQLite) -> None:
    with suppress(sqlite3.Error), closing(database.connect()) as connection:
        database.committed(connection)

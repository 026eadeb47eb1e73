"""Starts DBOS at its best: on PostgreSQL if one is given, else on a SQLite file already in WAL mode."""

import contextlib
import os
import sqlite3

from dbos import DBOS


@contextlib.contextmanager
def launched():
    url = os.environ.get("BENCH_POSTGRES_URL")
    if not url:
        with contextlib.closing(sqlite3.connect("dbos.sqlite")) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
        url = "sqlite:///dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "WARNING", "enable_otlp": False})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()

"""The disk's ceiling for a lone run: synced SQLite commits a second, with no framework."""

import contextlib
import sqlite3

from measuring import in_turn, main


def commits():
    with contextlib.closing(sqlite3.connect("disk.sqlite", isolation_level=None)) as connection:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("CREATE TABLE log (position INTEGER PRIMARY KEY, value BLOB)")
        return in_turn(500, lambda: connection.execute("INSERT INTO log (value) VALUES (?)", [bytes(50)]))


if __name__ == "__main__":
    main(globals())

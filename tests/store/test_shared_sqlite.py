"""A SQLite file that another program writes is kept out of WAL mode, where an old SQLite can lose a commit."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._store import location
from actorflow._store.driver import sqlite
from actorflow._store.driver.database import open_database
from actorflow.exceptions import StoreError


@pytest.fixture(autouse=True)
def old_sqlite(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))
    monkeypatch.setattr(sqlite, "_LEAVING_WAL", 0)


@af.durable(name="shared-sqlite-counter")
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


@workflow.transaction
async def execute(conn, statement):
    await conn.execute(text(statement))


@workflow.define
async def run_sql(statement):
    await execute.remote(statement)


def outsider(path, *statements):
    connection = sqlite3.connect(path, isolation_level=None)
    for statement in (*statements, "SELECT * FROM sqlite_master"):
        connection.execute(statement).fetchall()
    return closing(connection)


def mode(path):
    with outsider(path) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def open_store(path):
    return open_database(location.locate(path), create=True)


def test_the_versions_with_the_fix_are_known():
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    unfixed = [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 49, 9), (3, 50, 6), (3, 51, 0), (3, 51, 2)]
    assert list(filter(sqlite.has_wal_fix, fixed + unfixed)) == fixed


@pytest.mark.parametrize(
    ("name", "before", "on_old", "on_fixed"),
    [
        ("actorflow.db", [], "wal", "wal"),
        ("actorflow.db", ["CREATE TABLE orders (id)"], "delete", "delete"),
        ("shop.db", [], "delete", "delete"),
        ("shop.db", ["PRAGMA journal_mode=WAL"], "delete", "wal"),
    ],
)
def test_only_a_file_of_our_own_is_put_in_wal_mode(tmp_path, monkeypatch, name, before, on_old, on_fixed):
    with outsider(path := tmp_path / name, *before):
        pass
    for version, expected in [((3, 51, 3), on_fixed), ((3, 40, 1), on_old)]:
        monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
        open_store(path)
        assert mode(path) == expected


@pytest.mark.parametrize("name", ["shop.db", "actorflow.db"])
async def test_a_store_in_wal_mode_is_refused_until_the_other_program_lets_it_leave_that_mode(tmp_path, name):
    async with af.Node(storage=(path := tmp_path / name)):
        await Counter.get(1).add.remote()
    refused = pytest.raises(StoreError, match="can lose a commit, and it cannot leave that mode")
    with outsider(path, "PRAGMA journal_mode=WAL", "CREATE TABLE orders (id)"), refused:
        open_store(path)
    async with af.Node(storage=path):
        assert (await Counter.get(1).add.remote(), mode(path)) == (2, "delete")


async def test_nothing_is_written_once_another_program_has_set_wal_mode(tmp_path):
    async with af.Node(storage=(path := tmp_path / "shop.db")):
        await Counter.get(1).add.remote()
        with outsider(path, "PRAGMA journal_mode=WAL"), pytest.raises(StoreError, match="has set journal_mode=WAL"):
            await Counter.get(1).add.remote()
    async with af.Node(storage=path):
        assert await Counter.get(1).add.remote() == 2


async def test_commits_wait_for_another_programs_read(tmp_path, caplog):
    async with af.Node(storage=(path := tmp_path / "shop.db")):
        await run_sql("CREATE TABLE orders (id)")
        with outsider(path, "BEGIN"):
            inserting = asyncio.ensure_future(run_sql("INSERT INTO orders VALUES (1)"))
            await eventually(lambda: "or is reading it" in caplog.text)
        await inserting
    with outsider(path) as connection:
        assert connection.execute("SELECT id FROM orders").fetchall() == [(1,)]


async def test_a_folders_file_takes_the_tables_of_steps_and_the_applications_connection_once_out_of_wal(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/actorflow.db")

    async def start_within():
        try:
            async with engine.begin() as connection:
                return await run_sql.options(connection=connection).start("INSERT INTO orders VALUES (1)")
        finally:
            await engine.dispose()

    async with af.Node(storage=tmp_path):
        await run_sql("CREATE TABLE orders (id)")
        assert open_store(tmp_path)
        with pytest.raises(StoreError, match="was opened as actorflow's own file"):
            await start_within()
    async with af.Node(storage=tmp_path):
        await (await start_within()).result()

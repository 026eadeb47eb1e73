"""The membership's version, leases, and a change of password."""

import asyncio
import fcntl
import pathlib
import threading
from contextlib import ExitStack, closing

import psycopg
import pytest
from databases import Postgres
from runs_support import sql
from sqlalchemy import text
from support import eventually

from actorflow._store import location
from actorflow._store.driver.database import open_database
from actorflow._store.driver.sql import Tx
from actorflow._store.driver.store import Store
from actorflow._store.queries import nodes
from actorflow._store.records import NodeRow
from actorflow.exceptions import StoreError


@pytest.fixture
async def store(storage):
    store = Store(open_database(location.locate(storage), create=True), timeout=30)
    yield store
    await store.close()


@pytest.fixture
def join(store):
    """Adds a node, and gives its lock file. The node is alive until that is closed."""
    with ExitStack() as stack:

        async def join(name):
            lock = stack.enter_context(location.lock_path(store.database.url, name, create=True).open("wb"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            await store.write(nodes.join, row(name))
            return lock

        yield join


def row(name):
    return NodeRow(name, "app", "here", 1, 0.0, {})


async def test_the_version_rises_when_the_members_change_and_only_then(store, join):
    async def version():
        return (await store.read(nodes.membership_status, None)).version

    await join("a")
    assert await version() == 1
    await store.write(nodes.describe, row("a"))
    assert await version() == 2
    assert await store.write(nodes.renew_leases, ["a", "unknown"]) == 1
    await store.write(nodes.release_node, "a", False, True)  # Its lease holds.
    assert await version() == 2
    await store.write(nodes.release_node, "a", True, True)
    assert await version() == 3


async def test_the_version_is_raised_after_all_else_in_its_transaction(store):
    seen = []

    def look(tx, _):
        seen.append(nodes.membership_status(tx, None).version)

    await store.write(lambda tx: (tx.defer(look, None), nodes.join(tx, row("a")), nodes.join(tx, row("b"))))
    assert (seen, (await store.read(nodes.membership_status, None)).version) == ([0], 1)


async def test_a_leader_has_lapsed_if_it_is_dead_or_no_member(store, join):
    lock = await join("leader")
    statuses = [await store.read(nodes.membership_status, leader) for leader in ("leader", "unknown", None)]
    assert [status.leader_lapsed for status in statuses] == [False, True, True]
    assert not await store.read(nodes.any_lapsed)
    lock.close()
    assert (await store.read(nodes.membership_status, "leader")).leader_lapsed
    assert await store.read(nodes.list_nodes) == nodes.NodeList(live=[], dead={"leader": True})
    assert await store.read(nodes.any_lapsed) is not store.database.leases  # Its lease would still hold.


@pytest.mark.parametrize("storage", ["postgres"], indirect=True)
async def test_many_leases_are_renewed_at_once(store, join):
    for name in "abc":
        await join(name)
    sql("UPDATE {nodes} SET lease = 0")
    assert (await store.read(nodes.membership_status, "a")).leader_lapsed
    assert await store.write(nodes.renew_leases, ["a", "b"]) == 2
    assert not (await store.read(nodes.membership_status, "a")).leader_lapsed
    assert ((await store.read(nodes.list_nodes)).dead, await store.read(nodes.any_lapsed)) == ({"c": False}, True)
    await store.write(nodes.renew_leases, ["c"])
    assert not await store.read(nodes.any_lapsed)


async def test_a_new_password_is_tried_first_and_then_used_for_every_connection():
    server = Postgres()
    rules = pathlib.Path(server.folder, "data", "pg_hba.conf")
    rules.write_text("host all owner 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    with server, psycopg.connect(url := server.new_database(), autocommit=True) as admin:

        def url_with(password):
            return url.replace("test@", f"owner:{password}@")

        admin.execute("CREATE ROLE owner SUPERUSER LOGIN PASSWORD 'first-secret'")
        database = open_database(url_with("first-secret"), create=True)
        engine = database.async_engine()
        with pytest.raises(StoreError, match="password authentication failed") as refused:
            database.use_url(url_with("second-secret"))
        assert "secret" not in str(refused.value)
        with pytest.raises(StoreError, match="in more than its password"):
            database.use_url(url_with("first-secret") + "?application_name=other")
        database.connect().close()

        admin.execute("ALTER ROLE owner PASSWORD 'second-secret'")
        heard, stop = [], threading.Event()
        listening = asyncio.create_task(asyncio.to_thread(database.listen, heard.append, stop.is_set))
        try:
            database.use_url(url_with("second-secret"))
            async with engine.connect() as connection:
                assert await connection.scalar(text("SELECT current_user")) == "owner"
            with closing(database.connect()) as connection:
                tx = Tx(database, connection.cursor(), None, 0)
                await eventually(lambda: database.notify(tx, "hello") or heard)
        finally:
            stop.set()
            await listening
            await engine.dispose()

"""The migration makes the tables that the code uses, and the queries find their rows by index."""

import inspect
import re
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from runs_support import sql
from sqlalchemy import text

from actorflow._store import location, schema
from actorflow._store.driver.database import FORMAT, open_database
from actorflow._store.driver.sql import Statement, Tx
from actorflow._store.queries import inbox, journal, lookups, nodes, runs


def definitions(connection):
    """Every column, constraint and index, in the database's own words."""
    if connection.dialect.name == "sqlite":
        rows = connection.execute(text("SELECT sql FROM sqlite_master WHERE tbl_name != 'af_version' AND sql NOT NULL"))
        return sorted(sorted(re.split(r",?\s*\n\s*|, ", row.sql)) for row in rows)
    query = """
        SELECT indexdef FROM pg_indexes WHERE schemaname = 'actorflow' AND tablename != 'af_version'
        UNION SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default)
        FROM information_schema.columns WHERE table_schema = 'actorflow' AND table_name != 'af_version'
    """
    return sorted(connection.scalars(text(query)))


def test_the_migrations_give_exactly_the_schema(storage):
    database = open_database(location.locate(storage), create=True)
    assert sql("SELECT value FROM {settings} WHERE name = 'format'") == [(str(FORMAT),)]
    with database.migrating() as connection:
        connection.dialect.default_schema_name = "actorflow" if database.leases else "main"
        context = MigrationContext.configure(connection, opts={"version_table": "af_version"})
        assert compare_metadata(context, schema.with_indexes()) == []
        migrated = definitions(connection)  # Alembic's comparison leaves out the conditions of indexes.
        schema.metadata.drop_all(connection)
        schema.metadata.create_all(connection)
        assert definitions(connection) == migrated != []


def searches():
    plain = dict.fromkeys(inspect.signature(lookups._page).parameters, False)
    for index, wanted in [
        ("af_runs_status", ["by_status"]),
        ("af_runs_status", ["by_status", "unserved"]),
        ("af_runs_status", ["by_status", "by_wait", "by_name"]),
        ("af_runs_status", ["by_status", "by_name"]),
        ("af_runs_name", ["by_status", "by_name", "common"]),
        ("af_runs_name", ["by_name"]),
        ("PRIMARY KEY|af_runs_pkey", []),
    ]:
        yield index, lookups._page(**plain | dict.fromkeys(wanted, True))


# Small by nature: a row for each live node.
SMALL = "af_nodes|af_names"
SAMPLES = {"Int": 7, "Float": 7.0, "Str": "rare", "Bytes": b"7", "Ints": [7], "Strs": ["rare"]}
HISTORY = """
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 5000)
    INSERT INTO {runs} (key, id, name, status, home, code, fingerprint, epoch, generation, seed, mail, deaths,
        tied, priority, created_at)
    SELECT n, 'run' || n, 'common', 'SUCCESSFUL', 'app:common', ?, ?, 1, 0, n, 0, 0, 0, 0, n FROM numbers
"""


def plan_of(tx, statement, **given):
    kinds = inspect.signature(statement._build).parameters.items()
    values = tuple(given.get(name, SAMPLES[kind.annotation]) for name, kind in kinds if name != "insert")
    query, arrange = statement.compiled(tx.dialect, tx.style)
    explain = "EXPLAIN" if tx.database.leases else "EXPLAIN QUERY PLAN"
    return "\n".join(row[-1] for row in tx.raw(f"{explain} {query}", arrange(values)).fetchall())


@pytest.fixture
def tx(storage):
    database = open_database(location.locate(storage), create=True)
    sql(HISTORY, b"", b"")
    with closing(database.connect()) as connection:
        if database.leases:
            connection.execute("ANALYZE actorflow.af_runs; SET enable_seqscan = off")
        yield Tx(database, connection.cursor(), None, 0)


def test_the_work_of_a_node_and_searches_never_scan_a_table(tx):
    modules = (runs, journal, inbox, nodes, lookups)
    found = [(name, item) for module in modules for name, item in vars(module).items() if isinstance(item, Statement)]
    assert len(found) > 40
    plans = {name: plan_of(tx, statement) for name, statement in found}
    scan = re.compile(rf"(SCAN|Seq Scan on) (?!{SMALL})af_")
    assert {name: plan for name, plan in plans.items() if scan.search(plan)} == {}
    for name in ("_due", "_claim", "_claim_suspect", "_take_pokes"):
        assert "af_runs_due" in plans[name], plans[name]
    for index, statement in searches():
        plan = plan_of(tx, statement, before=2**62, floor=0)
        assert re.search(index, plan), plan
        assert "TEMP B-TREE" not in plan

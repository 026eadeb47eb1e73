"""The checked-in SQL is current and valid, and is all that a program needs."""

import ast
import importlib
import re
from contextlib import closing

import pytest
from runs_support import sql
from sqlalchemy import select

from actorflow._store import location, schema
from actorflow._store.driver.database import open_database
from actorflow._store.driver.sql import Tx
from actorflow._store.records import RunEpoch
from actorflow._store.statements import _compiler
from actorflow._store.statements._rendering import Definition

SAMPLES = {"int": 7, "float": 7.0, "str": "7", "bytes": b"7", "list[int]": [7], "list[str]": ["7"]}


def meaning(source):
    """A module's statements, whatever its formatting and the whitespace between the tokens of its SQL."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = " ".join(re.findall(r"'[^']*'|\w+|\S", node.value))
    return list(map(ast.unparse, tree.body))


def test_the_compiled_sql_is_current():
    generated = _compiler.generate()
    assert {path.name for path in _compiler.OUTPUT.glob("[a-z]*.py")} == set(generated), "run `make sql`"
    for name, source in generated.items():
        assert meaning((_compiler.OUTPUT / name).read_text()) == meaning(source), f"{name} is stale: run `make sql`"


def test_a_row_must_be_named_as_the_columns_that_are_selected():
    def swapped():
        return select(schema.runs.c.epoch, schema.runs.c.key)

    swapped.__annotations__["return"] = f"Many[{RunEpoch.__name__}]"
    with pytest.raises(ValueError, match=r"swapped selects \['epoch', 'key'\], but RunEpoch has \['key', 'epoch'\]"):
        _compiler._row_maker(Definition(swapped))


def test_the_database_accepts_every_statement_in_every_form(storage):
    database = open_database(location.locate(storage), create=True)
    sql("INSERT INTO {nodes} VALUES ('7', '', '', 0, 0, 0, '')")  # The sample's owner.
    sql("DELETE FROM {membership}")  # One statement adds its row.
    with closing(database.connect()) as connection:
        for area, module in _compiler.areas().items():
            compiled = importlib.import_module(f"actorflow._store.compiled.{area}")
            for definition in _compiler.definitions(module):
                statement = getattr(compiled, definition.name.upper())
                values = tuple(SAMPLES[value.type] for value in definition.values)
                tx = Tx(database, connection.cursor(), "BEGIN", 0)
                if definition.kind == "Each":
                    tx.each(statement, [values, values], whole=True)
                    tx.each(statement, [values])
                elif definition.kind == "Count":
                    tx.run(statement, *values)
                else:
                    tx.all(statement, *values)
                connection.rollback()


def test_a_first_workflow_on_a_new_store_loads_neither_sqlalchemy_nor_alembic(storage, project):
    source = """
        import asyncio, sys
        import actorflow as af
        from actorflow import workflow

        @af.remote
        async def double(number):
            return 2 * number

        @workflow.define
        async def job():
            return await double.remote(21)

        async def main():
            async with af.Node():
                run = await job.start()
                print(await run.result(), len(await run.steps()), len(await workflow.find(status="SUCCESSFUL")))
            print([name for name in sys.modules if name.partition(".")[0] in ("sqlalchemy", "alembic")])

        asyncio.run(main())
    """
    assert project.run(source).stdout == "42 1 1\n[]\n"

"""Statements that are written once in SQLAlchemy Core, compiled once for each database, and run on the bare driver.

A statement is a function whose parameters stand for the values. Their annotations give the SQL types.
"""

from __future__ import annotations

import importlib
import inspect
import itertools
import json
import operator
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, Select, literal_column, select, text
from sqlalchemy.dialects import registry
from sqlalchemy.sql import column, table

from actorflow._store.records import Topic

if TYPE_CHECKING:
    from actorflow._store.driver.database import Database

Int = ColumnElement[int]
Float = ColumnElement[float]
Str = ColumnElement[str]
Bytes = ColumnElement[bytes]
# Lists, for `column.in_(...)`.
Ints = Select[Any]
Strs = Select[Any]
Insert = Callable[..., Any]  # The dialect's own `insert`, which has `on_conflict_do_nothing`.
Row = tuple[Any, ...]
SCHEMA = "actorflow"

_TYPES = {"Int": "BIGINT", "Float": "DOUBLE PRECISION", "Str": "TEXT", "Bytes": "BYTEA"}
_ROWS = "@@rows@@"
_MOST_ROWS = 1024  # SQLite takes 32,766 values in a statement.
_MARK = re.compile(r"@@(\d+)@@")


class Compiled(NamedTuple):
    sql: str
    arrange: Callable[[Row], Sequence[Any]]


class Statement:
    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._compiled: dict[tuple[str, str, bool], Compiled] = {}

    def compiled(self, dialect: str, style: str, bulk: bool = False) -> Compiled:
        """With `bulk`, each value is an array, and the statement acts once for each of their rows."""
        if (compiled := self._compiled.get((dialect, style, bulk))) is None:
            compiled = self._compiled[dialect, style, bulk] = self._compile(dialect, style, bulk)
        return compiled

    def inserts(self) -> bool:
        return self.compiled("sqlite", "qmark").sql.startswith("INSERT")

    def _compile(self, name: str, style: str, bulk: bool) -> Compiled:
        dialect = registry.load(name)(paramstyle="qmark")
        kinds = {key: item.annotation for key, item in inspect.signature(self._build).parameters.items()}
        arguments: dict[str, Any] = {}
        if kinds.pop("insert", None):
            arguments["insert"] = importlib.import_module(f"sqlalchemy.dialects.{name}").insert
        given = table("af_given", *(column(f"v{index}") for index in range(len(kinds))), schema="@@given@@")
        for index, (key, kind) in enumerate(kinds.items()):
            arguments[key] = given.c[index] if bulk else _placeholder(name, kind, index)
        statement = self._build(**arguments)
        if statement.is_insert:  # Else a counted key is left for SQLAlchemy to fetch, and compiled as NULL.
            statement = statement.inline()
        sql = str(
            statement.compile(
                dialect=dialect,
                schema_translate_map={None: SCHEMA} if name == "postgresql" else None,
                render_schema_translate=name == "postgresql",
                compile_kwargs={"literal_binds": True},
            )
        )
        if bulk:
            arrays = ", ".join(f"CAST(@@{i}@@ AS {_TYPES[kind]}[])" for i, kind in enumerate(kinds.values()))
            source = f"unnest({arrays}) AS af_given({', '.join(given.c.keys())})"
            if name == "sqlite":
                renamed = ", ".join(f"column{index + 1} AS v{index}" for index in range(len(kinds)))
                source = f"(SELECT {renamed} FROM (VALUES {_ROWS})) AS af_given"
            sql = sql.replace('"@@given@@".af_given.', "af_given.").replace('"@@given@@".af_given', source)
        order = [int(index) for index in _MARK.findall(sql)]
        lists = {index for index, kind in enumerate(kinds.values()) if kind not in _TYPES and name == "sqlite"}
        places = iter(range(1, len(order) + 1))
        sql = _MARK.sub(lambda _: {"qmark": "?", "numeric_dollar": f"${next(places)}"}.get(style, "%s"), sql)
        if lists or len(order) < 2:
            return Compiled(sql, lambda row: [json.dumps(row[i]) if i in lists else row[i] for i in order])
        return Compiled(sql, operator.itemgetter(*order))


def _placeholder(dialect: str, kind: str, index: int) -> Any:
    mark = f"@@{index}@@"
    if kind in _TYPES:
        return literal_column(mark if dialect == "sqlite" else f"CAST({mark} AS {_TYPES[kind]})")
    if dialect == "sqlite":
        return select(column("value")).select_from(text(f"json_each({mark})"))
    return select(literal_column(f"unnest(CAST({mark} AS {_TYPES[kind[:-1]]}[]))"))


def _with_rows(sql: str, rows: Sequence[Row]) -> tuple[str, Sequence[Any]]:
    """For SQLite, where `executemany` gives up the GIL for each row and must win it back from a busy loop.

    Rows of nulls, which such a statement passes over, round the count up, so that few forms of it are prepared.
    """
    width, count = len(rows[0]), len(rows) + -len(rows) % (1 << max(len(rows).bit_length() - 3, 0))
    values = [*itertools.chain.from_iterable(rows), *[None] * (width * (count - len(rows)))]
    return sql.replace(_ROWS, ",".join([f"({','.join('?' * width)})"] * count)), values


def _array(values: Sequence[Any]) -> str:
    """PostgreSQL's text for an array. psycopg would take ten times as long over it."""
    kind = next((type(value) for value in values if value is not None), int)
    if issubclass(kind, bytes):
        parts = ["NULL" if value is None else f'"\\\\x{value.hex()}"' for value in values]
    elif issubclass(kind, str):
        parts = ["NULL" if v is None else '"' + v.replace("\\", "\\\\").replace('"', '\\"') + '"' for v in values]
    else:
        parts = ["NULL" if value is None else repr(+value) for value in values]
    return f"{{{','.join(parts)}}}"


class Tx:
    """One transaction, begun by its first statement. Operations are plain functions of one."""

    def __init__(self, database: Database, cursor: Any, begin: str | None, now: float) -> None:
        self.database, self.now = database, now
        self.dialect, self.style = database.dialect, database.style
        self.begun = False
        self.solitary = False  # It holds one operation, perhaps for many callers.
        self.topics = Topic(0)  # To ring once it has committed.
        self.woken: list[int] = []  # Runs that have news.
        self.node: str | None = None  # The member on whose behalf it runs, which hears of its own runs directly.
        self._cursor, self._begin = cursor, begin
        self._deferred: dict[Callable[[Tx, list[Any]], None], list[Any]] = {}

    def _begun_cursor(self) -> Any:
        if self._begin and not self.begun:
            self._cursor.execute(self._begin)
            self.begun = True
        return self._cursor

    def raw(self, sql: str, values: Sequence[Any], many: bool = False) -> Any:
        cursor = self._begun_cursor()
        (cursor.executemany if many else cursor.execute)(sql, values)
        return cursor

    def _fetch(self, sql: str, values: Sequence[Any]) -> list[Row]:
        return self.database.fetch(self._begun_cursor(), sql, values)

    def _change(self, sql: str, values: Sequence[Any]) -> int:
        return self.raw(sql if self._begin else self.database.durably(sql), values).rowcount  # type: ignore[no-any-return]

    def run(self, statement: Statement, *values: Any) -> int:
        """Gives the number of rows changed."""
        sql, arrange = statement.compiled(self.dialect, self.style)
        return self._change(sql, arrange(values))

    def all(self, statement: Statement, *values: Any) -> list[Row]:
        sql, arrange = statement.compiled(self.dialect, self.style)
        return self._fetch(sql, arrange(values))

    def one(self, statement: Statement, *values: Any) -> Any:
        """The first row, or None."""
        return next(iter(self.all(statement, *values)), None)

    def column(self, statement: Statement, *values: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, *values)]

    def each(self, statement: Statement, rows: Sequence[Row], *, whole: bool = False) -> int:
        """Run a statement for each row, in one exchange. Gives the number of rows changed.

        `whole` says that the operation writes nothing else, so that alone it needs no BEGIN and COMMIT.
        """
        if not rows:
            return 0
        bulk = len(rows) > 1
        if bulk and self.dialect == "sqlite" and not (whole and statement.inserts() and len(rows) <= _MOST_ROWS):
            sql, arrange = statement.compiled(self.dialect, self.style)
            return self.raw(sql, list(map(arrange, rows)), many=True).rowcount  # type: ignore[no-any-return]
        sql, arrange = statement.compiled(self.dialect, self.style, bulk)
        if not bulk:
            values = arrange(rows[0])
        elif self.dialect == "sqlite":
            sql, values = _with_rows(sql, rows)
        else:
            values = arrange(tuple(map(_array, zip(*rows, strict=True))))
        if whole and self.solitary and not self.begun:
            return self.database.run_often(self._cursor, self.database.durably(sql), values)
        return self._change(sql, values)

    def defer(self, action: Callable[[Tx, list[Any]], None], item: Any) -> None:
        """Just before the commit, call `action` once with all the items that were deferred to it."""
        self._deferred.setdefault(action, []).append(item)

    def commit(self) -> None:
        while self._deferred:
            action, items = self._deferred.popitem()
            action(self, items)
        if self.begun:
            self._cursor.execute("COMMIT")


class ForeignTx(Tx):
    """Operations inside a transaction of the application's, on its synchronous SQLAlchemy connection."""

    def __init__(self, database: Database, connection: Any, now: float) -> None:
        super().__init__(database, connection, None, now)
        self.style = connection.dialect.paramstyle

    def raw(self, sql: str, values: Sequence[Any], many: bool = False) -> Any:
        return self._cursor.exec_driver_sql(sql, [tuple(row) for row in values] if many else tuple(values))

    def _fetch(self, sql: str, values: Sequence[Any]) -> list[Row]:
        return self.raw(sql, values).fetchall()  # type: ignore[no-any-return]


class Batched:
    """An operation that serves all its callers in a transaction at once: it takes a list and gives a list.

    Within a transaction the batched operations run by `rank`, and the others, which have rank 0, in the order sent.
    """

    def __init__(self, function: Callable[[Tx, list[Any]], Sequence[Any]], rank: int) -> None:
        self.function, self.rank = function, rank


def batched(rank: int) -> Callable[[Callable[[Tx, list[Any]], Sequence[Any]]], Batched]:
    return lambda function: Batched(function, rank)

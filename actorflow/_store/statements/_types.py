"""The annotations that tell the compiler what a statement takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from sqlalchemy import ColumnElement, FromClause, Select, Table
from sqlalchemy.dialects import postgresql

T_co = TypeVar("T_co", covariant=True)
Expression = ColumnElement[Any]
Condition = ColumnElement[bool]

# Parameters. Add `| None` to one that may be null.
Int = ColumnElement[int]
Float = ColumnElement[float]
Str = ColumnElement[str]
Bytes = ColumnElement[bytes]
# Lists, for `column.in_(...)`.
Ints = Select[Any]
Strs = Select[Any]
# Not a value: the dialect's own `insert`, which has `on_conflict_do_nothing`.
Insert = Callable[[Table], postgresql.Insert]


class Given(Generic[T_co]):
    """A parameter that is a `NamedTuple`. Each of its attributes stands for that field's value."""

    def __init__(self, fields: Mapping[str, Expression]) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Expression:
        return self._fields[name]

    def _asdict(self) -> dict[str, Expression]:
        return dict(self._fields)


class Count(Protocol):
    """A statement that gives the number of rows that it changed."""

    @property
    def is_insert(self) -> bool: ...


class Each(Count, Protocol):
    """The same, but it takes a list with the values for many executions, which go in one exchange."""


class Many(Count, Protocol[T_co]):
    """A statement that gives a list of rows: `NamedTuple`s whose fields are named as its columns, or single values."""


class Maybe(Count, Protocol[T_co]):
    """A statement that gives its first row, or None."""


class One(Count, Protocol[T_co]):
    """A statement that always has a row."""


def columns(table: FromClause, row: type[NamedTuple]) -> list[Expression]:
    """The table's columns that are named as the row's fields."""
    return [table.c[name] for name in row._fields]


def unindexed(text: Expression) -> Expression:
    """A text column as an expression, which keeps the query planner from choosing that column's index."""
    return text.concat("")

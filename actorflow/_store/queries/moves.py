"""Moving unfinished runs to new code or another home, while their owners finish the steps under way."""

from __future__ import annotations

from typing import Any, NamedTuple

from sqlalchemy import select, update

from actorflow._store import schema
from actorflow._store.driver.sql import Bytes, Int, Ints, Statement, Str, Tx
from actorflow._store.queries import control, inbox, runs
from actorflow._store.records import ACTIVE, ENDED, RunRow, Topic

table = schema.runs


class Destination(NamedTuple):
    route: str
    code: bytes


@Statement
def _move(key: Int, route: Str, code: Bytes) -> Any:
    unfinished = (table.c.key == key, table.c.status.concat("").not_in(ENDED))
    return update(table).where(*unfinished).values(route=route, code=code).returning(table.c.seed)


def move(tx: Tx, key: int, destination: Destination, graph: bytes | None) -> None:
    """Change where a run goes on. Its epoch stays, so its owner can still record the steps that it is running."""
    for seed in tx.column(_move, key, *destination):
        if graph is not None:
            control.replace_input(tx, key, graph, seed)
        inbox.poke(tx, key)
        tx.topics |= Topic.WORK | Topic.OWNERS


@Statement
def _active_in(route: Str) -> Any:
    return select(table.c.key, table.c.code).where(table.c.status.in_(ACTIVE), table.c.route.concat("") == route)


def move_route(tx: Tx, route: str, new_home: str) -> None:
    for key, code in tx.all(_active_in, route):
        move(tx, key, Destination(new_home, code), None)


@Statement
def _destinations(keys: Ints) -> Any:
    return select(table.c.key, table.c.route, table.c.code).where(table.c.key.in_(keys))


def destinations(tx: Tx, keys: list[int]) -> dict[int, Destination]:
    return {key: Destination(route, code) for key, route, code in tx.all(_destinations, keys)}


@Statement
def _children(parents: Ints) -> Any:
    return select(*runs.COLUMNS).where(table.c.parent.in_(parents), runs.ENDS_WITH_ITS_PARENT)


def unfinished_children(tx: Tx, parents: list[int]) -> list[RunRow]:
    return list(map(RunRow._make, tx.all(_children, parents)))

"""Statements on the store's settings and its version."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    select,
)

from actorflow._store.schema import (
    membership,
    settings,
    version,
)
from actorflow._store.statements._types import (
    Count,
    Given,
    Insert,
    Many,
    Str,
    columns,
)


class Setting(NamedTuple):
    name: str
    value: str


def all_settings() -> Many[Setting]:
    return select(*columns(settings, Setting))


def add_setting(insert: Insert, setting: Given[Setting]) -> Count:
    return insert(settings).values(setting._asdict())


def stamp_revision(insert: Insert, revision: Str) -> Count:
    """Tell Alembic which migration a new store's tables are equal to."""
    return insert(version).values(version_num=revision)


def add_membership_version(insert: Insert) -> Count:
    return insert(membership).values(id=1, version=0)

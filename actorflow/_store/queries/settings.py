"""The store's settings: its format, its id and its secret."""

from collections.abc import Mapping

from actorflow._store.compiled import settings as sql
from actorflow._store.driver.sql import Tx


def read_settings(tx: Tx) -> dict[str, str]:
    return {setting.name: setting.value for setting in sql.all_settings(tx)}


def add_first_rows(tx: Tx, settings: Mapping[str, str], revision: str) -> None:
    """Give a new store the rows that the migrations up to `revision` would have."""
    for name, value in settings.items():
        sql.add_setting(tx, sql.Setting(name, value))
    sql.add_membership_version(tx)
    sql.stamp_revision(tx, revision)

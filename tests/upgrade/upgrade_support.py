"""Loading the stores that release 0.1.0 wrote."""

import base64
import json
import lzma
from pathlib import Path

from sqlalchemy import MetaData

from actorflow._store import location
from actorflow._store.driver import database

HERE = Path(__file__).parent


def _bytes(item):
    return base64.b64decode(item["base64"]) if item.keys() == {"base64"} else item


def _fill(url, tables):
    """Make the tables of format 1, and put these rows in them."""
    old = database.database_at(location.locate(url))
    old.prepare()
    with old.migrating() as connection:
        database.run_migrations(old, connection, "0001")
        (metadata := MetaData()).reflect(connection)
        for table in metadata.sorted_tables:
            if rows := tables.get(table.name):
                connection.execute(table.insert(), rows)
        for name in ("af_tickets", "af_actor_calls") if old.leases else ():
            connection.exec_driver_sql(f"SELECT setval(pg_get_serial_sequence('{name}', 'id'), max(id)) FROM {name}")


class OldStore:
    """One of the stores, with its files in a project's folder, and the effects of its steps before and since."""

    def __init__(self, name, url, project):
        dump = json.loads(lzma.decompress((HERE / "stores" / f"{name}.json.xz").read_bytes()), object_hook=_bytes)
        _fill(url, dump["tables"])
        for path, data in dump["files"].items():
            project.write(path, "").write_bytes(data)
        self.statuses = {run["id"]: run["status"] for run in dump["tables"]["af_runs"]}
        self._before, self._project = dump["effects"], project

    def _effects_since(self, workflow_id):
        effects = map(json.loads, self._project.lines("effects"))
        return [effect for effect in effects if effect[0] == workflow_id]

    def effects(self, workflow_id):
        """What a run's steps have done since the upgrade, sorted.

        An effect whose step key had been used before is marked as done "again", as an outside service would see it.
        """
        before = {key for *_, key in self._before if key}
        return sorted(
            f"{label} again" if key in before else label for _, label, key in self._effects_since(workflow_id)
        )

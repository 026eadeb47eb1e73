"""A store is not migrated under a node of an earlier release."""

import signal

import pytest
from runs_support import sql

from actorflow._store import location
from actorflow._store.driver import database
from actorflow.exceptions import StoreError

NODE = """
    import asyncio
    import actorflow as af

    @af.durable
    class Light:
        def ping(self): ...

    async def main():
        async with af.Node():
            await Light.get(1).ping.remote()
            print("ready", flush=True)
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.fixture
def old_node(storage, project):
    process = project.start(project.write("node.py", NODE))
    assert process.stdout.readline() == "ready\n"
    return process


def upgrade():
    """Open the store as a release with one more migration would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "FORMAT", database.FORMAT + 1)
        return database.open_database(location.locate(None), create=False)


def test_a_live_or_frozen_node_is_named_and_a_dead_one_is_no_obstacle(old_node):
    [(node_id,)] = sql("SELECT id FROM {nodes}")
    with pytest.raises(StoreError, match=rf"{node_id} \(process {old_node.pid} on .*Stop them"):
        upgrade()
    if location.file_of(location.locate(None)) is None:
        old_node.send_signal(signal.SIGSTOP)
        sql("UPDATE {nodes} SET lease = 0")
        with pytest.raises(StoreError, match=node_id):
            upgrade()
    old_node.kill()
    old_node.wait()
    assert upgrade()


@pytest.mark.parametrize("storage", ["postgres"], indirect=True)
def test_a_node_on_another_machine_counts_until_its_lease_runs_out(old_node):
    old_node.kill()
    old_node.wait()
    [(node_id,)] = sql("UPDATE {nodes} SET lease = lease + 600 RETURNING id")
    location.lock_path(location.locate(None), node_id).unlink()
    with pytest.raises(StoreError, match=node_id):
        upgrade()
    sql("UPDATE {nodes} SET lease = 0")
    assert upgrade()

"""A store that holds many runs or keys: the cost of one more, of doing nothing, and of listing."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import uvloop
from definitions import Account, echo, on_node, sequence
from measuring import duration, duration_async, expect, main, process_tree, timed, tree_memory

from actorflow import workflow

BATCH = 1000
PAGE = 50
# The node is given this long to unload what is idle, and is then watched.
SETTLE_SECONDS = 30
WATCH_SECONDS = 10


async def fill(size, create):
    """Creates `size` things, a batch at a time, and returns the microseconds for each."""
    await create("warm-up")
    samples = []
    with timed(samples):
        for first in range(0, size, BATCH):
            await asyncio.gather(*[create(f"item-{index}") for index in range(first, min(first + BATCH, size))])
    return sum(samples) / size * 1e6


async def fill_with_finished_runs(size):
    """One batch is really run. The rest are later copies of its rows, which takes seconds in place of minutes."""
    await fill(BATCH, lambda name: sequence.options(workflow_id=name)(1))
    await asyncio.to_thread(copy_runs, size // BATCH)


def copy_runs(times):
    with closing(sqlite3.connect(Path(os.environ["ACTORFLOW_STORAGE"], "actorflow.db"), timeout=60)) as store:
        last, span = store.execute("SELECT max(key), max(key) - min(key) + 1 FROM af_runs").fetchone()
        for table, key in (("af_runs", "key"), ("af_events", "run")):
            changed = {key: f"{key} + :copy * {span}", "id": "id || '-' || :copy"}
            columns = ", ".join(changed.get(row[1], row[1]) for row in store.execute(f"PRAGMA table_info({table})"))
            for copy in range(1, times):
                with store:
                    store.execute(
                        f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE {key} <= {last}", {"copy": copy}
                    )


def cpu_seconds():
    return sum(times.user + times.system for times in (process.cpu_times() for process in process_tree()))


async def at_rest():
    busy_memory = tree_memory()
    await asyncio.sleep(SETTLE_SECONDS)
    before = cpu_seconds()
    await asyncio.sleep(WATCH_SECONDS)
    share = (cpu_seconds() - before) / WATCH_SECONDS
    return {"busy memory": busy_memory, "idle memory": tree_memory(), "idle CPU": share * 100}


async def waiting_runs(size):
    figures = {"value": await fill(size, lambda name: echo.options(workflow_id=name).start())} | await at_rest()
    oldest = workflow.handle("item-0")
    await oldest.send("go", "awake")
    expect(await oldest.result(timeout=60), "awake")
    return figures


async def durable_keys(size):
    async def deposit(key):
        return await Account.get(key).deposit.remote(1)

    figures = {"value": await fill(size, deposit)} | await at_rest()
    expect(await deposit("item-0"), 2)
    return figures


async def listing(size):
    async def milliseconds_to_find(found, **filters):
        async def find():
            expect(len(await workflow.find(limit=PAGE, **filters)), found)

        return await duration_async(find, rounds=50) * 1e3

    await fill_with_finished_runs(size)
    command = [Path(sys.executable).with_name("actorflow"), "workflow", "list", "--json"]
    seconds = await asyncio.to_thread(duration, lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
    return {
        "value": await milliseconds_to_find(PAGE),
        # No run has failed, so without an index this reads them all.
        "by status": await milliseconds_to_find(0, status=workflow.FAILED),
        "command": seconds * 1e3,
    }


if __name__ == "__main__":
    main(globals(), lambda work: uvloop.run(on_node(work)))

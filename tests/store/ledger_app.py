"""An application for tests on several nodes. Its steps note their effects in the working directory."""

import asyncio
import os
import signal
import sys

import actorflow as af
from actorflow import workflow
from actorflow._model import runtime
from actorflow._store.queries import journal


def note(*words):
    with open("effects", "a") as effects:
        effects.write(" ".join(map(str, words)) + "\n")


@af.remote
async def entry(name, number):
    note(name, number, os.getpid())
    await asyncio.sleep(0.02)
    return number


@af.remote
async def held(name):
    note(name, "held", os.getpid())
    while not os.path.exists(f"go-{os.getpid()}") and not os.path.exists("go"):
        await asyncio.sleep(0.02)
    return os.getpid()


@workflow.define(name="count")
async def count(name, length):
    return sum([await entry.remote(name, number) for number in range(length)])


@workflow.define(name="order")
async def order(name):
    total = await count(name, 5)
    await workflow.publish("total", total)
    return [total, await workflow.receive("reply"), await workflow.receive("reply")]


@workflow.define(name="hold")
async def hold(name):
    await entry.remote(name, 0)
    pid = await held.remote(name)
    await entry.remote(name, 1)
    return pid


def freeze(tx, key, inside):
    if not os.path.exists("frozen"):
        assert not inside or journal.owns(tx, key, 0)  # It locks the run's row.
        open("frozen", "w").close()
        os.kill(os.getpid(), signal.SIGSTOP)


async def main(mode):
    async with af.Node():
        if mode != "serve":
            run = await hold.options(workflow_id="a").start("a")
            while len(await run.steps()) < 2:
                await asyncio.sleep(0.02)
            await runtime.active.storage.store.write(freeze, run._key, mode == "inside")
            print(await run.result(), await count("later", 2))
        else:
            await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

"""A little of everything, once a second, until the file `stop` appears. Every answer is checked."""

import asyncio
import gc
import itertools
import os
import sys
import time
from pathlib import Path

import aiohttp
import numpy as np

import actorflow as af
from actorflow import serve, workflow

RETENTION = 120
line = workflow.Queue("line", concurrency=4, per_key=1)


@af.remote
async def count_objects():
    """Python's own count shows a leak long before the size of the process does."""
    gc.collect()
    Path(f"objects-{os.getpid()}.new").write_text(str(sys.getallocatedblocks()))
    os.replace(f"objects-{os.getpid()}.new", f"objects-{os.getpid()}")


@af.remote
async def announce(number):
    await workflow.emit("progress", number)
    return number + 1


@af.remote
def double(number):
    return 2 * number


@af.remote(retry_exceptions=True, max_retries=1, retry_delay=0.01)
def refuse(number):
    raise ValueError(number)


@af.remote
def spread(number):
    return np.full(100_000, number)


@af.remote
def last(values):
    return int(values[-1])


@af.remote
def count_up(count):
    yield from range(count)


@af.remote
async def dawdle():
    await asyncio.sleep(60)


@af.remote
class Box:
    def __init__(self, value):
        self.value = value

    async def open(self):
        return self.value


@af.durable
class Tally:
    def __init__(self):
        self.total = 0

    async def add(self, amount):
        self.total += amount
        return self.total


@serve.deployment
class Echo:
    async def __call__(self, request):
        return {"number": int(request.query_params["number"])}

    def negate(self, number):
        return -number


@workflow.define
async def part(number):
    return await double.remote(number)


@workflow.define
async def order(number):
    total = await announce.remote(number) + await part(number)
    await workflow.publish("stage", "waiting")
    total += await workflow.receive("approval", timeout=600)
    await asyncio.sleep(0.05)
    return await Tally.get(number).add.remote(total)


@workflow.define
async def doomed(number):
    async with workflow.saga() as saga:
        saga.undo(double, number)
        await refuse.remote(number)


@workflow.define
async def bulky(number):
    value = await last.remote(spread.remote(number))
    await asyncio.sleep(8)  # Long enough to be unloaded.
    return value


@workflow.define
async def census():
    await count_objects.remote()


async def fails(kind, awaitable):
    try:
        await awaitable
    except kind:
        return True
    return False


async def approved_order(number):
    run = await order.options(workflow_id=f"order-{number}", queue=line, key=str(number)).start(number)
    assert await run.get("stage") == "waiting"
    assert await run.send("approval", 5, key="once")
    assert [item.value async for item in run.stream("progress")] == [number]
    assert await run.result() == 3 * number + 6


async def unhappy_runs(number):
    assert await fails(ValueError, doomed(number))
    run = await order.start(-number)
    await run.get("stage")
    await run.cancel()
    assert await fails(workflow.WorkflowCancellationError, run.result())


async def tasks_and_actors(number):
    assert await asyncio.gather(*map(double.remote, range(5))) == [0, 2, 4, 6, 8]
    assert await last.remote(spread.remote(number)) == await last.remote(af.put(np.full(200_000, number))) == number
    assert [await ref async for ref in count_up.remote(3)] == [0, 1, 2]
    assert await fails(ValueError, refuse.remote(number))
    af.cancel(ref := dawdle.remote())
    assert await fails(af.exceptions.TaskCancelledError, ref)
    assert await Box.remote(number).open.remote() == number
    assert await Tally.get(f"direct-{number}").add.options(key="once").remote(3) == 3


async def seldom(number):
    assert await Box.options(mode="process", name=f"box-{number % 7}").remote(number).open.remote() == number
    assert await bulky(number) == number
    await census()
    await count_objects.remote()


async def keep_busy():
    url = await serve.start_async(http_options={"port": 0})
    echo = await serve.run_async(Echo.bind())
    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        for number in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count(1)):
            began = time.monotonic()
            async with asyncio.timeout(120):
                await approved_order(number)
                await tasks_and_actors(number)
                if number % 4 == 0:
                    await unhappy_runs(number)
                assert await echo.negate.remote(number) == -number
                for headers in ({}, {"Connection": "close"}):
                    async with http.get(url, params={"number": number}, headers=headers) as reply:
                        assert await reply.json() == {"number": number}
            if number % 30 == 1:
                group.create_task(seldom(number))
            await asyncio.sleep(began + float(os.environ.get("SOAK_PERIOD", 1)) - time.monotonic())
    await serve.shutdown_async()
    print(number)


async def embedded():
    async with af.Node(num_cpus=1, retention=RETENTION):
        await keep_busy()


def joined():
    af.init(address="auto")
    asyncio.run(keep_busy())


if __name__ == "__main__":
    import steady_app

    steady_app.joined() if sys.argv[1] == "manager" else asyncio.run(steady_app.embedded())

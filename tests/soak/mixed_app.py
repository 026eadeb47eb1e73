"""What the mixed soak runs. As a program it is a client, which notes every call and its outcome in the file `calls`."""

import asyncio
import itertools
import json
import os
import random
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
from soaked_app import effect
from transfers import ACCOUNTS, transfer

import actorflow as af
from actorflow import serve, workflow
from actorflow.exceptions import ActorflowError, NoClusterError

HANG_TIMEOUT = 240  # A call that takes longer has hung.
JARS = 8
BULK = 400_000  # Enough for a file in shared memory.


def note(*fields):
    with open("calls", "a") as log:
        log.write(json.dumps(fields) + "\n")


@af.remote
async def on_the_loop(index, previous):
    token, _ = effect(index, previous, None)
    await asyncio.sleep(0.2)
    return token


@af.remote(max_retries=-1)
def in_a_worker(index, previous):
    token, _ = effect(index, previous, None)
    time.sleep(0.1)
    return token


@af.remote(max_retries=0)
def at_most_once(number):
    note("once", number)
    time.sleep(0.05)


@af.remote
def fill(number):
    time.sleep(0.1)
    return bytes([number % 256]) * 3 * BULK


@af.remote
def measure(data):
    return data[0], len(data)


@af.remote(max_restarts=-1, max_task_retries=3)
class Doubler:
    def double(self, number):
        return 2 * number


@af.durable(name="soak-jar")
class Jar:
    def __init__(self):
        self.coins = Counter()

    async def drop(self, coin):
        self.coins[coin] += 1
        await asyncio.sleep(0.01)
        return self.coins[coin]

    def read(self):
        return self.coins


@serve.deployment(num_replicas=2)
class Negator:
    def __init__(self):
        Path(f"replica-{os.getpid()}").touch()

    async def __call__(self, request):
        return await self.negate(int(request.query_params["number"]))

    async def negate(self, number):
        await asyncio.sleep(0.2)
        return -number


@af.remote
async def ask_deployment(number):
    return await serve.get_app_handle("default").negate.remote(number)


@workflow.define(name="soak-errand")
async def errand(number, source, target, amount):
    tokens = [await on_the_loop.remote(0, None)]
    tokens.append(await in_a_worker.remote(1, tokens[-1]))
    outcome = await transfer(number, source, target, amount)
    with suppress(af.exceptions.WorkerCrashedError, af.exceptions.NodeDiedError):
        await at_most_once.remote(number)
    tokens.append(await on_the_loop.remote(2, tokens[-1]))
    with suppress(ActorflowError):
        assert await ask_deployment.remote(number) == -number
    approval = await workflow.receive("approval")
    await asyncio.sleep(0.1)
    tokens.append(await in_a_worker.remote(3, tokens[-1]))
    return tokens, outcome, approval


async def call(kind, awaitable):
    """Says whether it returned."""
    try:
        async with asyncio.timeout(HANG_TIMEOUT) as limit:
            await awaitable
    except (ActorflowError, aiohttp.ClientError) as error:
        note("raised", kind, type(error).__name__, str(error)[:300])
    except Exception:
        note("hung" if limit.expired() else "wrong", kind, sys.argv[1], traceback.format_exc())
    else:
        note("returned", kind)
        return True
    return False


class Client:
    def __init__(self, serial, port):
        self.numbers, self.chance, self.port = itertools.count(serial * 100_000), random.Random(serial), port
        self.doubler = None

    async def run(self, number):
        note("run asked", *(order := (number, *self.chance.sample(range(ACCOUNTS), 2), self.chance.randint(1, 60))))
        run = await errand.options(workflow_id=f"errand-{number}").start(*order)
        note("run accepted", number)
        await asyncio.sleep(self.chance.uniform(0, 2))
        assert await run.send("approval", "in time", key="approval")
        note("message accepted", number)
        assert (await run.result())[2] == "in time"

    async def durable_call(self, number):
        note("coin asked", number)
        for _ in range(2):
            assert await Jar.get(number % JARS).drop.options(key=str(number)).remote(number) == 1
            note("coin accepted", number)

    async def task(self, number):
        assert await measure.remote(fill.remote(number)) == (number % 256, 3 * BULK)

    async def actor_call(self, number):
        doubler, self.doubler = self.doubler or Doubler.remote(), None
        assert await doubler.double.remote(number) == 2 * number
        self.doubler = doubler

    async def handle_call(self, number):
        assert await serve.get_app_handle("default").negate.remote(number) == -number

    async def request(self, number):
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.port}/?number={number}") as reply:
            assert reply.status in (200, 500, 503)
            reply.raise_for_status()
            assert await reply.json() == -number

    async def deploy(self):
        await serve.start_async(http_options={"port": self.port})
        await serve.run_async(Negator.bind())

    async def redeploy(self, _):
        """Replicas that chance kills three times as they start are given up, until somebody runs them again."""
        if "times in a row" in (await serve.status_async()).applications["default"].message:
            note("redeployed")
            await self.deploy()

    async def repeat(self, work, pause):
        while not os.path.exists("stop"):
            await call(work.__name__.replace("_", " "), work(next(self.numbers)))
            await asyncio.sleep(self.chance.uniform(0, 2 * pause))

    async def keep_calling(self, *more):
        kinds = [(self.run, 0.5)] * 2 + [(self.durable_call, 1), (self.task, 1), (self.handle_call, 1), *more]
        await asyncio.gather(*itertools.starmap(self.repeat, kinds))


async def embedded(client, adopt):
    async with af.Node(adopt=adopt, num_cpus=1):
        await client.keep_calling()
        while adopt and not os.path.exists("leave"):
            await asyncio.sleep(0.2)


async def witness(client):
    await client.deploy()
    print("deployed", flush=True)
    await client.keep_calling((client.request, 0.3), (client.actor_call, 1), (client.redeploy, 3))
    while not (await call("redeploy", client.redeploy(0)) and await call("request", client.request(1))):
        await asyncio.sleep(1)


def main(role, serial, port):
    client = Client(int(serial), int(port))
    if role in ("app", "witness-app"):
        return asyncio.run(embedded(client, adopt=role == "app"))
    while not af.is_initialized():
        try:  # Every other script has workers of its own, and starts a manager if it finds none.
            af.init(num_cpus=1) if role == "script" and int(serial) % 2 else af.init(address="auto")
        except NoClusterError:
            time.sleep(0.5)
    return asyncio.run(client.keep_calling() if role == "script" else witness(client))


if __name__ == "__main__":
    import mixed_app

    mixed_app.main(*sys.argv[1:])

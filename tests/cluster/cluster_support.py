"""Tasks and actors for the tests of clusters. Workers import this, so it stays light."""

import asyncio
import os
import time

import actorflow as af
from actorflow.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def here():
    return af.get_runtime_context().node_id


def on(node, soft=False):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(getattr(node, "node_id", node), soft)}


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


@af.remote
def where():
    return here()


@af.remote
def call(function, *args):
    return function(*args)


@af.remote
def held(log, gate):
    """Notes its node and that node's pid, and waits for a file."""
    note(log, f"{here()} {os.getppid()}")
    while not gate.exists():
        time.sleep(0.02)
    return here()


@af.remote
class Counter:
    def __init__(self, start=0):
        self.count = start + 0

    def add(self):
        self.count += 1
        return self.count, here()

    def call(self, function, *args):
        return function(*args)


@af.remote
class Signal:
    def __init__(self):
        self.event, self.waiters = asyncio.Event(), []

    async def wait(self, who=None):
        self.waiters.append(who)
        await self.event.wait()

    async def set(self):
        self.event.set()

    async def waiting(self):
        return self.waiters

"""The steps, workflows and durable actors that several of actorflow's workloads share."""

import contextlib

import actorflow as af
from actorflow import workflow


@af.remote
async def step(index):
    return {"index": index, "ok": True}


@workflow.define
async def sequence(steps):
    for index in range(steps):
        await step.remote(index)
    return steps


@af.remote
async def same(value):
    return value


@workflow.define
async def relay(value, steps):
    for _ in range(steps):
        value = await same.remote(value)
    return steps


@af.remote
def plain_step(index):
    return {"index": index, "ok": True}


@workflow.define
async def plain_sequence(steps):
    for index in range(steps):
        await plain_step.remote(index)
    return steps


@af.remote
async def fail():
    raise LookupError("no such order")


@workflow.define
async def failures(steps):
    for _ in range(steps):
        with contextlib.suppress(LookupError):
            await fail.remote()
    return steps


@workflow.define
async def echo():
    return await workflow.receive("go")


@af.durable
class Account:
    def __init__(self):
        self.balance = 0

    async def deposit(self, amount):
        self.balance += amount
        return self.balance


async def on_node(work):
    async with af.Node():
        return await work

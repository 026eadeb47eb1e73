"""The steps, workflows and durable actors that several of actorflow's workloads share."""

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

"""A script, whose runs go to a manager with their code by value."""

import asyncio
import dataclasses
import json
import os
import sys

import actorflow as af
from actorflow import workflow

RATE = 3


@dataclasses.dataclass
class Total:
    amount: int


def is_upgraded():
    return "SHOP_DEPLOY" not in os.environ


def note(label):
    now = workflow.current()
    with open("effects", "a") as effects:
        effects.write(json.dumps([now.workflow_id, label, now.step_key]) + "\n")


@af.remote
def price(total):
    note("price")
    return Total(total.amount * RATE)


@af.remote
async def send(total, trouble):
    note("send")
    if not is_upgraded():
        await (asyncio.Event().wait() if trouble == "stalls" else 1 / 0)
    return total.amount if isinstance(total, Total) else "another class"


@workflow.define
async def report(total, trouble):
    return await send.remote(await price.remote(total), trouble)


RUNS = {
    "stalls": report.bind(Total(1), "stalls"),
    "fails": report.bind(Total(2), "fails"),
    "graph": send.bind(price.bind(Total(3)), "stalls"),
}

if __name__ == "__main__":
    refs = [workflow.run_async(RUNS[name], workflow_id=name) for name in sys.argv[1:]]
    if is_upgraded():
        print(af.get(refs))

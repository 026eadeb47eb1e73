"""The workflow rows in DBOS's async style."""

import asyncio
import contextlib

import uvloop
from dbos import DBOS, SetWorkflowID
from dbos_setup import launched
from http_load import requests_per_second
from measuring import (
    MESSAGES,
    PAUSE_BEFORE_MESSAGE,
    at_once,
    duration_async,
    expect,
    in_turn_async,
    main,
    timed,
    typical,
)
from samples import sample


@DBOS.step()
async def step(index):
    return {"index": index, "ok": True}


@DBOS.workflow()
async def sequence(steps):
    for index in range(steps):
        await step(index)
    return steps


@DBOS.step()
async def same(value):
    return value


@DBOS.workflow()
async def relay(value, steps):
    for _ in range(steps):
        value = await same(value)
    return steps


@DBOS.step()
async def fail():
    raise LookupError("no such order")


@DBOS.workflow()
async def failures(steps):
    for _ in range(steps):
        with contextlib.suppress(LookupError):
            await fail()
    return steps


@DBOS.workflow()
async def echo():
    return await DBOS.recv_async("go")


async def lone_run(steps):
    return steps / await duration_async(lambda: sequence(steps))


async def many_runs(runs, steps):
    return steps * await at_once(runs, lambda _: sequence(steps))


async def short_runs(runs, steps):
    return await in_turn_async(runs, lambda: sequence(steps))


async def step_values(name):
    value, steps = sample(name)
    return steps / await duration_async(lambda: relay(value, steps))


async def failing_steps(steps):
    return steps / await duration_async(lambda: failures(steps))


async def message():
    samples = []
    for index in range(1 + MESSAGES):
        handle = await DBOS.start_workflow_async(echo)
        await asyncio.sleep(PAUSE_BEFORE_MESSAGE)
        with timed(samples):
            await DBOS.send_async(handle.workflow_id, index, "go")
            expect(await handle.get_result(), index)
    return typical(samples) * 1e3


async def http_starts(clients, count):
    async def start(name):
        with SetWorkflowID(name):
            return await DBOS.start_workflow_async(sequence, 1)

    return await requests_per_second(start, lambda handle: handle.get_result(), clients, count)


async def with_dbos(work):
    with launched():
        return await work


if __name__ == "__main__":
    main(globals(), lambda work: uvloop.run(with_dbos(work)))

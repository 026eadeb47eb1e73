"""The workflow rows on a node embedded in the program's own loop."""

import asyncio

import uvloop
from definitions import Account, echo, failures, on_node, plain_sequence, relay, sequence
from measuring import (
    MESSAGES,
    PAUSE_BEFORE_MESSAGE,
    ROUNDS,
    at_once,
    duration_async,
    expect,
    in_turn_async,
    main,
    timed,
    typical,
)
from samples import sample


async def lone_run(steps):
    return steps / await duration_async(lambda: sequence(steps))


async def many_runs(runs, steps):
    return steps * await at_once(runs, lambda _: sequence(steps))


async def short_runs(runs, steps):
    return await in_turn_async(runs, lambda: sequence(steps))


async def step_values(name):
    value, steps = sample(name)
    return steps / await duration_async(lambda: relay(value, steps))


async def plain_steps(steps):
    return steps / await duration_async(lambda: plain_sequence(steps))


async def failing_steps(steps):
    return steps / await duration_async(lambda: failures(steps))


async def message():
    samples = []
    for index in range(1 + MESSAGES):
        run = await echo.start()
        await asyncio.sleep(PAUSE_BEFORE_MESSAGE)
        with timed(samples):
            await run.send("go", index)
            expect(await run.result(), index)
    return typical(samples) * 1e3


async def durable_calls(keys, calls):
    async def customer(index):
        account = Account.get(f"key-{index}")
        for _ in range(calls):
            await account.deposit.remote(1)

    rate = calls * await at_once(keys, customer)
    expect(await Account.get("key-0").deposit.remote(0), calls * (1 + ROUNDS))
    return rate


if __name__ == "__main__":
    main(globals(), lambda work: uvloop.run(on_node(work)))

"""A new node takes over: one long run that it must replay, or many whose owner was killed."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import uvloop
from definitions import on_node, sequence
from measuring import expect, main, timed

import actorflow as af
from actorflow import workflow

this_process = SimpleNamespace(steps_entered=0, stalls=False)


@af.remote
async def counted_step(index):
    this_process.steps_entered += 1
    if this_process.stalls:
        await asyncio.Event().wait()
    return {"index": index, "ok": True}


@workflow.define
async def steps_then_wait(steps):
    for index in range(steps):
        await counted_step.remote(index)
    await workflow.publish("steps", steps)
    return await workflow.receive("go")


async def until_entered(steps):
    while this_process.steps_entered < steps:
        await asyncio.sleep(0.005)


async def replay(size):
    first_run, replayed = [], []
    async with af.Node():
        await warm_up()
        with timed(first_run):
            run = await steps_then_wait.options(workflow_id="long").start(size)
            await run.get("steps", timeout=600)
    node = af.Node()
    # A node may begin to replay as it opens, so opening counts.
    with timed(replayed):
        await node.start()
        run = workflow.handle("long")
        await run.send("go", "done")
        expect(await run.result(), "done")
    await node.stop()
    expect(this_process.steps_entered, size)
    return {"value": replayed[0] / size * 1e6, "replay": size / replayed[0], "first run": first_run[0] / size * 1e6}


async def own_until_killed(size):
    this_process.stalls = True
    async with af.Node():
        await asyncio.gather(*[steps_then_wait.start(1) for _ in range(size)])
        await until_entered(size)
        print("stalled", flush=True)
        await asyncio.Event().wait()


async def takeover(size):
    # Loads the libraries that a node needs, which is no part of the cost of a run.
    await on_node(warm_up())
    command = [sys.executable, __file__, "own_until_killed", str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:
        try:
            expect(owner.stdout.readline(), "stalled\n")
        finally:
            owner.kill()
    samples = []
    node = af.Node()
    with timed(samples):
        await node.start()
        await until_entered(size)
    await node.stop()
    return {"value": samples[0] / size * 1e6, "moving in": samples[0]}


async def warm_up():
    await sequence(100)


if __name__ == "__main__":
    main(globals(), uvloop.run)

"""Which runs are blocked when their processes keep crashing. A crash is what the store makes of one."""

import asyncio
import contextlib

import pytest
from replay_support import a_node, reaches, why_blocked
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._model import runtime
from actorflow._store.queries import nodes
from actorflow.workflow._engine import crash_loops
from actorflow.workflow._engine.engine import Engine
from actorflow.workflow._engine.interfaces import DRAINING


@pytest.fixture
def lives(monkeypatch, gates):
    """Gives one run a node after another, each of which dies once the gate "die" is open. Counts the deaths."""
    monkeypatch.setattr(crash_loops, "UPTIME", 0)

    async def lives(job, most):
        for deaths in range(most):
            async with a_node():
                run, engine = await job.options(workflow_id="run").start(), runtime.active.part(Engine)

                async def is_over(run=run):
                    return gates["die"].is_set() or await run.status() == workflow.BLOCKED

                await eventually(is_over)
                if not gates["die"].is_set():
                    assert f"died {deaths} times in a row" in await why_blocked(run)
                    return deaths
                engine.state = DRAINING
                engine._abandon_all()
                await engine.store.flush(30)
                await engine.store.write(nodes.release_node, engine.node.node_id, True, True)
            gates["die"].clear()
        return most

    return lives


@pytest.mark.parametrize("beside", ["timers and steps", "errors that it catches"])
async def test_a_step_that_kills_is_not_excused_by_what_else_is_recorded(lives, gates, calls, beside):
    @af.remote
    async def beat():
        calls.append("beat")

    @af.remote
    async def kill():
        calls.clear()
        await eventually(lambda: len(calls) > 1 or beside != "timers and steps")
        gates["die"].set()
        await gates["never"].wait()

    async def keep_beating():
        while True:
            await asyncio.sleep(0.005)
            await beat.remote()

    @workflow.define
    async def job():
        if beside == "timers and steps":
            await asyncio.gather(kill.remote(), keep_beating())
        while True:
            with contextlib.suppress(af.exceptions.NodeDiedError):
                await kill.options(max_retries=0).remote()

    assert await lives(job, 11) == 5


@pytest.mark.parametrize("how", ["only timers", "finishes steps"])
async def test_a_run_that_gets_on_between_crashes_is_never_blocked(lives, gates, calls, how):
    @af.remote
    async def work(): ...

    @workflow.define
    async def job():
        loaded = runtime.active.part(Engine).store.now()
        while True:
            await asyncio.sleep(0.005)
            if how == "finishes steps":
                await work.remote()
            if workflow.now().timestamp() > loaded:
                calls.append(loaded)
            if calls.count(loaded) > 2:
                runtime.active.loop.call_soon(gates["die"].set)

    assert await lives(job, 10) == 10


async def test_a_last_chance_waits_for_a_process_that_stays_up_and_says_so(lives, gates):
    @af.remote
    async def work():
        gates["die"].set()
        await gates["go"].wait()

    @workflow.define
    async def job():
        await work.remote()

    await lives(job, 4)
    crash_loops.UPTIME = 600
    async with a_node():
        await reaches(run := workflow.handle("run"), waiting_for=crash_loops.WAITING)
        assert not gates["die"].is_set()
        gates["go"].set()
        crash_loops.UPTIME = 0
        await run.result()

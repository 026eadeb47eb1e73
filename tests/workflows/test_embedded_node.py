"""`af.Node`: what it takes up, what it hands back, and runs that it cannot carry on."""

import asyncio
import json
import os
import pickle

import pytest
from runs_support import PRELUDE, row_of, sql
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._format.naming import PYTHON
from actorflow.workflow._engine.execution import Execution

calls, opened = [], set()


@pytest.fixture(autouse=True)
def forget():
    calls.clear()
    opened.clear()


@af.remote
async def gated(name):
    calls.append(name)
    while name not in opened:
        await asyncio.sleep(0.01)
    return name


@workflow.define
async def steps(*names):
    return [await gated.remote(name) for name in names]


async def test_nothing_is_created_until_something_durable_is_used():
    opened.add("a")
    async with af.Node():
        assert await gated.remote("a") == "a"
        assert await workflow.find() == []
        with pytest.raises(workflow.WorkflowNotFoundError):
            await workflow.handle("a").status()
        assert not os.path.exists(os.environ["ACTORFLOW_STORAGE"])
        assert await steps("a") == ["a"]
        assert os.path.exists(os.environ["ACTORFLOW_STORAGE"])


async def test_leaving_lets_a_step_finish_within_the_grace_and_hands_the_runs_back(storage):
    node = await af.Node(grace=2).start()
    quick, slow = await steps.start("quick", "next"), await steps.start("slow")
    await eventually(lambda: len(calls) == 2)
    stopping = asyncio.create_task(node.stop())
    await asyncio.sleep(0)
    opened.update(["quick", "next"])
    await stopping
    assert sorted(calls) == ["quick", "slow"]
    assert [(row.status, row.crashes) for row in map(row_of, (quick.id, slow.id))] == [("RESUMABLE", 0)] * 2
    opened.add("slow")
    async with af.Node():
        assert [await quick.result(), await slow.result()] == [["quick", "next"], ["slow"]]
    assert sorted(calls) == ["next", "quick", "slow", "slow"]


async def test_a_client_runs_nothing_and_a_script_takes_nothing_by_importing():
    opened.add("a")
    async with af.Node(adopt=False):
        run = await steps.start("a")
        with pytest.raises(TimeoutError):
            await run.result(timeout=0.7)
    with af.init(detach=False):
        assert await steps() == []
        assert (await run.status(), calls) == ("RESUMABLE", [])
    async with af.Node():
        assert await run.result() == ["a"]


@af.remote
async def endless():
    calls.append("endless")
    await asyncio.Event().wait()


@workflow.define
async def stuck():
    await endless.remote()


async def test_the_cost_of_watching_runs_in_long_steps_does_not_grow_with_their_number(monkeypatch):
    looks, show = [], Execution.show
    async with af.Node(grace=0):
        await asyncio.gather(*(stuck.start() for _ in range(300)))
        await eventually(lambda: sql("SELECT count(running) FROM {runs}") == [(300,)])
        monkeypatch.setattr(Execution, "show", lambda execution: looks.append(execution) or show(execution))
        assert 0 < await eventually(lambda: len(looks)) < 100


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)

    def _fingerprint(self):
        return 0


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda: sql("UPDATE {runs} SET input = ? WHERE id = '2'", pickle.dumps(Unloadable())), "'no number'"),
        (lambda: sql("UPDATE {runs} SET code = ? WHERE id = '2'", b"gone"), "code is missing"),
        (lambda: sql("INSERT INTO {items} SELECT key, '', 'x', '', 0, '' FROM {runs} WHERE id = '2'"), "concatenate"),
    ],
    ids=["arguments", "code", "rows"],
)
async def test_of_ten_runs_claimed_together_only_the_one_that_cannot_be_loaded_is_blocked(damage, reason):
    opened.add("a")
    async with af.Node(adopt=False):
        runs = [await steps.options(workflow_id=str(number)).start("a") for number in range(10)]
    damage()
    async with af.Node():
        results = await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)
        error = results.pop(2)
        assert results == [["a"]] * 9
        assert isinstance(error, workflow.WorkflowBlockedError)
        assert reason in str(error)
        assert [info.id for info in await workflow.find(status="BLOCKED")] == ["2"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_code_saved_by_another_python_is_refused_before_it_is_unpickled(project):
    source = """
af.init(detach=False)
workflow.run_async(af.remote(async_gate).bind("never"), workflow_id="a")
"""
    project.run(PRELUDE + source)
    ((details,),) = sql("SELECT details FROM {code}")
    sql(
        "UPDATE {code} SET details = ?, data = ?",
        json.dumps(json.loads(details) | {"python": "3.2"}),
        pickle.dumps(Trap()),
    )
    shown = project.cli("workflow", "resume", "a", code=1)
    assert "is BLOCKED" in shown.stderr
    assert f"saved by Python 3.2 and cannot be used by Python {PYTHON}" in shown.stderr
    assert not (project.path / "unpickled").exists()


def version_of_approval(first_step):
    @workflow.define(name="approval")
    async def approval():
        await first_step.remote("ask")
        await workflow.publish("asked", True)
        return await workflow.receive("answer")

    return approval


@af.remote
async def renamed(name):
    calls.append("renamed")


async def test_a_waiting_run_is_blocked_by_code_that_does_not_fit_and_goes_on_with_code_that_does():
    opened.add("ask")
    async with af.Node():
        run = await (deployed := version_of_approval(gated)).start()
        await run.get("asked")
    deployed = version_of_approval(renamed)
    async with af.Node():
        await run.send("answer", "yes")
        with pytest.raises(workflow.WorkflowBlockedError, match=r"has the step gated at position 1.*the step renamed"):
            await run.result()
    deployed = version_of_approval(gated)
    async with af.Node():
        assert await run.result() == "yes"
    assert (calls, deployed.name) == (["ask"], "approval")


def test_a_run_that_keeps_killing_its_application_is_blocked_and_the_others_finish(project):
    source = """
from actorflow.workflow._engine import crash_loops
crash_loops.TURN, crash_loops.UPTIME = 0.1, 0

@af.remote
async def work(name):
    note(name)
    if name == "killer":
        await async_gate("started")
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(1.5)  # Longer than a turn, so that the killer is loaded beside it.
    return name

@workflow.define
async def job(name):
    return await work.remote(name)

async def main():
    async with af.Node():
        runs = [await job.options(workflow_id=name).start(name) for name in ("before", "killer", "after")]
        note("", "started")
        print(*await asyncio.gather(*(run.result() for run in runs), return_exceptions=True), sep="\\n")

while (child := os.fork()) and os.waitpid(child, 0)[1]:  # As a supervisor would.
    pass
if not child:
    asyncio.run(main())
"""
    before, killer, after = project.run(PRELUDE + source).stdout.splitlines()
    assert (before, after) == ("before", "after")
    assert "is BLOCKED: the process that ran it died 5 times" in killer
    assert project.lines("effects").count("killer") == 5

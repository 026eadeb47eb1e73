"""Failures, unread messages and skipped clean-up are said aloud; and healthy runs are not blocked or held up."""

import asyncio
import logging

import anyio
import pytest
from replay_support import a_node, reaches, sql, why_blocked
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._model import runtime
from actorflow.workflow._engine.engine import Engine
from actorflow.workflow._engine.interfaces import DRAINING


def logged(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


async def test_a_run_that_fails_or_is_blocked_logs_one_error(app, caplog):
    @af.remote
    async def charge():
        raise ConnectionError("the bank is down")

    @workflow.define
    async def job(how):
        await (charge.remote() if how == "fails" else asyncio.to_thread(print))

    await reaches(await job.options(workflow_id="a").start("fails"), workflow.FAILED)
    await reaches(await job.options(workflow_id="b").start("blocks"), workflow.BLOCKED)
    await eventually(lambda: len(logged(caplog, logging.ERROR)) >= 2)
    failed, blocked = logged(caplog, logging.ERROR)
    assert failed.startswith("workflow 'a' failed") and failed.endswith("ConnectionError: the bank is down")
    assert blocked.startswith("workflow 'b' is blocked")


@pytest.mark.parametrize("ending", ["returns", "is cancelled", "is killed"])
async def test_unread_messages_are_logged_and_shown(storage, app, caplog, gates, ending):
    @af.remote
    async def flush():
        await gates["go"].wait()

    @workflow.define
    async def job():
        await workflow.receive("edit")
        await flush.remote()

    run = await job.start()
    for topic in ("edit", "edit", "edit", "edti"):
        await run.send(topic)

    async def counts_them():
        return (await run.info()).unread == {"edit": 2, "edti": 1}

    await eventually(counts_them)
    gates["go"].set() if ending == "returns" else await (run.kill() if ending == "is killed" else run.cancel())
    await asyncio.gather(run.result(), return_exceptions=True)
    (warning,) = logged(caplog, logging.WARNING)
    assert await counts_them() and "never received: 2 on 'edit', 1 on 'edti'" in warning
    with pytest.raises(workflow.WorkflowConflictError, match="has ended"):
        await run.send("edit")


async def test_each_message_that_races_the_end_of_a_run_is_received_refused_or_counted(storage, app):
    @workflow.define
    async def job():
        return [await workflow.receive("edit") for _ in range(3)]

    async def race():
        run = await job.start()
        sent = await asyncio.gather(*(run.send("edit") for _ in range(4)), return_exceptions=True)
        sent += await asyncio.gather(*(run.send("edit") for _ in range(4)), return_exceptions=True)
        await run.result()
        assert sent.count(True) == 3 + (await run.info()).unread.get("edit", 0)

    await asyncio.gather(*(race() for _ in range(30)))


async def test_a_failed_run_keeps_its_messages_for_its_resume(app, gates, calls):
    @af.remote
    async def work():
        await gates["go"].wait()
        assert calls

    @workflow.define
    async def job():
        await work.remote()
        return await workflow.receive("word")

    await (run := await job.start()).send("word", "kept")
    gates["go"].set()
    assert (await reaches(run, workflow.FAILED)).unread == {"word": 1}
    calls.append("fixed")
    assert await (await run.resume()).result() == "kept"
    assert (await run.info()).unread == {}


async def test_cancelling_a_failed_run_cancels_it_and_its_failed_children(storage, app):
    @workflow.define
    async def child():
        raise ConnectionError("down")

    @workflow.define
    async def parent():
        await child()

    await reaches(run := await parent.start(), workflow.FAILED)
    await run.cancel()
    assert [(info.status, "down" in info.error) for info in await workflow.find()] == [(workflow.CANCELED, True)] * 2
    with pytest.raises(workflow.WorkflowConflictError, match="was cancelled"):
        await run.resume()


@pytest.mark.parametrize("has_undo", [False, True])
async def test_cancelling_a_blocked_run_says_what_is_skipped(caplog, has_undo):
    amounts = [1]

    @af.remote
    async def act(amount): ...

    @workflow.define(name="edited")
    async def job():
        async with workflow.saga() as saga:
            await act.remote(amounts[-1])  # The replay stops here, before the undo step is given.
            if has_undo:
                saga.undo(act, 0)
            await workflow.receive("go")

    async with a_node():
        await reaches(run := await job.start(), waiting_for="go")
    amounts.append(2)
    async with a_node():
        await run.send("go")
        await why_blocked(run)
        if has_undo:
            with pytest.raises(workflow.WorkflowConflictError, match="undo steps that its saga has pending"):
                await run.cancel()
            assert await run.status() == workflow.BLOCKED
        await (run.kill() if has_undo else run.cancel())
        assert (info := await run.info()).status == workflow.CANCELED
    assert has_undo or ("`finally` blocks did not run" in info.error and info.error in caplog.text)


def crash():
    """Drop the node's runs, so that nothing more is written of them."""
    engine = runtime.active.part(Engine)
    engine.state = DRAINING
    engine._abandon_all()


async def test_a_run_that_began_the_old_branch_just_before_a_crash_never_takes_the_patch(calls):
    @af.remote
    async def charge(version):
        calls.append(version)
        if len(calls) == 1:
            crash()

    @workflow.define(name="checkout")
    async def before():
        await charge.remote("old")

    async with a_node():
        run = await before.start()
        await eventually(lambda: calls)

    @workflow.define(name="checkout")
    async def after():
        await charge.remote("new" if workflow.patched("v2") else "old")

    async with a_node():
        await run.result()
        await after()
    assert calls == ["old", "old", "new"]


async def test_a_patch_that_a_flag_had_switched_off_does_not_apply_to_a_run_in_the_old_branch(calls):
    @af.remote
    async def charge(version):
        calls.append(version)
        if len(calls) == 1:
            crash()

    @workflow.define(name="checkout")
    async def job():
        await charge.remote("new" if calls and workflow.patched("v2") else "old")

    async with a_node():
        run = await job.start()
        await eventually(lambda: calls)
    async with a_node():
        await run.result()
        await job()
    assert calls == ["old", "old", "new"]


async def test_a_run_of_the_new_code_takes_the_patch_though_it_crashed_before_recording_that(calls):
    async def choose():
        if not calls:
            calls.append("crashed")
            crash()
        return workflow.patched("v2")

    @workflow.define(name="checkout")
    async def job():
        return await choose()

    async with a_node():
        run = await job.start()
        await eventually(lambda: calls)
    assert sql("SELECT * FROM af_events") == []
    async with a_node():
        assert await run.result() is True


async def test_a_cancelled_anyio_task_group_replays():
    @af.remote
    async def release(number): ...

    async def bid(number):
        try:
            await workflow.receive(f"offer {number}")
        finally:
            with anyio.CancelScope(shield=True):
                await release.remote(number)

    @workflow.define
    async def auction():
        with anyio.move_on_after(0.01):
            async with anyio.create_task_group() as group:
                for number in range(8):
                    group.start_soon(bid, number)
        return await workflow.receive("end")

    async with a_node():
        runs = [await auction.start() for _ in range(5)]
        for run in runs:
            await reaches(run, waiting_for="end")
    async with a_node():
        for run in runs:
            await run.send("end", "replayed")
            assert await run.result() == "replayed"


@pytest.mark.parametrize("moved_to", [None, workflow.Queue("other", concurrency=1)])
async def test_taking_a_running_step_out_of_its_queue_frees_its_slot(storage, calls, gates, moved_to):
    queues = [api := workflow.Queue("api", concurrency=1)]

    @af.remote
    async def work(name):
        calls.append(name)
        await gates[name].wait()

    @workflow.define(name="job")
    async def job():
        await asyncio.gather(work.options(queue=queues[-1]).remote("first"), work.options(queue=api).remote("second"))

    async with a_node():
        run = await job.start()
        await eventually(lambda: calls)
    queues.append(moved_to)
    async with a_node():
        await eventually(lambda: sorted(calls) == ["first", "first", "second"])
        for gate in gates.values():
            gate.set()
        await run.result()

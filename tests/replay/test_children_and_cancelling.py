import asyncio
import random

import pytest
from replay_support import a_node, reaches, sql, why_blocked
from support import eventually

import actorflow as af
from actorflow import workflow


@pytest.fixture
def note(calls):
    @af.remote
    async def note(what):
        calls.append(what)
        if what.startswith("bad"):
            raise LookupError(what)
        return what

    return note


@pytest.fixture
def waiter(note):
    @workflow.define
    async def waiter(name):
        try:
            return await workflow.receive("go")
        finally:
            await note.remote(f"{name} cleaned up")

    return waiter


async def waiting(workflow_id):
    await eventually(lambda: workflow.find(metadata={"id": workflow_id}, waiting_for="go"))
    return workflow.handle(workflow_id)


def named(definition, workflow_id):
    return definition.options(workflow_id=workflow_id, metadata={"id": workflow_id})


async def test_many_children_end_while_their_parent_is_unloaded_and_loaded(storage, eager_unloading, app):
    @workflow.define
    async def child(number):
        await asyncio.sleep(number % 4 * 0.02)
        if number == 7:
            raise LookupError(number)
        return number

    @workflow.define
    async def parent():
        return await asyncio.gather(*map(child, range(40)), return_exceptions=True)

    results = await parent()
    assert isinstance(results.pop(7), LookupError)
    assert results == [number for number in range(40) if number != 7]
    assert len(await workflow.find(name="child")) == 40
    assert sql("SELECT * FROM af_watchers") == []


@pytest.mark.parametrize("how", ["cancel", "kill"])
async def test_a_child_stops_with_its_parent_and_a_started_run_does_not(
    storage, eager_unloading, app, note, waiter, calls, how
):
    @workflow.define
    async def parent():
        await named(waiter, "free").start("free")
        try:
            await named(waiter, "child")("child")
        finally:
            await note.remote("parent cleaned up")

    run = await parent.start()
    child = await waiting("child")
    await reaches(run, waiting_for="workflow child", unloaded=True)
    await getattr(run, how)()
    with pytest.raises(workflow.WorkflowCancellationError):
        await run.result()
    assert await child.status() == workflow.CANCELED
    assert calls == (["child cleaned up", "parent cleaned up"] if how == "cancel" else [])
    await workflow.handle("free").send("go", 1)
    assert await workflow.handle("free").result() == 1


async def test_a_parent_that_gives_up_leaves_alone_a_run_that_it_did_not_start(app, waiter):
    @workflow.define
    async def parent():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(named(waiter, "shared")("shared"), 0.05)

    shared = await named(waiter, "shared").start("shared")
    await parent()
    await shared.send("go", 1)
    assert await shared.result() == 1


async def test_a_parent_hears_that_its_child_was_killed_or_deleted(app, waiter):
    @workflow.define
    async def parent(name):
        await named(waiter, name)(name)

    killed, deleted = await parent.start("killed"), await parent.start("deleted")
    await (await waiting("killed")).kill()
    with pytest.raises(workflow.WorkflowCancellationError, match="it was killed"):
        await killed.result()
    child = await waiting("deleted")
    with pytest.raises(workflow.WorkflowStillActiveError):
        await child.delete()
    await child.kill()
    await child.delete()
    with pytest.raises(workflow.WorkflowError, match=r"it was killed|was deleted"):
        await deleted.result()


async def test_a_run_that_failed_and_was_resumed_unseen_is_still_waited_for(app, waiter):
    @workflow.define
    async def watcher(run):
        return await run.result()

    watched = await waiter.start("watched")
    run = await watcher.start(watched)
    await reaches(run, waiting_for=f"workflow {watched.id}")
    sql("UPDATE af_watchers SET ended = 1")  # As if it had ended, and been resumed before its watcher looked.
    await run.send("look")
    await eventually(lambda: sql("SELECT ended FROM af_watchers") == [(0,)])
    await watched.send("go", "done")
    assert await run.result() == "done"


async def test_resuming_a_parent_resumes_its_failed_and_cancelled_children(storage, app, note, calls, gates):
    @af.remote
    async def risky(name):
        if not gates["fixed"].is_set():
            await gates[name].wait()
            raise LookupError(name)
        return name

    @workflow.define
    async def child(name):
        await note.remote(name)
        return await risky.remote(name)

    @workflow.define
    async def parent():
        return await asyncio.gather(child("fails"), child("waits"))

    run = await parent.start()
    await eventually(lambda: len(gates) == 3)
    gates["fails"].set()
    with pytest.raises(LookupError, match="fails"):
        await run.result()
    assert sorted(info.status for info in await workflow.find(name="child")) == ["CANCELED", "FAILED"]
    gates["fixed"].set()
    assert await (await run.resume()).result() == ["fails", "waits"]
    assert sorted(calls) == ["fails", "waits"]


def test_resuming_a_parent_whose_script_died_carries_its_child_on(project):
    project.run(
        """
        import os, signal
        import actorflow as af
        from actorflow import workflow

        @af.remote
        async def crash_once():
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return 22

        @workflow.define
        async def child():
            return await crash_once.remote()

        @workflow.define
        async def parent():
            return await child()

        af.init(detach=False)
        workflow.run(parent.bind(), workflow_id="parent")
    """,
        code=-9,
    )
    assert project.cli("workflow", "resume", "parent", timeout=60).stdout.strip() == "22"


async def test_a_cancel_at_any_moment_stops_the_run_and_cleans_up_once(app, note, calls):
    @af.remote
    async def work():
        await asyncio.sleep(random.random() / 500)

    @workflow.define
    async def endless(number):
        try:
            while True:
                await work.remote()
        finally:
            await note.remote(str(number))

    async def attempt(number, chance):
        await asyncio.sleep(number / 200)
        run = await endless.start(number)
        await asyncio.sleep(chance.random() / 100)
        await asyncio.gather(run.cancel(), run.cancel())
        with pytest.raises(workflow.WorkflowCancellationError):
            await run.result()

    await asyncio.gather(*(attempt(number, random.Random(number)) for number in range(100)))
    assert sorted(map(int, calls)) == list(range(100))


async def test_clean_up_waits_for_the_cancelled_step_to_stop(app, note, calls, gates):
    @af.remote
    async def stubborn():
        try:
            await gates["never"].wait()
        finally:
            await gates["let go"].wait()
            calls.append("stopped")

    @workflow.define
    async def job():
        try:
            await stubborn.remote()
        finally:
            await note.remote("cleaned up")

    run = await job.start()
    await eventually(lambda: "never" in gates)
    await run.cancel()
    await reaches(run, waiting_for="a cancelled step to stop")
    gates["let go"].set()
    await reaches(run, workflow.CANCELED)
    assert calls == ["stopped", "cleaned up"]


async def test_a_node_that_stops_inside_try_finally_runs_and_records_nothing(note, calls, gates):
    @af.remote
    async def slow():
        await gates["done"].wait()

    @workflow.define
    async def job():
        try:
            await slow.remote()
        finally:
            await note.remote("cleaned up")

    async with a_node():
        run = await job.start()
        await eventually(lambda: "done" in gates)
    assert (calls, sql("SELECT * FROM af_events")) == ([], [])
    gates["done"].set()
    async with a_node():
        await run.result()
    assert calls == ["cleaned up"]


async def test_a_run_that_times_out_cleans_up_and_can_be_resumed(app, waiter, calls):
    run = await waiter.options(timeout=0.05).start("late")
    with pytest.raises(af.exceptions.TaskTimeoutError, match=r"timeout of 0\.05 s"):
        await run.result()
    assert (calls, await run.status()) == (["late cleaned up"], workflow.FAILED)
    sql("UPDATE af_runs SET timeout = 60")
    with pytest.raises(workflow.WorkflowConflictError, match="While it handled the error, it called note"):
        await run.resume()
    await run.resume(keep="note")
    await run.send("go", 1)
    assert await run.result() == 1


@pytest.fixture
def trip(note):
    @workflow.define
    async def trip(*undo):
        async with workflow.saga() as saga:
            for name in undo:
                saga.undo(note, name)
            await note.remote(await workflow.receive("go"))

    return trip


async def test_a_saga_is_undone_in_reverse_on_failure_or_cancel_and_then_cannot_resume(app, trip, calls):
    for word, status, expected in [("fine", "SUCCESSFUL", []), ("bad", "FAILED", ["b", "a"])]:
        run = await trip.start("a", "b")
        await run.send("go", word)
        await reaches(run, status)
        assert calls == [word, *expected]
        calls.clear()
    with pytest.raises(workflow.WorkflowConflictError, match="undo steps"):
        await run.resume()
    await (run := await trip.start("a", "b")).cancel()
    await reaches(run, workflow.CANCELED)
    assert calls == ["b", "a"]


async def test_a_run_that_caught_its_undone_failure_is_not_retried(app, note):
    @workflow.define
    async def careful():
        with pytest.raises(LookupError):
            async with workflow.saga() as saga:
                saga.undo(note, "refund")
                await note.remote("bad")

    await (run := await careful.start()).result()
    with pytest.raises(workflow.WorkflowConflictError, match="undo steps"):
        await run.resume(retry_failed=True)


async def test_a_failed_undo_step_blocks_the_run_even_after_its_parent_has_ended(app, trip, calls):
    @workflow.define(queue=workflow.Queue("any"))  # So that its end looks for children, as a kill does.
    async def parent():
        await named(trip, "trip")("a", "bad undo", "c")

    run = await parent.start()
    child = await waiting("trip")
    await run.cancel()
    await reaches(run, workflow.CANCELED)
    assert "LookupError: bad undo" in await why_blocked(child)
    assert calls == ["c", "bad undo", "a"]
    await child.cancel()
    assert await child.status() == workflow.CANCELED

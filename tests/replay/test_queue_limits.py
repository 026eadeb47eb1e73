import asyncio
import collections

import pytest
from replay_support import a_node, reaches, sql
from support import eventually, until

import actorflow as af
from actorflow import workflow


@pytest.fixture
def hold(calls, gates):
    @af.remote
    async def hold(name):
        calls.append(name)
        await gates[name].wait()

    return hold


@pytest.fixture(params=["runs", "steps"])
def submit(request, hold):
    """Puts a run, or the one step of a run, in a queue."""

    @workflow.define
    async def job(name, options):
        await hold.options(**options).remote(name)

    async def submit(name, **options):
        if request.param == "runs":
            return await job.options(**options).start(name, {})
        run = await job.start(name, options)
        await eventually(lambda: sql(f"SELECT 1 FROM af_tickets, af_runs r WHERE run = r.key AND r.id = '{run.id}'"))
        return run

    return submit


async def test_higher_priority_goes_first_and_one_key_keeps_its_order(
    storage, eager_unloading, app, submit, calls, gates
):
    queue = workflow.Queue("one", concurrency=1)
    given = {
        "first": {},
        "low": {"priority": -1},
        "a1": {"key": "a"},
        "cancelled": {"priority": 9},
        "a2": {"key": "a", "priority": 7},
        "plain": {},
        "high": {"priority": 5},
    }
    runs = {name: await submit(name, queue=queue, **options) for name, options in given.items()}
    await runs["cancelled"].cancel()
    await reaches(runs.pop("cancelled"), workflow.CANCELED)
    for name in runs:
        gates[name].set()
    await asyncio.gather(*(run.result() for run in runs.values()))
    assert calls == ["first", "high", "a1", "a2", "plain", "low"]
    assert sql("SELECT * FROM af_tickets") == []


async def test_each_key_has_its_own_limit_and_a_kill_frees_the_slot(storage, app, submit, calls, gates):
    queue = workflow.Queue("tenants", concurrency=4, per_key=2)
    runs = {name: await submit(name, queue=queue, key=name[0]) for name in ("a1", "a2", "a3", "b1", "c1", "d1")}
    await eventually(lambda: len(calls) >= 4)
    assert sorted(calls) == ["a1", "a2", "b1", "c1"]
    gates["b1"].set()
    await eventually(lambda: calls[4:] == ["d1"])
    await runs["a1"].kill()
    await eventually(lambda: calls[4:] == ["d1", "a3"])


async def test_a_rate_holds_in_every_span_of_time(storage, advance, app, submit, calls, gates):
    queue = workflow.Queue("api", rate=(2, 3600))
    for name in "abcde":
        await submit(name, queue=queue)
        advance(minutes=10)

    def admitted():
        return len(sql("SELECT * FROM af_tickets WHERE state = 3"))

    assert admitted() == 2
    for minutes, count in ((11, 3), (10, 4)):
        advance(minutes=minutes)
        await eventually(lambda count=count: len(calls) >= count)
        assert admitted() == count
    assert calls == list("abcd")


async def test_a_delayed_run_takes_no_slot_until_it_is_due(storage, advance, app, calls):
    @workflow.define
    async def job(name):
        calls.append(name)

    queued = job.options(queue=workflow.Queue("one", concurrency=1))
    later = [await definition.options(delay=3600).start("later") for definition in (queued, job)]
    await queued("now")
    assert (calls, [await run.status() for run in later]) == (["now"], [workflow.PENDING] * 2)
    advance(hours=1)
    await asyncio.gather(*(run.result() for run in later))


async def test_a_run_keeps_its_slot_while_it_waits_and_queues_again_when_resumed(storage, eager_unloading, app):
    @workflow.define(queue=workflow.Queue("one", concurrency=1))
    async def job():
        assert await workflow.receive("go")

    first, second = await job.start(), await job.start()
    await reaches(first, waiting_for="go", unloaded=True)
    assert await second.status() == workflow.PENDING
    await first.send("go", False)
    await reaches(second, waiting_for="go")
    await first.resume()
    assert await first.status() == workflow.PENDING
    await second.send("go", True)
    await reaches(first, workflow.FAILED)
    assert sql("SELECT * FROM af_tickets") == []


async def test_a_step_that_is_given_up_leaves_the_queue(storage, app, hold, calls, gates):
    queued = hold.options(queue=workflow.Queue("one", concurrency=1))

    @workflow.define
    async def job():
        running, waiting = queued.remote("running"), queued.remote("waiting")
        await workflow.receive("go")
        waiting.cancel()
        running.cancel()
        await queued.remote("last")

    gates["last"].set()
    run = await job.start()
    await eventually(lambda: calls)
    await run.send("go")
    await run.result()
    assert calls == ["running", "last"]


async def test_a_step_that_gets_its_slot_while_the_node_stops_is_not_forgotten(hold, calls, gates):
    @workflow.define
    async def job():
        queued = hold.options(queue=workflow.Queue("one", concurrency=1))
        await asyncio.gather(queued.remote("first"), queued.remote("second"), hold.remote("slow"))

    async def finish_during_the_grace():
        gates["first"].set()
        await eventually(lambda: sql("SELECT * FROM af_events"))
        await asyncio.sleep(0.1)  # For it to hear of the slot.
        gates["slow"].set()

    async with af.Node(grace=60):
        run = await job.start()
        await eventually(lambda: len(calls) == 2)
        finishing = asyncio.create_task(finish_during_the_grace())
    await finishing
    gates["second"].set()
    async with a_node():
        await run.result(timeout=30)
    assert sorted(calls) == ["first", "second", "slow"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"concurrency": 0}, "concurrency"), ({"rate": 5}, r"\(count, seconds\)"), ({"rate": (1, -1)}, "period")],
)
def test_a_bad_queue_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        workflow.Queue("bad", **options)


WORKER = """
    import asyncio, os, sys
    import actorflow as af
    from actorflow import workflow

    def note(*words):
        with open("events", "a") as file:
            print(*words, file=file)

    @af.remote(queue=workflow.Queue("steps", concurrency=2))
    async def touch():
        note("in")
        await asyncio.sleep(0.005)
        note("out")

    @workflow.define
    async def fan_out():
        for _ in range(5):
            await asyncio.gather(*(touch.remote() for _ in range(3)))

    @af.remote
    async def occupy(name):
        note(name, os.getpid())
        while not os.path.exists("go"):
            await asyncio.sleep(0.02)

    @workflow.define(queue=workflow.Queue("runs", concurrency=1))
    async def exclusive(name):
        await occupy.remote(name)

    async def main():
        async with af.Node():
            note("up")
            while open("events").read().count("up") < 2:
                await asyncio.sleep(0.02)
            await fan_out()
            runs = [await exclusive.options(workflow_id=name).start(name) for name in ("first", "second")]
            await asyncio.gather(*(run.result() for run in runs))

    asyncio.run(main())
"""


def test_limits_hold_across_processes_and_a_dead_owners_slot_is_not_lost(storage, project):
    project.write("worker.py", WORKER)
    workers = {worker.pid: worker for worker in (project.start("worker.py") for _ in range(2))}

    def events(*names):
        return [words for words in map(str.split, project.lines("events")) if words and words[0] in names]

    until(lambda: len(events("out")) == 30 and events("first"), 60)
    inside = collections.Counter()
    for (word,) in events("in", "out"):
        inside[word] += 1
        assert inside["in"] - inside["out"] <= 2

    workers.pop(owner := int(events("first")[0][1])).kill()
    until(lambda: len(events("first")) == 2, 60)
    project.write("go", "")
    ((heir, survivor),) = workers.items()
    assert survivor.wait(60) == 0
    assert events("first", "second") == [["first", str(owner)], ["first", str(heir)], ["second", str(heir)]]

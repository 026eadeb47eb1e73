"""A delayed call is made unless it was cancelled, and its caller can wait until it is on disk."""

import asyncio
import time

import pytest
from durable_bank import Account, Teller
from runs_support import sql
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._store.driver.store import Store
from actorflow.exceptions import TaskCancelledError
from actorflow.workflow._engine import engine

alice = Account.get("alice")

HOUR = 3600


@pytest.fixture
def actorflow_options(storage):
    return {"storage": storage}


@workflow.define
async def invoice(key=None):
    fee = alice.note.options(delay=HOUR, key=key).remote("fee")
    try:
        order = await workflow.receive("order")
    except asyncio.CancelledError:
        if key != "stubborn":
            raise
        order = "wait"
    if order == "fail" and not invoice.fixed:
        raise ValueError(order)
    await fee


def stored():
    return sql("SELECT id FROM {actor_calls} WHERE due_at IS NOT NULL")


async def started(*args):
    invoice.fixed = False
    run = await invoice.start(*args)
    await eventually(stored)
    return run


def fall_due():
    sql("UPDATE {actor_calls} SET due_at = 1 WHERE due_at IS NOT NULL")


async def notes_once_due():
    """On a new node, which finds the call in the store and does not have its run's workflow."""
    sql(
        "UPDATE {runs} SET route = 'app:gone' WHERE status = 'RUNNING'"
    )  # Or it would be posted again, with its whole delay.
    fall_due()
    async with af.Node():
        return await alice.read.remote()


ENDINGS = {
    "cancel": lambda run: run.cancel(),
    "kill": lambda run: run.kill(),
    "fail": lambda run: run.send("order", "fail"),
}


@pytest.mark.parametrize(("ending", "key"), [("cancel", None), ("kill", "fee-1"), ("kill", None), ("fail", None)])
async def test_it_is_not_made_once_its_run_has_ended(storage, ending, key):
    async with af.Node(grace=0):
        await ENDINGS[ending](run := await started(key))
        await asyncio.gather(run.result(), return_exceptions=True)
    assert await notes_once_due() == []


@pytest.mark.parametrize("ending", ["cancel", "kill", None])
async def test_it_outlives_its_node_unless_the_run_is_ended_while_nobody_has_it(ending):
    async with af.Node(grace=0):
        run = await started()
    async with af.Node(adopt=False):
        if ending:
            await ENDINGS[ending](run)
    assert await notes_once_due() == ([] if ending else ["fee"])


@workflow.define
async def waived():
    fee = alice.note.options(delay=2 * HOUR).remote("fee")
    await asyncio.sleep(HOUR)
    fee.cancel()


async def test_after_downtime_it_does_not_beat_the_earlier_timer_that_cancels_it(monkeypatch):
    async with af.Node(grace=0):
        run = await waived.start()
        await eventually(stored)
    monkeypatch.setattr(Store, "now", lambda store: time.time() + 3 * HOUR)
    monkeypatch.setattr(engine, "CLAIM_BATCH", 0)  # The call is looked at before the run is taken up.
    async with af.Node():
        assert await alice.read.remote() == []
        monkeypatch.setattr(engine, "CLAIM_BATCH", 1)
        await run.result()
        assert (await alice.read.remote(), stored()) == ([], [])


@pytest.mark.parametrize("key", [None, "fee-1"])
async def test_a_resumed_run_makes_it_again_with_its_whole_delay(actorflow_node, key):
    await ENDINGS["fail"](run := await started(key))
    await asyncio.gather(run.result(), return_exceptions=True)
    await actorflow_node.advance(HOUR / 2)
    invoice.fixed = True
    await run.resume()
    await actorflow_node.advance(HOUR - 60)
    assert await alice.read.remote() == []
    await actorflow_node.advance(60)
    assert await alice.read.remote() == ["fee"]


@pytest.mark.parametrize("tell", [ENDINGS["cancel"], lambda run: run.send("order", "wait")])
async def test_a_run_that_is_sent_something_and_keeps_its_step_gets_its_call_on_time(actorflow_node, tell):
    await tell(run := await started("stubborn"))
    await actorflow_node.advance(HOUR)
    assert await alice.read.remote() == ["fee"]
    await run.result()


async def test_the_key_of_a_killed_runs_call_can_be_used_by_another(actorflow_node):
    await (await started("fee-1")).kill()
    await alice.note.options(delay=60, key="fee-1").schedule("mine")
    await actorflow_node.advance(HOUR)
    assert await alice.read.remote() == ["mine"]


async def test_a_coroutine_waits_until_its_call_is_on_disk(actorflow_node):
    @af.remote
    def in_worker(note):
        ref = asyncio.run(alice.note.options(delay=60).schedule(note))
        return len(stored()), [ref]

    @workflow.define
    async def in_body():
        await alice.note.schedule("never")

    ref = await alice.add.options(delay=30).schedule(5)
    assert len(stored()) == 1
    assert (await in_worker.remote("worker"))[0] == 2
    with pytest.raises(ValueError, match="overdrawn"):
        await alice.note.schedule(Account.get("bob").add.remote(-1))
    with pytest.raises(RuntimeError, match=r"write note\.options\(delay"):
        await in_body()
    await actorflow_node.advance(60)
    assert (await ref, await alice.read.remote()) == (5, [5, "worker"])


async def test_a_worker_withdraws_its_call_and_whoever_shares_its_key_is_told(actorflow_node):
    @af.remote
    def in_worker():
        ref = alice.note.options(delay=60, key="shared").remote("worker")
        asyncio.run(alice.read.options(delay=60).schedule())  # Its calls are stored in order.
        af.cancel(ref)

    shared = await alice.note.options(delay=60, key="shared").schedule("first")
    await in_worker.remote()
    await actorflow_node.advance(60)
    with pytest.raises(TaskCancelledError, match="was withdrawn"):
        await shared
    assert await alice.read.remote() == []


@workflow.define
async def remind(key):
    """It drops its first call and makes another, with the same key if it has one."""
    first = alice.note.options(delay=HOUR, key=key).remote("first")
    await workflow.receive("postpone")
    first.cancel()
    second = alice.note.options(delay=HOUR, key=key).remote("second")
    await workflow.publish("postponed", True)
    await second


@pytest.mark.parametrize("key", [None, "reminder"])
@pytest.mark.parametrize("dropped", ["at once", "by the next owner", "after the call is due"])
async def test_a_step_that_its_body_drops_takes_back_its_own_call_and_no_other(key, dropped):
    async with af.Node(grace=0):
        run = await remind.start(key)
        first = await eventually(stored)
        if dropped == "at once":
            await run.send("postpone")
            await run.get("postponed")
    if dropped != "at once":
        async with af.Node(adopt=False):
            await run.send("postpone")
    if dropped == "after the call is due":
        fall_due()
    async with af.Node(grace=0):
        second = await eventually(lambda: len(rows := stored()) == 1 and rows != first and rows)
    async with af.Node(grace=0):  # It replays the dropping.
        await eventually(lambda: workflow.find(waiting_for=f"durable actor {alice!r}"))
        assert stored() == second
    assert await notes_once_due() == ["second"]


held = []  # Refs for a method to cancel. As its arguments, they would be replaced by their values.


def reminder(delay=60):
    return alice.note.options(delay=delay, key="reminder")


async def move_a_stored_call():
    af.cancel(await reminder(30).schedule("old"))
    await reminder().schedule("new")


async def move_a_call_that_is_being_stored():
    af.cancel(reminder(30).remote("old"))
    await reminder().schedule("new")


async def move_it_often():
    for _ in range(20):
        af.cancel(reminder(30).remote("old"))
    await reminder().schedule("new")


async def make_it_now():
    af.cancel(await reminder(30).schedule("old"))
    await reminder(None).remote("new")


async def move_in_a_method():
    held.append(await reminder(30).schedule("old"))
    await Teller.get(1).do.remote(cancel_and_remind)


async def move_a_methods_own_call():
    await Teller.get(1).do.remote(cancel_and_remind)


async def cancel_and_remind():
    af.cancel(held.pop() if held else reminder(30).remote("old"))
    reminder().remote("new")


async def move_in_a_thread():
    def move():
        af.cancel(reminder(30).remote("old"))
        reminder().remote("new")

    await asyncio.to_thread(move)


MOVES = [move_a_stored_call, move_a_call_that_is_being_stored, move_it_often, make_it_now, move_in_a_method]
MOVES += [move_a_methods_own_call, move_in_a_thread]


@pytest.mark.parametrize("move", MOVES)
async def test_the_key_of_a_cancelled_call_can_be_used_again_at_once(actorflow_node, move):
    await alice.read.remote()
    await move()
    await actorflow_node.advance(HOUR)
    assert await alice.read.remote() == ["new"]

"""A child that is part done never has its steps repeated in silence, whatever becomes of its call."""

import asyncio

import pytest
from replay_support import a_node, reaches, refusal, why_blocked
from support import eventually

from actorflow import workflow


@pytest.fixture
def code():
    """What the parent's body calls, which a test edits."""
    return {}


@pytest.fixture
def order(shop):
    @workflow.define(name="order")
    async def order(carrier):
        assert carrier
        await shop("charge")
        if carrier == "by hand":
            await workflow.receive("collected")
        return await shop("ship", carrier)

    return order


@pytest.fixture
def day(code):
    @workflow.define(name="day")
    async def day():
        return await code["call"]()

    return day


@pytest.mark.parametrize(("answer", "effects"), [("keep", ["ship ups"]), ("rerun", ["charge", "ship ups"])])
async def test_a_failed_child_with_other_arguments_blocks_its_parent(app, shop, code, order, day, answer, effects):
    code["call"] = lambda: order("dhl")
    run = await shop.failed(day, "ship")
    code["call"] = lambda: order("ups")
    why = await why_blocked(await run.resume())
    assert "is part done" in why and "`carrier` differs" in why and shop.effects == []
    assert await (await run.resume(**{answer: "order"})).result() == "ship ups"
    assert shop.effects == effects


async def test_a_renamed_child_goes_on_through_later_failures(storage, app, shop, code, order, day):
    fulfil = workflow.define(name="fulfil")(order.__wrapped__)
    code["call"] = lambda: order("dhl")
    run = await shop.failed(day, "ship")
    code["call"], shop.broken = lambda: fulfil("ups"), {"ship"}
    assert "keep='fulfil'" in await why_blocked(await run.resume())
    await reaches(await run.resume(keep="fulfil"), workflow.FAILED)
    shop.broken = set()
    assert await (await run.resume()).result() == "ship ups"
    assert shop.effects == ["ship ups"]
    assert sorted(info.name for info in await workflow.find()) == ["day", "fulfil"]


async def test_a_child_that_had_done_nothing_just_gets_its_new_arguments(app, shop, code, order, day):
    code["call"] = lambda: order("")
    run = await shop.failed(day)
    code["call"] = lambda: order("ups")
    assert await (await run.resume()).result() == "ship ups"


async def test_an_edit_does_not_start_a_second_child_beside_a_running_one(shop, code, order, day):
    code["call"] = lambda: order("by hand")
    async with a_node():
        run = await day.start()
        child = workflow.handle((await eventually(lambda: workflow.find(name="order")))[0].id)
        await reaches(child, waiting_for="collected")
    code["call"] = lambda: order("ups")
    async with a_node():
        assert "`carrier` differs" in await why_blocked(run)
        await run.resume(keep="order")
        assert await run.result() == await child.result() == "ship ups"
    assert shop.effects == ["charge", "ship ups"]


@pytest.mark.parametrize("broken", ["ship", "mail"])
async def test_a_child_that_is_moved_into_its_parent_blocks_it(app, shop, code, order, day, broken):
    async def then_mail(work):
        await work
        await shop("mail")

    code["call"] = lambda: then_mail(order("dhl"))
    run = await shop.failed(day, broken)
    code["call"] = lambda: then_mail(order.__wrapped__("dhl"))
    assert "now asks for charge in its place" in await why_blocked(await run.resume())
    assert "keep=" not in await why_blocked(await run.resume(keep="charge"))
    assert shop.effects == []


@pytest.mark.parametrize("name", ["charge", "order"])
async def test_a_fork_refuses_to_keep_what_is_in_a_child_that_it_starts_afresh(app, shop, code, order, day, name):
    code["call"] = lambda: order("dhl")
    run = await shop.failed(day, "ship")
    assert f"afresh, so it cannot keep {name}" in await refusal(run.fork(0, keep=name))


async def test_a_child_that_a_fork_has_kept_can_be_rerun_there(app, shop, code, order, day):
    code["call"] = lambda: order("dhl")
    fork = await (await shop.failed(day)).fork(1)
    await fork.result()
    await (await fork.resume(rerun="order")).result()
    assert shop.effects == ["charge", "ship dhl"]


async def test_whoever_waits_for_a_run_is_told_of_a_blocked_child_at_any_depth(storage, app, eager_unloading, caplog):
    @workflow.define
    async def nested(depth):
        await (nested.options(workflow_id=f"at {depth - 1}")(depth - 1) if depth else asyncio.to_thread(print))

    waiting = asyncio.create_task(nested.options(workflow_id="top")(2))
    await eventually(lambda: "workflow 'top' waits for its child 'at 0', which is BLOCKED: it uses" in caplog.text)
    waiting.cancel()


async def test_an_answer_to_a_parent_reaches_the_child_that_is_blocked(app, shop, code, day):
    currencies = ["usd"]

    @workflow.define(name="bill")
    async def bill():
        await shop("charge", currencies[-1])
        await shop("ship")

    code["call"] = bill
    run = await shop.failed(day, "ship")
    currencies.append("USD")
    await run.resume()
    await eventually(lambda: workflow.find(status=workflow.BLOCKED))
    await (await run.resume(keep="charge")).result()
    assert shop.effects == ["ship"]


async def test_a_fork_asks_before_it_repeats_a_child_that_was_interrupted(app, shop, code, order, day):
    code["call"] = lambda: order("by hand")
    run = await day.start()
    await eventually(lambda: workflow.find(waiting_for="collected"))
    await run.cancel()
    await reaches(run, workflow.CANCELED)
    code["call"] = lambda: order("ups")
    assert "A fork would start it afresh" in await refusal(run.fork(1))
    await (await run.fork(1, rerun="order")).result()
    assert shop.effects == ["charge", "charge", "ship ups"]


async def test_a_resume_does_not_take_over_another_run_that_has_its_childs_id(app, shop, code, order, day):
    taken = order.options(workflow_id="taken")
    await taken("dhl")
    code["call"] = lambda: taken("ups")
    run = await shop.failed(day)
    with pytest.raises(workflow.WorkflowConflictError, match="already started with other arguments"):
        await (await run.resume()).result()
    code["call"] = lambda: taken("fedex")
    await why_blocked(await run.resume())
    with pytest.raises(workflow.WorkflowConflictError, match="already started with other arguments"):
        await (await run.resume(keep="order")).result()
    assert shop.effects == []

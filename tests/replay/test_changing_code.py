import asyncio

import pytest
from replay_support import a_node, reaches, sql, why_blocked
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow.testing import crash_at_every_step
from actorflow.workflow import _loading, _registry

deploy = workflow.define(name="order")  # The latest definition of a name is the one that a node uses.


@pytest.fixture
def step(calls):
    @af.remote
    async def step(*arguments):
        calls.append(workflow.current().workflow_id)
        if "bad" in arguments:
            raise LookupError
        return arguments

    return lambda name, *arguments: step.options(name=name).remote(*arguments)


async def test_code_that_does_not_fit_blocks_a_run_until_code_that_does_is_deployed(storage, step, calls):
    async def original():
        await step("charge", 10)
        await asyncio.sleep(0.001)
        return await workflow.receive("shipped")

    async def renamed():
        await step("bill", 10)

    async def other_arguments():
        await step("charge", 11)

    async def no_sleep():
        await step("charge", 10)
        await workflow.receive("shipped")

    async def ends_early():
        await step("charge", 10)

    async def raises():
        raise NameError("typo")

    async def other_parameters(new):
        pass

    order = deploy(original)
    async with a_node():
        run = await order.start()
        await reaches(run, waiting_for="shipped")
    for body, message in {
        renamed: "has the step charge at position 1, but the code now asks for the step bill",
        other_arguments: "asks for charge with other arguments",
        no_sleep: "has a sleep at position 2, but the code now asks for a message on 'shipped'",
        ends_early: "has a sleep at position 2, but the code now ends",
        raises: "the code now raises NameError('typo')",
        other_parameters: "missing a required argument: 'new'",
    }.items():
        order = deploy(body)
        async with a_node():
            await run.send("shipped", body.__name__)
            assert message in await why_blocked(run)
    order = deploy(original)
    async with a_node():
        assert await run.result() == "renamed"
    assert calls == [run.id]


async def test_a_patch_applies_to_the_runs_that_had_not_passed_it(step):
    async def old():
        await workflow.receive("first")
        await step("charge")
        await workflow.receive("last")

    async def new():
        await workflow.receive("first")
        if patched := workflow.patched("check"):
            await step("check")
        await step("charge")
        await workflow.receive("last")
        return patched

    async def without_the_patch():
        await workflow.receive("first")
        await step("check")
        await step("charge")
        await workflow.receive("last")
        return "tidy"

    order = deploy(old)
    async with a_node():
        ahead, behind = await order.start(), await order.start()
        await ahead.send("first")
        await reaches(ahead, waiting_for="last")
    order = deploy(new)
    async with a_node():
        fresh, last = await order.start(), await order.start()
        for run in (behind, fresh, last):
            await run.send("first")
            await reaches(run, waiting_for="last")
    async with a_node():
        for run in (ahead, behind, fresh):
            await run.send("last")
        assert [await run.result() for run in (ahead, behind, fresh)] == [False, True, True]
    order = deploy(without_the_patch)
    async with a_node():
        await last.send("last")
        assert await last.result() == "tidy"


async def test_a_patch_applies_to_a_run_that_began_with_it_and_crashed_just_before_it(step):
    @workflow.define
    async def job():
        first = workflow.patched("first")
        await asyncio.gather(step("a"), step("b"))
        second = workflow.patched("second")
        await asyncio.sleep(60)
        return first, second, workflow.patched("third")

    assert await crash_at_every_step(job) == (True, True, True)


async def test_the_choice_of_a_patch_is_stored_before_anything_that_follows_from_it(gates):
    @af.remote
    async def stubborn():
        try:
            await gates["never"].wait()
        finally:
            await asyncio.shield(gates["let go"].wait())

    @workflow.define
    async def job():
        step = stubborn.remote()
        await workflow.receive("go")
        step.cancel()  # No step starts until this one has stopped, but timers go on.
        if patched := workflow.patched("pause"):
            await asyncio.sleep(0.001)
        await workflow.receive("end")
        return patched

    async with a_node():
        run = await job.start()
        await eventually(lambda: "never" in gates)
        await run.send("go")
        await eventually(lambda: sql("SELECT 1 FROM af_events WHERE name = '<sleep>'"))
    gates["let go"].set()
    async with a_node():
        await run.send("end")
        assert await run.result() is True


async def test_a_failed_run_resumes_through_edits_and_keeps_the_steps_that_still_match(step, calls):
    async def old():
        await step("first", 1)
        await step("second", 2)
        await step("third", "bad")

    async def new():
        return workflow.patched("early"), await step("second", 2), await step("first", 1), await step("third", "good")

    order = deploy(old)
    async with a_node():
        await reaches(run := await order.start(), workflow.FAILED)
    order = deploy(new)
    async with a_node():
        assert await (await run.resume()).result() == (False, (2,), (1,), ("good",))
    assert len(calls) == 4


async def test_a_history_from_across_python_3_12_blocks_only_if_it_used_wait_for(step, monkeypatch):
    @workflow.define
    async def job(limit):
        await asyncio.wait_for(step("work"), limit) if limit else await step("work")
        return await workflow.receive("go")

    async with a_node():
        affected, unaffected = [await job.start(limit) for limit in (60, None)]
        for run in (affected, unaffected):
            await reaches(run, waiting_for="go")
    here = _loading.PYTHON
    monkeypatch.setattr(_loading, "PYTHON", "3.12" if here == "3.11" else "3.11")
    async with a_node():
        for run in (affected, unaffected):
            await run.send("go", 1)
        assert f"recorded on Python {here}, where asyncio.wait_for" in await why_blocked(affected)
        assert await unaffected.result() == 1


async def test_starting_a_workflow_whose_name_a_later_one_took_is_warned_of_once(caplog):
    def make(number):
        @workflow.define(name="numbered")
        async def numbered():
            return number[0]

        return numbered

    first, second = make([1]), make([2])
    async with af.Node():
        assert (await second(), caplog.text) == (2, "")
        assert [await first(), await first()] == [1, 1]
    assert caplog.text.count("numbered was defined again") == 1


SHOP = """
    import asyncio
    import actorflow as af
    from actorflow import workflow

    @af.remote
    async def charge(amount):
        print("charged", file=open("effects", "a"), flush=True)

    @workflow.define
    async def order(amount):
        await charge.remote(AMOUNT)
        await workflow.receive("shipped")

    async def main():
        async with af.Node():
            for amount in (5, 500):
                await order.options(workflow_id=f"order-{amount}").start(amount)
            while len(await workflow.find(waiting_for="shipped")) < 2:
                await asyncio.sleep(0.01)

    if __name__ == "__main__":
        asyncio.run(main())
"""


def test_check_names_the_runs_that_new_code_would_block_and_changes_nothing(project):
    project.write("store/shop.py", SHOP.replace("AMOUNT", "amount"))
    project.python("-m", "store.shop")
    before = sql("SELECT * FROM af_runs"), sql("SELECT * FROM af_events")
    project.write("store/shop.py", SHOP.replace("AMOUNT", "min(amount, 100)"))
    lines = project.cli("workflow", "check", "store.shop", code=1).stdout.splitlines()
    assert lines[0].startswith("order-500: its history has the step charge at position 1")
    assert lines[1:] == ["1 of 2 unfinished runs fit this code."]
    assert (sql("SELECT * FROM af_runs"), sql("SELECT * FROM af_events")) == before
    assert len(project.lines("effects")) == 2


def multiplier(settings, client=None):
    @af.remote
    async def scale(number):
        return client or number * settings["factors"][0]

    @workflow.define
    async def multiply():
        return await scale.remote(await workflow.receive("number"))

    return multiply


async def test_runs_of_one_factorys_workflows_go_on_with_their_own_or_are_blocked():
    async with af.Node():
        runs = [await multiplier({"factors": [factor]}).start() for factor in (2, 3, 4)]
    _registry._variants.clear()  # As in a new process.
    made_again = [multiplier({"factors": [factor]}) for factor in (2, 3)]
    async with af.Node():
        for run in runs:
            await run.send("number", 5)
        assert [await run.result() for run in runs[:2]] == [10, 15] and made_again
        assert "started with another value of scale.settings" in await why_blocked(runs[2])


async def test_workflows_that_cannot_be_told_apart_are_refused_or_blocked():
    async with af.Node():
        first, second = (multiplier((), client=object()) for _ in range(2))
        run = await first.start()
        with pytest.raises(ValueError, match="give each its own name"):
            await second.start()
    _registry._variants.clear()
    made_again = [multiplier((), client=object()) for _ in range(2)]
    async with af.Node():
        await run.send("number", 5)
        assert "not known which one was started" in await why_blocked(run) and made_again


async def test_a_wrong_call_is_shown_the_right_one(app):
    @workflow.define
    async def nap():
        await workflow.sleep(1)

    with pytest.raises(AttributeError, match=r"in place of nap.remote\(...\), write `await nap\(...\)`"):
        nap.remote()
    with pytest.raises(TypeError, match=r"goes in nap.options\(workflow_id=...\)"):
        await nap(workflow_id="a")
    with pytest.raises(TypeError, match=r"write `await asyncio.sleep\(seconds\)`"):
        await nap()
    with pytest.raises(AttributeError, match=r"write Cart.get\(key\) in place of Cart.remote"):
        af.durable(type("Cart", (), {})).remote()

"""What a resume or fork keeps, what it asks, and what the answers do."""

import asyncio
import contextlib
import functools

import pytest
from replay_support import a_node, reaches, refusal, why_blocked
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._api import functions
from actorflow.workflow import WorkflowConflictError


@pytest.fixture
def order(shop):
    @workflow.define
    async def order():
        await shop("reserve")
        await shop("charge")
        try:
            await shop("ship")
        except ConnectionError:
            await shop("refund")
            raise

    return order


async def test_a_refunded_order_is_shipped_only_once_it_is_charged_again(storage, app, shop, order):
    run = await shop.failed(order, "ship")
    before = await run.steps()
    for answer in ({}, {"rerun": "all"}, {"rerun": "refund"}, {"keep": "charge"}):
        question = await refusal(run.resume(**answer))
        assert "refund (1 call: step 3)" in question and "reserve (1 call: step 0), charge (1 call: step 1)" in question
        assert "rerun=['charge'] (--rerun charge)" in question and "keep=['refund'] (--keep refund)" in question
    assert (await run.status(), await run.steps()) == (workflow.FAILED, before)
    await (await run.resume(rerun=["charge"])).result()
    assert (shop.effects, shop.count_keys("charge"), shop.count_keys("ship")) == (["charge", "ship"], 2, 1)
    assert [(step.name, step.status, step.superseded) for step in await run.steps()] == [
        ("reserve", "SUCCESSFUL", False),
        ("charge", "SUCCESSFUL", True),
        ("ship", "FAILED", True),
        ("refund", "SUCCESSFUL", True),
        ("charge", "SUCCESSFUL", False),
        ("ship", "SUCCESSFUL", False),
    ]


async def test_a_second_charge_is_refunded_too(app, shop, order):
    run = await shop.failed(order, "ship")
    shop.broken = {"ship"}
    await reaches(await run.resume(rerun="charge"), workflow.FAILED)
    assert (shop.effects, shop.count_keys("refund")) == (["charge", "refund"], 2)
    assert "refund (1 call: step 6)" in await refusal(run.resume())


async def test_a_refund_that_failed_may_still_have_undone_the_charge(app, shop, order):
    assert "called refund" in await refusal((await shop.failed(order, "ship", "refund")).resume())


async def test_wrong_answers_are_refused(app, shop, order):
    run = await shop.failed(order, "ship")
    for answer, error, text in [
        ({"rerun": "chrage"}, ValueError, "did you mean 'charge'"),
        ({"rerun": 9}, ValueError, "has no step 9"),
        ({"rerun": "charge", "keep": ["charge"]}, ValueError, "in both"),
        ({"keep": True}, TypeError, "keep takes"),
    ]:
        with pytest.raises(error, match=text):
            await run.resume(**answer)
    assert await run.status() == workflow.FAILED


@pytest.mark.parametrize("failure", ["its own error", "a timeout", "a sibling's error"])
async def test_any_failure_makes_a_handlers_step_a_question(app, shop, failure):
    async def clean_up():  # It hears an error of its own, inside the `finally` of its caller.
        with contextlib.suppress(ConnectionError):
            await shop("flush")
        await shop("unlock")

    async def locked():
        await shop("lock")
        try:
            if failure == "its own error":
                raise ValueError
            await workflow.publish("locked", True)
            await workflow.receive("never", timeout=0.01 if failure == "a timeout" else None)
        finally:
            await clean_up()

    @workflow.define
    async def job():
        async with asyncio.TaskGroup() as group:
            group.create_task(locked())
            if failure == "a sibling's error":
                await workflow.handle(workflow.current().workflow_id).get("locked")
                await shop("other")

    run = await shop.failed(job, "other", "flush")
    assert "unlock (1 call" in (await refusal(run.resume())).partition("While it handled the error")[2]


async def test_on_resume_answers_once_in_the_code(app, shop):
    lock, unlock = (shop.step(name, on_resume="rerun") for name in ("lock", "unlock"))
    notify = shop.step("notify", on_resume="keep")

    @workflow.define
    async def job():
        await lock.remote()
        try:
            await shop("work")
        finally:
            await unlock.remote()
            await notify.remote()

    await (await (await shop.failed(job, "work")).resume()).result()
    assert shop.effects == ["lock", "work", "unlock"]


async def test_on_resume_that_is_added_after_the_failure_counts(app, shop):
    @workflow.define
    async def job():
        await asyncio.gather(shop("load"), return_exceptions=True)
        await shop("sum up")

    run = await shop.failed(job, "load")
    assert "sum up" in await refusal(run.resume(retry_failed=True))
    shop.step("sum up", on_resume="rerun")
    await (await run.resume(retry_failed=True)).result()
    assert shop.effects == ["load", "sum up"]


async def test_a_step_that_fails_inside_a_handler_for_something_else_is_a_plain_failure(app, shop):
    @workflow.define
    async def job():
        try:
            {}["cached"]
        except KeyError:
            await shop("fetch")

    await (await (await shop.failed(job, "fetch")).resume()).result()
    assert shop.effects == ["fetch"]


async def test_steps_that_ran_before_the_body_looked_at_the_error_are_no_question(app, shop):
    @workflow.define
    async def job():
        early = shop("early")
        await shop("second")
        await shop("third")
        await early

    await (await (await shop.failed(job, "early")).resume()).result()
    assert shop.effects == ["early"]


@pytest.mark.parametrize("through_tasks", [False, True])
async def test_a_plain_resume_retries_the_rest_of_a_failed_gather(app, shop, through_tasks):
    async def load(number):
        return await shop("load", number)

    @workflow.define
    async def job():
        loads = [asyncio.ensure_future(load(number) if through_tasks else shop("load", number)) for number in range(4)]
        try:
            return await asyncio.gather(*loads)
        finally:
            await asyncio.wait(loads)

    run = await shop.failed(job, "load 0", "load 2", "load 3")
    assert await (await run.resume()).result() == [f"load {number}" for number in range(4)]
    assert sorted(shop.effects) == ["load 0", "load 2", "load 3"]


@pytest.mark.parametrize("draw", [workflow.uuid4, workflow.random, workflow.now])
@pytest.mark.parametrize("drawn", ["before the step that fails", "after it"])
async def test_the_next_persons_pay_is_kept_whatever_was_drawn_for_it(app, shop, draw, drawn):
    @workflow.define
    async def payroll():
        for who in ("ann", "bob", "cat", "dan"):
            with contextlib.suppress(ConnectionError):
                value = draw() if drawn != "after it" else None
                await shop("look up", who)
                await shop("pay", who, value or draw())

    run = await shop.failed(payroll, "look up bob")
    assert "look up (2 calls: step 3, 5), pay (2 calls: step 4, 6)" in await refusal(run.resume(retry_failed=True))
    await (await run.resume(retry_failed=True, keep="all")).result()
    assert [effect.split()[-2 if "up" in effect else 0] for effect in shop.effects] == ["up", "pay"]
    assert shop.effects[1].startswith("pay bob")
    assert len({effect.split(maxsplit=2)[2] for effect, _ in shop.keys if effect.startswith("pay")}) == 4


async def test_a_value_that_was_drawn_for_the_next_person_stays_theirs(app, shop):
    @workflow.define
    async def payroll():
        for who in ("bob", "cat"):
            with contextlib.suppress(ConnectionError):
                first = workflow.uuid4()
                await shop("look up", who)
                await shop("pay", who, first, workflow.uuid4())

    await (await (await shop.failed(payroll, "look up bob")).resume(retry_failed=True, keep="all")).result()
    assert [effect[:7] for effect in shop.effects] == ["look up", "pay bob"]
    assert len({word for effect, _ in shop.keys if effect.startswith("pay") for word in effect.split()[2:]}) == 4


async def test_draws_that_may_have_shifted_block_the_run_before_any_is_used(app, shop):
    @workflow.define
    async def payroll():
        for who in ("bob", "cat"):
            (outcome,) = await asyncio.gather(shop("look up", who), return_exceptions=True)
            await (shop("complain") if isinstance(outcome, Exception) else shop("greet", who))
            await shop("pay", who, workflow.uuid4())

    run = await (await shop.failed(payroll, "look up bob")).resume(retry_failed=True, keep="all")
    assert "unused result of the step pay" in await why_blocked(run)
    await (await run.resume(keep="pay")).result()
    assert shop.effects == ["look up bob", "greet bob"]


async def test_keep_gives_each_changed_call_the_result_that_is_most_like_it(app, shop):
    people = ["ann", "bob", "cat"]

    @workflow.define
    async def payroll():
        paid = [await shop("pay", who, workflow.uuid4()) for who in people]
        await shop("report")
        return paid

    run = await shop.failed(payroll, "report")
    people.reverse()
    await why_blocked(await run.resume())
    assert [text[:7] for text in await (await run.resume(keep="pay")).result()] == ["pay cat", "pay bob", "pay ann"]
    assert shop.effects == ["report"]


@pytest.mark.parametrize("edit", ["renamed", "given a name", "moved into a child", "a step is added before it"])
async def test_a_step_under_another_name_is_not_repeated_in_silence(app, shop, edit):
    async def transfer(who):
        shop.effects.append(f"paid {who}")

    @workflow.define
    async def pay_one(who):
        await steps[0].remote(who)

    steps, edits = [af.remote(transfer)], []

    @workflow.define
    async def payroll():
        if edits == ["a step is added before it"]:
            await shop("check", "ann")
        await (pay_one if edits == ["moved into a child"] else steps[0].remote)("ann")
        await shop("report")

    run = await shop.failed(payroll, "report")
    edits.append(edit)
    if edit == "renamed":
        functions.step_names.remove("transfer")
        transfer.__name__ = transfer.__qualname__ = "wire"
    steps[0] = af.remote(transfer).options(**{"name": "wire"} if edit == "given a name" else {})
    await run.resume()
    if edit != "a step is added before it":
        assert "unused result of the step transfer" in await why_blocked(run)
        await run.resume(keep="all")
    await run.result()
    assert shop.effects == ["check ann"] * (edit == "a step is added before it") + ["report"]


async def test_a_step_that_is_rerun_and_leads_another_way_blocks_the_run(app, shop):
    stock = []

    @af.remote
    async def in_stock():
        return bool(stock)

    @workflow.define
    async def job():
        await shop("charge")
        if not await in_stock.remote():
            await shop("refund")
            raise LookupError
        await shop("ship")

    run = await shop.failed(job)
    stock.append(1)
    question = await refusal(run.resume(rerun="in_stock"))
    assert "it called refund (1 call: step 2)" in question and "rerun too: charge (1 call: step 0)" in question
    await run.resume(rerun="in_stock", keep="refund")
    assert "asks for ship, where it had called refund" in await why_blocked(run)
    assert shop.effects == []


async def test_the_question_suggests_only_the_calls_that_came_before_each_refund(app, shop):
    async def one(number):
        await shop("charge", number)
        try:
            await shop("ship", number)
        except ConnectionError:
            await shop("refund", number)

    @workflow.define
    async def job():
        for number in range(3):
            await one(number)

    run = await shop.failed(job, "ship 1", "ship 2")
    assert "as in rerun=[2, 5] (--rerun 2,5)" in await refusal(run.resume(retry_failed=True))
    assert "called refund" in await refusal(run.resume(retry_failed=True, rerun=2))
    await (await run.resume(retry_failed=True, rerun=[2, 5])).result()
    assert shop.effects == ["charge 1", "ship 1", "charge 2", "ship 2"]


async def test_an_error_that_a_fallback_made_up_for_can_be_left_standing(app, shop):
    @workflow.define
    async def job():
        try:
            await shop("card")
        except ConnectionError:
            await shop("transfer")
            await shop("ship")

    run = await shop.failed(job, "card", "ship")
    assert "let the error stand: keep=[0] (--keep 0)" in await refusal(run.resume())
    await (await run.resume(keep=[0])).result()
    assert shop.effects == ["ship"]


@pytest.mark.parametrize("charges", ["the parent", "the child"])
@pytest.mark.parametrize("go_on", ["resume", "fork"])
async def test_a_refund_is_asked_about_across_parent_and_child(app, shop, charges, go_on):
    async def order(is_mine, ship):
        if is_mine:
            await shop("charge")
        try:
            await ship()
        except ConnectionError:
            if not is_mine:
                await shop("refund")
            raise

    @workflow.define
    async def child():
        await order(charges == "the child", lambda: shop("ship"))

    @workflow.define
    async def parent():
        await order(charges == "the parent", child)

    run = await shop.failed(parent, "ship")
    going_on = run.resume if go_on == "resume" else functools.partial(run.fork, int(charges == "the parent"))
    if go_on == "resume" or charges == "the parent":  # Otherwise the fork keeps nothing.
        for answer in ({}, {"rerun": "refund"}):
            assert "as in rerun=['charge']" in await refusal(going_on(**answer))
    await (await going_on(rerun="charge")).result()
    assert shop.effects == ["charge", "ship"]


@pytest.mark.parametrize("handled", ["by a saga", "by a fallback"])
async def test_a_child_whose_parent_has_dealt_with_its_failure_is_not_resumed_alone(app, shop, handled):
    @workflow.define
    async def child():
        await shop("ship")

    @workflow.define
    async def parent():
        async with workflow.saga() as saga:
            saga.undo(shop.step("refund"))
            with contextlib.suppress(*[ConnectionError] * (handled == "by a fallback")):
                await child.options(workflow_id="child")()
            await shop("courier")

    await shop.failed(parent, "ship")
    assert await asyncio.to_thread(workflow.resume_all, True, keep="all") == []
    assert "which after this failure called" in await refusal(workflow.handle("child").resume())
    assert shop.effects == []
    await (await workflow.handle("child").resume(keep="all")).result()


async def test_a_call_that_could_not_take_effect_again_is_refused(app, shop):
    @af.durable
    class Till:
        def take(self): ...

    @workflow.define
    async def child(): ...

    @workflow.define
    async def parent():
        await child.options(workflow_id="child")()
        await Till.get(1).take.options(key="once").remote()

    run = await shop.failed(parent)
    for going_on in (run.resume(rerun=0), run.fork(0, keep="Till.take")):
        assert "while that id is taken" in await refusal(going_on)
    for going_on in (run.resume(rerun=1), run.fork(1)):
        assert "a key= that has been used" in await refusal(going_on)


async def test_a_failed_graph_is_given_again_with_a_node_edited(app, shop):
    def run(source):
        loaded = shop.step("load").bind(source)
        return workflow.run(shop.step("join").bind(shop.step("other").bind(), loaded), workflow_id="graph")

    shop.broken = {"load typo"}
    for source in ("typo", "typo"):
        with pytest.raises(workflow.WorkflowExecutionError):
            await asyncio.to_thread(run, source)
    for source in ("right", "right"):
        assert await asyncio.to_thread(run, source) == "join other load right"
    with pytest.raises(WorkflowConflictError, match="other arguments"):
        await asyncio.to_thread(run, "typo")
    assert [effect for effect in shop.effects if effect != "other"] == ["load right", "join other load right"]
    assert shop.count_keys("other") == 1


async def test_a_name_in_question_reruns_only_the_calls_in_question_and_an_index_only_one(app, shop):
    @workflow.define
    async def job():
        await shop("report", 1)
        await asyncio.gather(shop("load"), return_exceptions=True)
        await shop("report", 2)

    run = await shop.failed(job, "load")
    await (await run.resume(retry_failed=True, rerun="report")).result()
    await (await run.resume(rerun=[0])).result()
    await (await run.resume(rerun=["report"])).result()
    assert shop.effects == ["load", "report 2", "report 1", "report 1", "report 2"]


async def test_a_retry_loop_of_the_body_does_not_pay_twice(app, shop):
    @workflow.define
    async def job():
        for _ in range(3):
            with contextlib.suppress(ConnectionError):
                return await shop("pay")
            await workflow.publish("retrying", True)
            await workflow.receive("again")
        return None

    shop.broken = {"pay"}
    await (run := await job.start()).get("retrying")
    shop.broken = set()
    await run.send("again")
    await run.result()
    assert "failed and then succeeded" in await refusal(run.resume(retry_failed=True))
    assert await (await run.resume(retry_failed=True, keep="pay")).result() == "pay"
    assert shop.effects == ["pay"]


async def test_a_later_turns_result_is_not_given_to_a_call_with_the_same_arguments(app, shop):
    @workflow.define
    async def job():
        for who in ("bob", "cat"):
            with contextlib.suppress(ConnectionError):
                await shop("log in", who)
                await shop("read balance")

    run = await shop.failed(job, "log in bob")
    assert "later turn of a loop" in await why_blocked(await run.resume(retry_failed=True, keep="all"))
    await (await run.resume(rerun="read balance")).result()
    assert shop.effects == ["log in bob", "read balance"]


@pytest.mark.parametrize(("answer", "effects"), [("keep", ["ship"]), ("rerun", ["charge 6", "ship"])])
@pytest.mark.parametrize("state", ["failed", "waiting"])
async def test_a_changed_argument_blocks_until_it_is_answered(shop, state, answer, effects):
    amounts = [5]

    @af.remote
    async def charge(amount, currency="EUR"):
        shop.effects.append(f"charge {amount}")
        return amount

    @workflow.define(name="edited")
    async def job():
        charged = await charge.remote(1), await charge.remote(amounts[-1])
        await workflow.receive("go")
        await shop("ship")
        return charged

    async with a_node():
        shop.broken = {"ship"}
        await reaches(run := await job.start(), waiting_for="go")
        if state == "failed":
            await run.send("go")
            await reaches(run, workflow.FAILED)
    amounts.append(6)
    shop.broken, shop.effects = set(), []
    async with a_node():
        await (run.resume() if state == "failed" else run.send("go"))
        assert "charge with other arguments (the argument `amount` differs)" in await why_blocked(run)
        assert await (await run.resume(**{answer: "charge"})).result() == (1, 5 if answer == "keep" else 6)
    assert shop.effects == effects


async def test_what_is_published_and_emitted_after_the_failure_is_made_anew(storage, app, shop):
    @workflow.define
    async def job():
        await workflow.emit("events", "began")
        await workflow.publish("state", "working")
        try:
            await shop("export")
        except ConnectionError:
            await workflow.publish("state", "failed")
            await workflow.publish("why", "down")
            await workflow.emit("events", "failed")
            raise
        await workflow.emit("events", "done")

    await (run := await (await shop.failed(job, "export")).resume()).result()
    assert [item.value async for item in run.stream("events")] == ["began", "failed", "done"]
    assert await run.get("state") == "working"
    with pytest.raises(KeyError):
        await run.get("why")


async def test_an_interrupted_step_stays_visible_and_keeps_its_key(app, shop, gates, calls):
    @af.remote
    async def slow():
        calls.append(workflow.current().step_key)
        await gates["go"].wait()

    @workflow.define
    async def job():
        running = slow.remote()
        await shop(await workflow.receive("name"))
        await running

    shop.broken = {"ship"}
    run = await job.start()
    await eventually(lambda: calls)
    await run.send("name", "ship")
    await reaches(run, workflow.FAILED)
    shop.broken = set()
    gates["go"].set()
    await (await run.resume()).result()
    assert [step.status for step in await run.steps() if step.name == "slow"] == ["CANCELED", "SUCCESSFUL"]
    assert calls == [calls[0]] * 2


async def test_a_graph_asks_nothing_and_runs_the_descendants_of_a_retried_node_again(app, shop):
    @af.remote
    async def done(outcome):
        shop.effects.append("done")

    @af.remote
    async def report(nothing, other):
        shop.effects.append("report")

    @workflow.define
    async def job():
        load = shop.step("load").options(**workflow.options(catch_exceptions=True))
        return report.bind(done.bind(load.bind()), shop.step("other").bind())

    run = await shop.failed(job, "load")
    await (await run.resume(retry_failed=True)).result()
    await (await run.resume(rerun="other")).result()
    assert shop.effects == ["load", "done", "report", "other", "report"]


async def test_a_parent_asks_its_childrens_questions_and_passes_the_answers_on(storage, app, shop, order):
    @workflow.define
    async def parent():
        await order()

    run = await shop.failed(parent, "ship")
    assert "In its child" in await refusal(run.resume())
    assert {info.status for info in await workflow.find()} == {workflow.FAILED}
    await (await run.resume(rerun="charge")).result()
    assert (shop.effects, len(await workflow.find())) == (["charge", "ship"], 2)


@pytest.fixture
def trip(shop):
    @workflow.define
    async def trip():
        await shop("quote")
        async with workflow.saga() as saga:
            await shop("hotel")
            saga.undo(shop.step("cancel hotel"))
            await shop("flight")

    return trip


async def test_a_child_that_was_undone_is_started_anew_only_when_it_is_named(app, shop, trip):
    @workflow.define
    async def parent():
        await trip()

    run = await shop.failed(parent, "flight")
    assert "rerun=[0]" in await refusal(run.resume())
    await (await run.resume(rerun=[0])).result()
    assert shop.effects == ["quote", "hotel", "flight"]


@pytest.mark.parametrize("from_step", [2, 3, 4])
async def test_a_fork_keeps_no_step_that_a_saga_has_undone(app, shop, trip, from_step):
    await (await (await shop.failed(trip, "flight")).fork(from_step)).result()
    assert shop.effects == ["hotel", "flight"]


async def test_a_fork_asks_what_a_handler_undid(storage, app, shop, order):
    run = await shop.failed(order, "ship")
    assert "called refund" in await refusal(run.fork(2))
    assert len(await workflow.find()) == 1
    await (await run.fork(2, rerun="charge")).result()
    await (await run.fork(0)).result()
    assert shop.effects == ["charge", "ship", "reserve", "charge", "ship"]


@pytest.mark.parametrize("bug", [NameError, AttributeError, TypeError, ImportError])
async def test_a_bug_in_the_body_blocks_a_saga_and_undoes_nothing(shop, bug):
    bugs = [bug]

    @workflow.define(name="buggy")
    async def job():
        async with workflow.saga() as saga:
            await shop("charge")
            saga.undo(shop.step("refund"))
            for kind in bugs:
                raise kind("oops")

    async with a_node():
        run = await job.start()
        assert f"{bug.__name__}: oops" in await why_blocked(run)
        assert "undo steps" in await refusal(run.cancel())
    bugs.clear()
    async with a_node():
        await run.result()
    assert shop.effects == ["charge"]


async def test_the_same_errors_from_a_step_or_outside_a_saga_are_failures(app, shop):
    @af.remote
    async def wrong():
        raise TypeError

    @workflow.define
    async def job(in_saga):
        async with workflow.saga() as saga:
            if not in_saga:
                raise TypeError
            saga.undo(shop.step("refund"))
            await wrong.remote()

    for in_saga in (True, False):
        with pytest.raises(TypeError):
            await job(in_saga)
    assert shop.effects == ["refund"]


async def fetch_from(region, day):
    return f"{region} {day}"


class Source:
    def __init__(self, region):
        self.region = region

    async def fetch(self, day):
        return f"{self.region} {day}"


def closing_over(region):
    async def fetch(day):
        return f"{region} {day}"

    return fetch


def with_a_client(region):
    client = type("Client", (), {"region": region})()

    async def fetch(day):
        return f"{client.region} {day}"

    return fetch


MAKERS = [functools.partial(functools.partial, fetch_from), lambda region: Source(region).fetch, closing_over]


@pytest.mark.parametrize("make", [*MAKERS, with_a_client], ids=["partial", "method", "closure", "client"])
async def test_two_steps_of_one_name_never_get_each_others_results(app, shop, make):
    sources = {region: af.remote(make(region)) for region in ("eu", "us")}

    @workflow.define
    async def report():
        found = []
        for region, fetch in sources.items():
            with contextlib.suppress(ConnectionError):
                await shop("log in", region)
                found.append(await fetch.remote("monday"))
        return found

    run = await (await shop.failed(report, "log in eu")).resume(retry_failed=True, keep="all")
    if make is with_a_client:
        assert "give each a name=" in await why_blocked(run)
        await run.resume(rerun="fetch")
    assert await run.result() == ["eu monday", "us monday"]


async def test_a_message_stays_with_the_turn_of_the_loop_that_received_it(app, shop):
    @workflow.define
    async def expenses():
        for who in ("ann", "bob", "cy"):
            with contextlib.suppress(ConnectionError):
                await shop("screen", who)
                await shop("pay", who, await workflow.receive("approved"))

    shop.broken = {"screen bob"}
    run = await expenses.start()
    for amount in (10, 9000):
        await run.send("approved", amount)
    await run.result()
    shop.broken = set()
    await reaches(await run.resume(retry_failed=True, keep="all"), waiting_for="approved")
    await run.send("approved", 20)
    await run.result()
    assert [effect for effect in shop.effects if "pay" in effect] == ["pay ann 10", "pay cy 9000", "pay bob 20"]
    shop.effects.clear()
    await (await run.resume(rerun="pay")).result()
    assert shop.effects == ["pay ann 10", "pay bob 20", "pay cy 9000"]


async def test_a_step_that_is_replaced_by_its_next_version_blocks_the_run(app, shop):
    names = ["charge"]
    still_used = shop.step("charge")

    @workflow.define(name="job")
    async def job():
        await shop(names[-1], 1)
        await shop("ship")
        await still_used.remote(2)

    run = await shop.failed(job, "ship")
    names.append("charge_v2")
    assert "asks for charge_v2 in its place" in await why_blocked(await run.resume())
    await (await run.resume(keep="charge_v2")).result()
    assert shop.effects == ["ship", "charge 2"]


async def test_a_fork_asks_before_it_repeats_a_clean_up_from_before_its_step(app, shop):
    @workflow.define
    async def job():
        try:
            if shop.broken:
                raise LookupError
        finally:
            await shop("notify")

    run = await shop.failed(job, "the body")
    assert "keep=['notify']" in await refusal(run.fork(1))
    await (await run.fork(1, keep="notify")).result()
    assert shop.effects == []


async def test_a_fork_of_a_blocked_run_keeps_the_step_that_blocked_it(app, shop):
    memos = iter(["Janury", "January", "January"])
    memo = af.remote(name="memo", mode="loop")(lambda: next(memos))

    @workflow.define(name="payroll")
    async def payroll():
        text = await memo.remote()
        for who in ("ann", "bob"):
            await shop("pay", who, text)

    run = await shop.failed(payroll, "pay bob Janury")
    await why_blocked(await run.resume(rerun="memo"))
    await (await run.fork(0, keep="pay")).result()
    assert shop.effects == ["pay bob January"]


async def test_a_step_that_is_rerun_is_given_what_was_drawn_for_it(app, shop):
    @workflow.define
    async def job():
        return [await shop("slip", workflow.uuid4()) for _ in range(2)]

    run = await shop.failed(job)
    first = await run.result()
    assert await (await run.resume(rerun="slip")).result() == first == shop.effects


async def test_retry_failed_waits_again_for_a_message_that_had_not_come_in_time(app, shop):
    limits = [0.001]

    @workflow.define(name="approval")
    async def approval():
        with contextlib.suppress(TimeoutError):
            return await workflow.receive("answer", timeout=limits[-1])

    run = await shop.failed(approval)
    limits.append(60)
    await run.resume(retry_failed=True)
    await run.send("answer", "yes")
    assert await run.result() == "yes"


async def test_the_index_of_a_superseded_step_is_refused(app, shop):
    @workflow.define
    async def job():
        await shop("pay")

    run = await shop.failed(job, "pay")
    await (await run.resume()).result()
    with pytest.raises(ValueError, match=r"step 0 .* has been superseded"):
        await run.resume(rerun=0)


async def test_a_call_whose_place_and_arguments_have_both_changed_blocks_the_run(app, shop):
    converts = [True]

    @workflow.define(name="payroll")
    async def payroll():
        for who in ("ann", "bob"):
            with contextlib.suppress(ConnectionError):
                await shop("pay", who, await shop("convert", who) if converts else "EUR")

    run = await shop.failed(payroll, "convert ann")
    converts.clear()
    assert "now asks for pay with other arguments" in await why_blocked(await run.resume(True, keep="all"))
    assert shop.effects == []


async def test_one_call_can_be_named_as_new_while_the_others_keep_their_results(app, shop):
    orders = [[("b",), ("c",)]]

    @workflow.define(name="billing")
    async def billing():
        receipts = await asyncio.gather(*(shop("charge", *order) for order in orders[-1]))
        await shop("report")
        return receipts

    run = await shop.failed(billing, "report")
    with pytest.raises(ValueError, match="no call has blocked"):
        await run.resume(rerun="this")
    orders.append([(customer, "USD") for customer in "abc"])
    assert "(argument 1 and the number of arguments differ)" in await why_blocked(await run.resume())
    assert "(the number of arguments differs)" in await why_blocked(await run.resume(rerun="this"))
    assert await (await run.resume(keep="charge")).result() == ["charge a USD", "charge b", "charge c"]
    assert shop.effects == ["charge a USD", "report"]


@pytest.mark.parametrize("answer", ["this", "ask"])
async def test_a_call_that_is_added_to_a_loop_does_not_take_the_next_ones_message(app, shop, answer):
    approvers = ["manager", "cfo"]

    @workflow.define(name="approval")
    async def approval():
        decisions = []
        for person in approvers:
            await shop("ask", person)
            decisions.append(await workflow.receive("decision"))
        return await shop("book", *decisions)

    shop.broken = {"book"}
    run = await approval.start()
    for person in approvers:
        await run.send("decision", f"{person}'s")
    await reaches(run, workflow.FAILED)
    shop.broken = set()
    approvers.insert(0, "legal")
    await why_blocked(await run.resume())
    await reaches(await run.resume(rerun=answer), waiting_for="decision")
    await run.send("decision", "legal's")
    assert await run.result() == "book legal's manager's cfo's"


async def test_naming_one_call_of_a_handler_as_new_does_not_let_its_others_run(app, shop):
    alerts = ["ann"]

    @workflow.define(name="job")
    async def job():
        try:
            await shop("ship")
        except ConnectionError:
            for alert in alerts:
                await shop("alert", alert)
            raise

    run = await shop.failed(job, "ship")
    shop.broken, alerts[:] = {"ship"}, ["bob", "Ann"]
    await why_blocked(await run.resume(keep="alert"))
    for _ in range(2):  # A resume with no answer only tries it again.
        await why_blocked(await run.resume(rerun=() if shop.effects else "this"))
    assert shop.effects == ["alert bob"]

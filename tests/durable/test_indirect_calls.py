"""A keyed call that is made again, when it reached other actors through tasks, plain actors or workflows."""

import asyncio
import functools

import pytest
from durable_bank import Teller, add_in_task, peer
from durable_retries import a, attempt, b, balances, bank, c, call_outside, fails_then_is_fixed, outage, teller
from support import eventually

import actorflow as af
from actorflow import workflow

__all__ = ["bank"]


@af.remote
def add_in_worker(wallet, amount):
    af.get(wallet.add.remote(amount))


@af.remote
async def add_two_tasks_down(wallet, amount):
    await add_in_task.remote(wallet._key, amount)


@af.remote
class Clerk:
    async def add(self, wallet, amount):
        await wallet.add.remote(amount)


@workflow.define
async def add_in_workflow(wallet, amount):
    await wallet.add.remote(amount)


@af.remote
async def start_adding(wallet, amount):
    await add_in_workflow(wallet, amount)


@af.remote
def start_adding_in_worker(wallet, amount):
    workflow.run(add_in_workflow.bind(wallet, amount))


@af.remote
async def add_later(wallet, amount):
    await wallet.add.options(delay=0).remote(amount)


@af.remote
async def compute():
    return 30


RECORDED = {
    "task": lambda wallet, amount: add_in_task.remote(wallet._key, amount),
    "worker": lambda wallet, amount: add_in_worker.remote(wallet, amount),
    "task's task": lambda wallet, amount: add_two_tasks_down.remote(wallet, amount),
    "plain actor": lambda wallet, amount: Clerk.remote().add.remote(wallet, amount),
}
UNCLEAR = {
    "workflow": lambda wallet, amount: add_in_workflow(wallet, amount),
    "task's workflow": lambda wallet, amount: start_adding.remote(wallet, amount),
    "worker's workflow": lambda wallet, amount: start_adding_in_worker.remote(wallet, amount),
    "task's delayed call": lambda wallet, amount: add_later.remote(wallet, amount),
    "method's task": lambda wallet, amount: Teller.get(2).do.remote(lambda: add_in_task.remote(wallet._key, amount)),
}
WAYS = RECORDED | UNCLEAR


async def refund_in_handler(way):
    await a.add.remote(-30)
    try:
        await b.add.remote(30)
    except PermissionError:
        await WAYS[way](a, 30)
        raise


async def refund_with_no_handler(way):
    await a.add.remote(-30)
    if not await b.try_add.remote(30):
        await WAYS[way](a, 30)
        raise PermissionError


async def credit_first(way):
    await WAYS[way](c, 30)
    await b.add.remote(0)
    await a.add.remote(-30)


async def is_refused(action, why, left):
    with pytest.raises(PermissionError):
        await attempt(action)
    await b.freeze.remote(False)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=why):
            await attempt(action)
        assert await balances() == left


@pytest.mark.parametrize("way", RECORDED)
async def test_a_debit_that_was_given_back_indirectly_is_made_anew(bank, way):
    await fails_then_is_fixed(action := functools.partial(refund_in_handler, way))
    await attempt(action)
    assert await balances() == [70, 30, 0]


@pytest.mark.parametrize("way", UNCLEAR)
async def test_a_refund_that_cannot_be_proven_refuses_the_next_attempt(bank, way):
    await is_refused(functools.partial(refund_in_handler, way), "may or may not have given that back", [100, 0, 0])


async def test_a_refund_by_a_message_to_a_run_refuses_the_next_attempt(bank, monkeypatch):
    @workflow.define
    async def refunds():
        await a.add.remote(await workflow.receive("refund"))

    async def by_message(wallet, amount):
        await run.send("refund", amount)
        await run.result()

    run = await refunds.start()
    monkeypatch.setitem(WAYS, "message", by_message)
    await is_refused(functools.partial(refund_in_handler, "message"), "Run.send, which may or may not", [100, 0, 0])


async def test_a_workflow_that_a_thread_starts_is_recorded(bank, monkeypatch):
    def in_thread(wallet, amount):
        return asyncio.to_thread(workflow.run, add_in_workflow.bind(wallet, amount))

    monkeypatch.setitem(WAYS, "thread", in_thread)
    await is_refused(functools.partial(refund_in_handler, "thread"), "would count twice", [100, 0, 0])


async def test_a_refund_needs_no_handler_to_be_seen(bank):
    await fails_then_is_fixed(action := functools.partial(refund_with_no_handler, "task"))
    await attempt(action)
    assert await balances() == [70, 30, 0]


@pytest.mark.parametrize(
    ("action", "way", "left"),
    [
        (refund_with_no_handler, "workflow", [100, 0, 0]),
        *((credit_first, way, [100, 0, 30]) for way in ("task", "plain actor", "workflow", "task's delayed call")),
    ],
)
async def test_an_indirect_change_that_stands_is_never_made_twice(bank, action, way, left):
    await is_refused(functools.partial(action, way), "which would count twice", left)


async def handler_calls_any_task():
    await a.add.remote(-30)
    try:
        await b.add.remote(30)
    except PermissionError:
        await compute.remote()
        raise


async def keyed_debit_in_task():
    await add_in_task.remote("a", -30, "debit")
    try:
        await b.add.remote(30)
    except PermissionError:
        await a.add.remote(30)
        raise


@af.remote
async def transfer_with_keys():
    await a.add.options(key="debit").remote(-30)
    try:
        await b.add.remote(30)
    except PermissionError:
        await a.add.options(key="refund").remote(30)
        raise


async def all_in_a_task():
    await transfer_with_keys.remote()


@pytest.mark.parametrize(
    ("action", "left"), [(handler_calls_any_task, 70), (keyed_debit_in_task, 100), (all_in_a_task, 100)]
)
async def test_other_unclear_clean_ups_are_refused(bank, action, left):
    await is_refused(action, "may or may not have given that back", [left, 0, 0])


async def computes():
    await a.add.remote(-await compute.remote())
    await b.add.remote(await compute.remote())


async def with_a_key():
    await add_in_task.remote("a", -30, "debit")
    await add_in_task.remote("b", 30)


async def with_a_workflow_id():
    await add_in_workflow.options(workflow_id="debit")(a, -30)
    await b.add.remote(30)


async def debit_in_task():
    await add_in_task.remote("a", -30)
    try:
        await b.add.remote(30)
    except PermissionError:
        await a.add.remote(30)
        raise


async def only_reports_its_failure():
    try:
        await b.add.remote(30)
    except PermissionError:
        await add_in_task.remote("c", 0)
        await add_in_workflow(c, 0)
        raise
    await a.add.remote(-30)


@pytest.mark.parametrize("action", [computes, with_a_key, with_a_workflow_id, debit_in_task, only_reports_its_failure])
async def test_what_is_safe_to_repeat_goes_on(bank, action):
    await fails_then_is_fixed(action)
    await attempt(action)
    assert await balances() == [70, 30, 0]


async def fallback():
    try:
        await add_in_task.remote("b", 30)
    except PermissionError:
        await c.add.remote(30)
    await a.add.remote(-30)
    call_outside()


async def test_a_task_cannot_do_what_a_standing_fallback_has_replaced(bank):
    with pytest.raises(ConnectionError):
        await attempt(fallback)
    await b.freeze.remote(False)
    outage.clear()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"'b'\).add through add_in_task changed nothing"):
            await attempt(fallback)
        assert await balances() == [70, 0, 30]


@af.remote
async def slow_credit(is_slow):
    if is_slow:
        await eventually(lambda: not outage)
    await c.add.remote(30)


left_running = []


async def is_debited():
    return await a.balance.remote() == 70


async def waits_for_its_task():
    left_running.append(credit := slow_credit.remote(not left_running))
    await a.add.remote(-30)
    await credit


@pytest.mark.parametrize("task_ends_first", [True, False])
async def test_a_task_that_outlives_its_attempt_counts_once(storage, bank, task_ends_first):
    left_running.clear()
    first = attempt(waits_for_its_task)
    await eventually(is_debited)
    af.cancel(first)
    await teller.do.remote(is_debited)  # It takes one call at a time, so the first has ended by then.
    if task_ends_first:
        outage.clear()
        await left_running[0]
        with pytest.raises(RuntimeError, match="through slow_credit, which would count twice"):
            await attempt(waits_for_its_task)
    else:
        await attempt(waits_for_its_task)
        outage.clear()
        with pytest.raises(RuntimeError, match="has since been made again"):
            await left_running[0]
    assert await balances() == [70, 0, 30]


async def starts_a_task():
    left_running.append(slow_credit.remote(True))


async def test_a_task_of_a_call_that_succeeded_is_free(bank):
    await attempt(starts_a_task)
    outage.clear()
    await left_running.pop()
    assert await balances() == [100, 0, 30]


async def test_a_crash_after_a_tasks_refund_starts_afresh(storage, project):
    call = "Teller.get(1).transfer_with_refund_task.options(key='once').remote({})"
    async with peer(project) as other:
        await other.ask("Wallet.get('b').freeze.remote(True)")
        assert await other.ask(call.format(True)) == "dead"
    async with af.Node():
        await b.freeze.remote(False)
        await Teller.get(1).transfer_with_refund_task.options(key="once").remote(False)
        assert await balances() == [-30, 30, 0]

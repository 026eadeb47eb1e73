"""The calls that a keyed call makes, when it is tried again after a failure or a crash."""

import asyncio
import contextlib
import random

import pytest
from durable_bank import Teller, add_in_task
from durable_retries import a, attempt, b, balances, bank, c, call_outside, fails_then_is_fixed, outage, teller
from runs_support import sql

from actorflow import workflow
from actorflow.exceptions import TaskTimeoutError

__all__ = ["bank"]


async def no_refund():
    await a.add.remote(-30)
    await b.add.remote(30)


async def refund():
    await a.add.remote(-30)
    try:
        await b.add.remote(30)
    except PermissionError:
        await a.add.remote(30)
        raise


async def refund_with_no_handler():
    await a.add.remote(-30)
    if not await b.try_add.remote(30):
        await a.add.remote(30)
        raise PermissionError


async def checked_first():
    if await a.balance.remote() < 100:
        raise ValueError("it has already been debited")
    await no_refund()


async def side_by_side():
    for outcome in await asyncio.gather(b.add.remote(30), a.add.remote(-30), return_exceptions=True):
        if outcome:
            raise outcome


async def under_a_lock():
    await c.freeze.remote(True)
    try:
        await no_refund()
    finally:
        await c.freeze.remote(False)


async def noting_its_failure():
    try:
        await b.add.remote(30)
    except PermissionError:
        await c.note.remote("failed")
        raise PermissionError("again")  # noqa: B904 - only its context says what it replaces
    await a.add.remote(-30)


async def nested_refund():
    await Teller.get(2).do.remote(refund)


async def nested_no_refund():
    await Teller.get(2).do.remote(no_refund)


async def nested_debit():
    await Teller.get(2).do.remote(lambda: a.add.remote(-30))
    if await Teller.get(2).do.remote(lambda: b.is_frozen.remote()):
        raise PermissionError
    await b.add.remote(30)


TRANSFERS = [no_refund, refund, refund_with_no_handler, checked_first, side_by_side, under_a_lock, noting_its_failure]
TRANSFERS += [nested_refund, nested_no_refund, nested_debit]


@pytest.mark.parametrize("transfer", TRANSFERS)
async def test_a_failed_transfer_that_is_tried_again_moves_its_money_once(bank, transfer):
    await fails_then_is_fixed(transfer)
    for _ in range(2):
        await attempt(transfer)
        assert await balances() == [70, 30, 0]


async def pay():
    balance = await a.balance.remote()
    await c.note.remote("asked")
    if balance < 150:
        raise ValueError(f"the balance is {balance}")
    await a.add.remote(-150)


@workflow.define
async def checkout():
    await teller.do.remote(pay)


async def test_a_resumed_step_reads_anew_and_counts_its_earlier_change_once(storage, bank):
    run = await checkout.start()
    with pytest.raises(ValueError, match="the balance is 100"):
        await run.result()
    await a.add.remote(60)
    await run.resume()
    await run.result()
    assert (await a.balance.remote(), await c.notes.remote()) == (10, ["asked"])


async def slow_between():
    await a.add.remote(-30)
    if await b.is_frozen.remote():
        await asyncio.Event().wait()
    await b.add.remote(30)


async def test_a_call_that_timed_out_half_way_goes_on_from_there(bank):
    with pytest.raises(TaskTimeoutError):
        await attempt(slow_between, timeout=0.2)
    await b.freeze.remote(False)
    await attempt(slow_between)
    assert await balances() == [70, 30, 0]


async def unproven_refund():
    await a.add.remote(-30)
    try:
        call_outside()
    except ConnectionError:
        await c.add.remote(30)
        raise


async def refund_under_its_own_key():
    await a.add.options(key="debit").remote(-30)
    try:
        call_outside()
    except ConnectionError:
        await c.add.options(key="refund").remote(30)
        raise


async def fallback():
    try:
        await b.add.remote(30)
    except PermissionError:
        await c.add.remote(30)
        await a.add.remote(-30)
        call_outside()


async def other_amount():
    await a.add.remote(-30 if outage else -40)
    await c.add.remote(30 if outage else 40)
    call_outside()


async def other_path():
    if outage:
        await other_amount()


async def other_account():
    if not outage:
        with contextlib.suppress(RuntimeError):
            await b.add.remote(30)
    await other_amount()


@pytest.mark.parametrize(
    ("action", "why"),
    [
        (unproven_refund, r"called .*'a'\).add, and while handling its error it called .*'c'\).add"),
        (refund_under_its_own_key, "may or may not have given that back"),
        (fallback, r"'b'\).add changed nothing in an earlier attempt"),
        (other_amount, "calls it with other arguments"),
        (other_path, "returned without that call"),
        (other_account, r"this attempt calls .*'b'\).add"),
    ],
)
async def test_an_attempt_that_could_make_or_lose_money_is_refused_and_changes_nothing(bank, action, why):
    with pytest.raises(ConnectionError):
        await attempt(action)
    await b.freeze.remote(False)
    outage.clear()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=why):
            await attempt(action)
        assert await balances() == [70, 0, 30]


handled = []


async def declines(other_amount=False):
    """Its refund is unproven, so it passes for a fallback that stands."""
    try:
        await a.add.remote(-40 if other_amount and not outage else -30)
        await b.add.remote(30)
    except Exception as error:
        handled.append(type(error))
    else:
        return
    await c.add.remote(30)
    raise PermissionError


async def declines_another_amount():
    await declines(True)


async def declines_further_in():
    try:
        await Teller.get(2).do.remote(declines)
    except RuntimeError as error:
        handled.append(type(error))


async def is_refused_further_in():
    try:
        await Teller.get(2).do.remote(unproven_refund)
    except ConnectionError:
        handled.append(PermissionError)
        raise PermissionError from None
    except Exception as error:
        handled.append(type(error))


async def catches_everything():
    with contextlib.suppress(asyncio.CancelledError):
        await declines()
    for harm in (
        lambda: a.add.remote(1),
        lambda: a.add.options(key="own").remote(1),
        lambda: add_in_task.remote("a", 1),
        lambda: checkout.start(),
    ):
        with contextlib.suppress(asyncio.CancelledError):
            await harm()
    raise ValueError("its own error")


@pytest.mark.parametrize(
    "action", [declines, declines_another_amount, declines_further_in, is_refused_further_in, catches_everything]
)
async def test_a_refusal_reaches_the_caller_past_the_methods_handlers(bank, action):
    handled.clear()
    with pytest.raises(PermissionError):
        await attempt(action)
    await b.freeze.remote(False)
    outage.clear()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="under a new key"):
            await attempt(action)
        assert (await balances(), handled, await workflow.find()) == ([70, 0, 30], [PermissionError], [])


async def test_deleting_an_actor_forgets_the_keys_of_its_inner_calls(storage, bank):
    await b.freeze.remote(False)
    await attempt(nested_debit)
    await teller.delete()
    await attempt(nested_debit)
    assert await balances() == [40, 60, 0]
    await teller.delete()
    assert sql("SELECT call_key FROM {actor_calls} WHERE answered_at IS NULL") == []


async def test_transfers_that_fail_at_random_beside_each_other_all_end_right(storage, bank):
    dice = random.Random(1)
    await a.add.remote(10_000)

    async def insist(number):
        transfer = dice.choice([no_refund, refund, refund_with_no_handler, side_by_side, noting_its_failure])
        while True:
            await b.freeze.remote(dice.random() < 0.5)
            with contextlib.suppress(PermissionError):
                return await Teller.get(f"t{number}").do.options(key="once").remote(transfer)

    await asyncio.gather(*map(insist, range(20)))
    assert await balances() == [10_100 - 600, 600, 0]

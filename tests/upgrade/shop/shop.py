"""The application whose stores are kept: each kind of stored thing, and each kind of step.

It runs on both releases. The stored histories replay through this file, so an edit must be safe for them.
"""

import asyncio
import dataclasses
import enum
import json
import os
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import numpy
import pydantic
from sqlalchemy import text

import actorflow as af
from actorflow import workflow

# The first two deploys are on the old release. In them some steps fail, and some never end.
FIRST, SECOND, UPGRADED = 1, 2, 3
HOUR, NEVER = timedelta(hours=1), timedelta(days=365_000)


def deploy():
    return int(os.environ.get("SHOP_DEPLOY", UPGRADED))


def note(label):
    """Add an effect to a ledger outside the store."""
    now = workflow.current()
    with open("effects", "a") as effects:
        effects.write(json.dumps([now.workflow_id, label, now.step_key]) + "\n")


async def until_upgraded():
    if deploy() < UPGRADED:
        await asyncio.Event().wait()


def by_value(member, protocol):
    """Python's own way with enums changed within 3.11, and the fingerprints of format 1 follow it."""
    return type(member), (member.value,)


class Level(enum.Enum):
    __reduce_ex__ = by_value
    BASIC = 1
    GOLD = 2


class Rights(enum.Flag):
    __reduce_ex__ = by_value
    READ = 1
    WRITE = 2


class Size(NamedTuple):
    width: int
    height: int


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    item: str
    price: Decimal


class Customer(pydantic.BaseModel):
    name: str
    level: Level = Level.BASIC
    since: date | None = None


@dataclasses.dataclass
class Order:
    customer: Customer
    lines: list[Line]


class OutOfStock(Exception):
    def __init__(self, item, *, missing):
        super().__init__(f"{missing} of {item} missing")
        self.item, self.missing = item, missing


ORDER = Order(Customer(name="c-7", level=Level.GOLD, since=date(2019, 5, 1)), [Line("tea", Decimal("4.50"))] * 2)
LARGE = b"large" * 60_000
SAMPLES = [
    ORDER,
    Rights.READ | Rights.WRITE,
    Size(2, 3),
    {"tags": {"a", "b"}, "at": datetime(2019, 5, 1, tzinfo=UTC), "ratio": 0.1, "none": None},
    [Line(f"item {number}", Decimal(number)) for number in range(40)],
    workflow.handle("finished"),
]


@af.remote
async def do(label, value=None):
    note(label)
    return label if value is None else value


@af.remote
async def stall(label):
    note(label)
    await until_upgraded()
    return label


@af.remote(num_cpus=0)
def stall_in_worker(label):
    note(label)
    while deploy() < UPGRADED:
        time.sleep(1)
    return label


@af.remote
async def flaky(label, fixed_in=UPGRADED, reference=None):
    note(label)
    if deploy() < fixed_in:
        raise OutOfStock(label, missing=2) from KeyError("shelf")
    return label


# Values


@af.remote
async def box(value):
    return {"ref": af.put(value)}


@af.remote
async def unbox(holder):
    return await holder["ref"]


@workflow.define
async def values(order, *, level):
    echoed = [await do.remote("echo", sample) for sample in SAMPLES]
    boxed = await box.remote(order)
    nested = await unbox.remote({"ref": do.remote("nested", level)})
    account = await do.remote("handle", Account.get("saver"))
    try:
        await flaky.remote("tea")
    except OutOfStock as caught:
        error = await do.remote("error", caught)
        cause = type(caught.__cause__)
    await workflow.publish("order", order)
    await workflow.emit("lines", order.lines[0])
    await tell.remote(level)
    message = await workflow.receive("go")
    await workflow.emit("lines", message)
    balance = await account.deposit.remote(0)
    return echoed, boxed, nested, (type(error), error.item, error.missing, cause), balance, message


@af.remote
async def tell(value):
    workflow.emit("lines", value)


@workflow.define
async def large(data):
    array = await do.remote("array", numpy.ones(50_000))
    boxed = await box.remote(data)
    await workflow.publish("data", await do.remote("bytes", data))
    message = await workflow.receive("go")
    return float(array.sum()), boxed, message


@workflow.define
async def draws():
    drawn = await do.remote("draws", (workflow.now(), workflow.random(), workflow.uuid4()))
    await workflow.publish("drawn", drawn)
    await workflow.receive("go")
    return drawn, workflow.uuid4()


# Waiting


@workflow.define
async def simple(label="only"):
    return await do.remote(label)


@workflow.define
async def waits(timeout=None):
    await do.remote("before")
    await workflow.publish("ready", True)
    try:
        message = await workflow.receive("go", timeout=timeout)
    except TimeoutError:
        message = "timed out"
    return await do.remote("after", message)


@workflow.define
async def sleeps(duration):
    await asyncio.sleep(0.01)
    await do.remote("before")
    await asyncio.sleep(duration.total_seconds())
    return await do.remote("after")


@workflow.define
async def reads():
    first = await workflow.receive("mail")
    await workflow.receive("go")
    return [first, await workflow.receive("mail"), await workflow.receive("mail")]


@workflow.define
async def counts(total=0):
    if not (amount := await workflow.receive("add")):
        return total
    await workflow.publish("total", await do.remote("add", total + amount))
    return await workflow.restart(total + amount)


@workflow.define
async def patches():
    taken = [workflow.patched("first")]
    if deploy() >= SECOND:
        taken.append(workflow.patched("second"))
    if deploy() >= UPGRADED:
        taken.append(workflow.patched("before a recorded step"))
    await do.remote("before")
    if deploy() >= UPGRADED:
        taken.append(workflow.patched("before the wait"))
    await workflow.receive("go")
    return [*taken, workflow.patched("after the wait")]


@workflow.define
async def patched_in_flight():
    await do.remote("before")
    if deploy() >= UPGRADED and workflow.patched("other step"):
        return await do.remote("instead")
    return await stall.remote("stalled")


@workflow.define
async def sells(fails=False):
    async with workflow.saga() as saga:
        saga.undo(do, "refund", await do.remote("charge"))
        await (flaky.remote("ship") if fails else workflow.receive("go"))
    return "sold"


@workflow.define
async def cleans_up(step):
    try:
        await workflow.receive("go")
    finally:
        await (stall if step == "stall" else do).remote("clean up")


@workflow.define
async def blocks():
    await do.remote("before")
    if deploy() < UPGRADED:
        await asyncio.to_thread(int)
    return await do.remote("after")


@workflow.define(cron="0 0 1 1 *")
async def new_year(due):
    return await do.remote("greet", due.year)


def greeter(word):
    @workflow.define
    async def greet():
        return await do.remote("greet", word), await workflow.receive("go"), word

    return greet


greeters = {word: greeter(word) for word in ("hello", "hi")}
one_run, one_step = workflow.Queue("runs", concurrency=1), workflow.Queue("steps", concurrency=1)


# Failures


@workflow.define
async def fails():
    reference = await do.remote("before", workflow.uuid4())
    await flaky.remote("flaky", reference=(reference, workflow.random(), workflow.now()))
    return await do.remote("after")


@workflow.define
async def fails_together():
    return await asyncio.gather(do.remote("fine"), flaky.remote("one"), flaky.remote("two"))


@workflow.define
async def fails_twice(waits):
    await do.remote("before")
    first = await workflow.receive("mail")
    await flaky.remote("early", SECOND)
    await do.remote("between")
    await (workflow.receive("go") if waits else flaky.remote("late"))
    return first


@workflow.define
async def fails_in_child():
    return await do.remote("before"), await fails()


@workflow.define
async def fails_beside():
    return await asyncio.gather(stall.remote("beside"), fails_after("first"))


async def fails_after(label):
    await do.remote(label)
    await asyncio.sleep(0.1)
    return await flaky.remote("flaky")


@workflow.define
async def has_a_bug():
    paid = await Account.get("bugged").deposit.remote(1)
    return await do.remote("after", paid / (deploy() >= UPGRADED))


@workflow.define
async def times_out():
    await do.remote("before")
    async with asyncio.timeout(0.1 if deploy() < UPGRADED else 60):
        return await stall.remote("slow")


@workflow.define
async def tries_again():
    for _ in range(2):
        with suppress(OutOfStock):
            await flaky.remote("attempt")
            break
    return await flaky.remote("last")


@workflow.define
async def retried():
    with suppress(OutOfStock):
        await flaky.remote("early", SECOND)
        await stall.remote("stalled")
    return await do.remote("later")


@workflow.define
async def changes():
    async with workflow.saga() as saga:
        saga.undo(do, "refund", await do.remote("charge", min(deploy(), SECOND)))
        return await workflow.receive("go")


@workflow.define
async def cannot_undo():
    async with workflow.saga() as saga:
        saga.undo(flaky, "refund")
        await do.remote("charge")
        raise ValueError("no courier")


@af.remote
async def lock():
    note("lock")


@af.remote
async def unlock():
    note("unlock")


@workflow.define
async def fails_locked():
    await lock.remote()
    try:
        return await flaky.remote("flaky")
    finally:
        await unlock.remote()


@af.remote
async def rollup(parts):
    note("rollup")
    return parts


@workflow.define
async def nightly():
    parts = await asyncio.gather(flaky.remote("good", FIRST), flaky.remote("bad"), return_exceptions=True)
    await do.remote("report")
    return await rollup.remote([part for part in parts if isinstance(part, str)])


# Steps in flight


@af.durable
class Account:
    def __init__(self, key):
        self.key, self.balance, self.level, self.recent = key, 0, Level.BASIC, deque(maxlen=2)

    async def deposit(self, amount):
        self.balance += amount
        if amount:
            self.level = Level.GOLD
            self.recent.append(Line("deposit", Decimal(amount)))
        return self.balance

    async def state(self):
        return vars(self)

    async def promise(self, amount, delay):
        Account.get(self.key).deposit.options(delay=delay).remote(amount)

    async def pay(self, payee, amount):
        self.balance -= amount
        await Account.get(payee).deposit.remote(amount)
        await until_upgraded()
        return self.balance


@af.remote(max_task_retries=1)
class Printer:
    async def print(self, label, stalls=False):
        note(label)
        if stalls:
            await until_upgraded()
        return label


@workflow.transaction
async def book(connection, label, stalls=False):
    await connection.execute(text("CREATE TABLE IF NOT EXISTS bookings (label TEXT)"))
    await connection.execute(text("INSERT INTO bookings VALUES (:label)"), {"label": label})
    note(label)
    if stalls:
        await until_upgraded()
    return list(await connection.scalars(text("SELECT label FROM bookings")))


@workflow.define
async def in_flight(kind):
    await do.remote("before")
    match kind:
        case "async":
            return await asyncio.gather(stall.remote("twin"), stall.remote("twin"))
        case "plain":
            return await stall_in_worker.remote("stalled")
        case "at most once":
            return await stall.options(max_retries=0).remote("stalled")
        case "queued":
            return await asyncio.gather(*map(stall.options(queue=one_step).remote, ["stalled", "next"]))
        case "transaction":
            await book.remote("recorded")
            return await book.remote("stalled", stalls=True)
        case "durable":
            await Account.get("payer").deposit.remote(10)
            return await Account.get("payer").pay.remote("payee", 3)
        case "delayed call":
            return await Account.get("patient").deposit.options(delay=HOUR).remote(4)
        case "named actor":
            await af.get_actor("printer").print.remote("recorded")
            return await af.get_actor("printer").print.remote("stalled", stalls=True)
        case "child":
            other = await simple.start("independent")
            return await simple("recorded"), await in_flight("async"), await other.result()
        case "send":
            await workflow.handle("recipient").send("mail", "recorded")
            return await workflow.handle("recipient").send("mail", "stalled")
        case "get":
            ready = await workflow.handle("waiting").get("ready")
            return ready, await workflow.handle("restarted").get("total"), await workflow.handle("late").get("late")
        case "result":
            finished = workflow.handle("finished")
            seen = await finished.status(), (await finished.info()).name, [step.name for step in await finished.steps()]
            return seen, await finished.result(), await workflow.handle("waiting").result()
        case "resume":
            fork = await workflow.handle("finished").fork(0)
            await workflow.handle("resumed by a run").resume()
            await workflow.handle("being resumed").resume()
            return await fork.result(), await workflow.handle("being resumed").result()


@workflow.define
async def publishes_late():
    await workflow.publish("late", await workflow.receive("go"))


@workflow.define
async def recovers():
    return await flaky.remote("flaky", SECOND)


# Graphs


@af.remote
async def add(label, *numbers):
    note(label)
    return sum(numbers)


@af.remote
async def count_to(number, limit):
    note(f"count {number}")
    return number if number == limit else workflow.continuation(count_to.bind(add.bind("inner", number, 1), limit))


@af.remote
async def join(*parts):
    return list(parts)


class Doorbell(workflow.EventListener):
    async def poll_for_event(self, door):
        await until_upgraded()
        return f"{door} rang"


def graph(last, first=1):
    counted = count_to.bind(add.options(**workflow.options(task_id="first")).bind("first", first), 3)
    unstored = add.options(**workflow.options(checkpoint=False)).bind("unstored", counted, 10)
    caught = flaky.options(**workflow.options(catch_exceptions=True)).bind("caught", FIRST)
    return join.bind(counted, unstored, caught, simple.bind("child"), workflow.sleep(0.01), last)

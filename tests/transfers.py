"""Transfers between durable actors, driven by workflows in three processes that are killed at random.

As a program it is one of those processes.
"""

import asyncio
import random
import sys
from collections import Counter

from sqlalchemy import text

import actorflow as af
from actorflow import workflow

ACCOUNTS, AUDITORS, OPENING = 12, 4, 100
CLOSED = 0  # This account takes no deposit, so a transfer to it is undone.


@af.durable(name="soak-account")
class Account:
    def __init__(self, key):
        self.key, self.balance, self.entries = key, OPENING, Counter()

    async def change(self, transfer, amount, refund=False):
        self.balance += amount
        self.entries[transfer] += 1
        await asyncio.sleep(0.002)
        if self.balance < 0 or (amount > 0 and self.key == str(CLOSED) and not refund):
            raise ValueError("refused")
        await Audit.get(transfer % AUDITORS).add.remote((transfer, int(self.key), amount))

    def read(self):
        return self.balance, self.entries


@af.durable(name="soak-audit")
class Audit:
    def __init__(self):
        self.changes = []

    def add(self, change):
        self.changes.append(change)

    def read(self):
        return self.changes


@workflow.transaction
async def make_ledger(conn):
    await conn.execute(text("CREATE TABLE ledger (transfer INTEGER)"))


@workflow.transaction
async def book(conn, number):
    await conn.execute(text("INSERT INTO ledger VALUES (:number)"), {"number": number})


@workflow.transaction
async def read_ledger(conn):
    return list(await conn.scalars(text("SELECT transfer FROM ledger ORDER BY transfer")))


@workflow.define(name="soak-ledger")
async def ledger(make):
    return await (make_ledger if make else read_ledger).remote()


@workflow.define(name="soak-transfer")
async def transfer(number, source, target, amount):
    try:
        await Account.get(source).change.remote(number, -amount)
    except ValueError:
        return "refused"
    try:
        await Account.get(target).change.remote(number, amount)
    except ValueError:
        await Account.get(source).change.remote(number, amount, refund=True)
        return "undone"
    await book.remote(number)
    return "made"


async def check_books(orders, outcomes):
    """Every balance, audit entry and line of the ledger follows from these transfers. Gives their counts."""
    changes, refused = Counter(), set()
    for (number, source, target, amount), outcome in zip(orders, outcomes, strict=True):
        if outcome == "refused":
            refused.add((number, source, -amount))
        else:
            changes.update([(number, source, -amount), (number, target if outcome == "made" else source, amount)])
    for key in range(ACCOUNTS):
        own = [change for change in changes if change[1] == key]
        expected = OPENING + sum(change[2] for change in own), Counter(change[0] for change in own)
        assert await Account.get(key).read.remote() == expected
    audited = Counter()
    for key in range(AUDITORS):
        audited.update(await Audit.get(key).read.remote())
    assert set(audited.values()) == {1}
    # A withdrawal that was killed after telling the auditor may find too little money when it is made again.
    assert changes.keys() <= audited.keys() <= changes.keys() | refused
    made = [order[0] for order, outcome in zip(orders, outcomes, strict=True) if outcome == "made"]
    assert await ledger(False) == sorted(made)
    return Counter(outcomes) + Counter({"audited, then refused": len(audited) - len(changes)})


async def transfer_under_kills(project, kills, seed):
    """Checks every balance, and gives the counts."""
    chance, orders, runs, counts = random.Random(seed), [], [], Counter(kills=kills)

    async def start_node():
        process = project.start(__file__, stderr=None)
        assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
        return process

    async def start_transfers():
        fresh = [(len(orders) + n, *chance.sample(range(ACCOUNTS), 2), chance.randint(1, 60)) for n in range(10)]
        orders.extend(fresh)
        runs.extend(await asyncio.gather(*(transfer.start(*order) for order in fresh)))

    async def outcome_of(run):
        try:
            return await run.result(timeout=90)
        except workflow.WorkflowBlockedError as error:
            # A run that chance has killed five times in a row looks just like one that kills its process.
            assert "died" in str(error)
            counts["blocked and resumed"] += 1
            return await (await run.resume()).result(timeout=90)

    async with af.Node(adopt=False):
        nodes = [asyncio.ensure_future(start_node()) for _ in range(3)]
        await ledger(True)
        for _ in range(kills):
            victim = await nodes[place := chance.randrange(3)]
            await start_transfers()
            await asyncio.sleep(chance.uniform(0, 0.1))
            counts["runs under way at a kill"] += len(await workflow.find(status="RUNNING", limit=None))
            with victim:
                victim.kill()
            nodes[place] = asyncio.ensure_future(start_node())
        await asyncio.gather(*nodes)
        outcomes = [await outcome_of(run) for run in runs]
        return counts + await check_books(orders, outcomes)


async def serve():
    async with af.Node():
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    import transfers

    sys.exit(asyncio.run(transfers.serve()))

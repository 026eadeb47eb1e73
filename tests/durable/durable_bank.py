"""Durable actors and workflows for tests, in this process and in others.

As a program it is a node, which evaluates each line of its input and prints what came of it.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import actorflow as af
from actorflow import workflow


@af.durable(name="test-bank-account")
class Account:
    def __init__(self, key):
        self.key, self.balance, self.notes = key, 0, []

    async def add(self, amount):
        self.balance += amount
        self.notes.append(amount)
        if self.balance < 0:
            raise ValueError("overdrawn")
        return self.balance

    async def note(self, value):
        self.notes.append(value)

    def read(self):
        return self.notes

    def pid(self):
        return os.getpid()

    async def add_when(self, path, amount):
        self.balance += amount
        Path(f"{path}.begun").touch()
        while not os.path.exists(path):
            await asyncio.sleep(0.01)
        return await self.add(0)

    async def relay(self, *others):
        self.notes.append("relayed")
        return await others[0].relay.remote(*others[1:]) if others else self.key

    async def meet(self, other, folder):
        Path(folder, self.key).touch()
        while not Path(folder, other).exists():
            await asyncio.sleep(0.01)
        return await Account.get(other).read.remote()

    async def remind(self, delay, fail=False, wait=False):
        ref = Account.get(self.key).note.options(delay=delay).remote("reminded")
        if wait:
            await ref
        if fail:
            raise KeyError("no")

    async def give(self, other, amount, then):
        self.balance -= amount
        await other.add.remote(amount)
        if not os.path.exists(then):
            Path(then).touch()
            die()
        return self.balance


@af.durable(name="test-bank-wallet")
class Wallet:
    """It keeps a ledger, so a refund does not bring back its earlier state."""

    def __init__(self):
        self.entries, self.frozen, self.remarks = [], False, []

    def add(self, amount):
        if self.frozen:
            raise PermissionError("frozen")
        self.entries.append(amount)

    def try_add(self, amount):
        return not self.frozen and not self.add(amount)

    def freeze(self, frozen):
        self.frozen = frozen

    def is_frozen(self):
        return self.frozen

    def balance(self):
        return sum(self.entries)

    def note(self, remark):
        self.remarks.append(remark)

    def notes(self):
        return self.remarks


@af.durable(name="test-bank-teller")
class Teller:
    async def do(self, action):
        return await action()

    async def transfer(self, dies):
        """From a to b, or back to a. Its process dies where `dies` says."""

        def pass_by(place):
            if place == dies:
                die()

        await Wallet.get("a").add.remote(-30)
        pass_by("after the debit")
        try:
            await Wallet.get("b").add.remote(30)
        except PermissionError:
            pass_by("before the refund")
            await Wallet.get("a").add.remote(30)
            pass_by("after the refund")
            raise

    async def transfer_with_refund_task(self, dies):
        await Wallet.get("a").add.remote(-30)
        try:
            await Wallet.get("b").add.remote(30)
        except PermissionError:
            await add_in_task.remote("a", 30)
            if dies:
                die()
            raise


@af.remote
async def add_in_task(wallet, amount, key=None):
    await Wallet.get(wallet).add.options(key=key).remote(amount)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@af.durable(name="test-bank-bomb")
class Bomb:
    def explode(self):
        die()

    def ping(self):
        return "alive"


@workflow.define
async def give_once(source, target, then):
    return await Account.get(source).give.remote(Account.get(target), 5, then)


class Peer:
    """Another process with a node."""

    def __init__(self, project, **options):
        self.process = project.start(__file__, json.dumps(options), stdin=-1, stderr=None)
        self.pid = self.process.pid

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    async def read_reply(self):
        return json.loads(await asyncio.to_thread(self.process.stdout.readline) or '"dead"')

    async def ask(self, expression):
        self.tell(expression)
        return await self.read_reply()


@asynccontextmanager
async def peer(project, **options):
    other = Peer(project, **options)
    try:
        assert await other.read_reply() == "ready"
        yield other
    finally:
        other.process.kill()
        other.process.wait()


async def serve(options):
    from actorflow._durable import instance

    instance.MAX_TRIES = options.pop("max_tries", instance.MAX_TRIES)
    async with af.Node(**options):
        print('"ready"', flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                value = await eval(line)
            except Exception as error:
                value = type(error).__name__
            print(json.dumps(value, default=repr), flush=True)


if __name__ == "__main__":
    import durable_bank

    asyncio.run(durable_bank.serve(json.loads(sys.argv[1])))

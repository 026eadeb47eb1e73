"""Three wallets, and a teller whose keyed call fails and is made again."""

import pytest
from durable_bank import Teller, Wallet

import actorflow as af

a, b, c = map(Wallet.get, "abc")
teller = Teller.get(1)
outage = []  # While it has an item, some service outside is down.


@pytest.fixture
async def bank():
    outage[:] = [True]
    async with af.Node(grace=0):
        await a.add.remote(100)
        await b.freeze.remote(True)
        yield


async def balances():
    return [await wallet.balance.remote() for wallet in (a, b, c)]


def attempt(action, **options):
    return teller.do.options(key="once", **options).remote(action)


async def fails_then_is_fixed(action, error=PermissionError):
    for _ in range(2):
        with pytest.raises(error):
            await attempt(action)
    await b.freeze.remote(False)
    outage.clear()


def call_outside():
    if outage:
        raise ConnectionError("it is down")

import asyncio
import collections
import time
from datetime import timedelta

import pytest

import actorflow as af
from actorflow import workflow
from actorflow._store.driver.store import Store
from actorflow.workflow._engine import run_watcher


@pytest.fixture
async def app():
    """A node on the test's own loop."""
    async with af.Node(grace=0, num_cpus=2) as node:
        yield node


@pytest.fixture
def calls():
    """For steps on the loop to note what they did."""
    return []


@pytest.fixture
def gates():
    """Events by name, for steps on the loop to wait for."""
    return collections.defaultdict(asyncio.Event)


@pytest.fixture
def advance(monkeypatch):
    """Moves the store's clock. It begins a year back, since PostgreSQL's leases would lapse in the future."""
    shift = [-365 * 86400]
    monkeypatch.setattr(Store, "now", lambda store: time.time() + sum(shift))
    return lambda **duration: shift.append(timedelta(**duration).total_seconds())


@pytest.fixture
def eager_unloading(monkeypatch):
    """A run is unloaded as soon as it only waits, as in a crowded node."""
    monkeypatch.setattr(run_watcher, "COMFORTABLY_LOADED", 0)
    monkeypatch.setattr(run_watcher, "_SHOW_DELAY", 0.002)


class Shop:
    """Makes steps by name. Each notes its effect, and fails while it is among the broken ones."""

    def __init__(self):
        self.effects, self.keys, self.broken = [], [], set()

    def step(self, name, **options):
        async def run(*args):
            effect = " ".join(map(str, (name, *args)))
            self.keys.append((effect, workflow.current().step_key))
            if effect in self.broken or name in self.broken:
                raise ConnectionError(effect)
            self.effects.append(effect)
            return effect

        return af.remote(name=name, **options)(run)

    def __call__(self, name, *args):
        return self.step(name).remote(*args)

    async def failed(self, flow, *broken):
        """A run that has ended while these were broken. They work again, and the effects so far are forgotten."""
        self.broken = set(broken)
        run = await flow.start()
        await asyncio.gather(run.result(), return_exceptions=True)
        self.broken = set()
        self.effects.clear()
        return run

    def count_keys(self, effect):
        return len({key for name, key in self.keys if name == effect})


@pytest.fixture
def shop():
    return Shop()

"""Durable actors on one node."""

import asyncio
import dataclasses
import threading

import pydantic
import pytest
from durable_bank import Account
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._durable import activation_table
from actorflow._manager.pruning import prune
from actorflow._model import runtime
from actorflow._store.queries import overview
from actorflow.exceptions import CallCycleError, NodeDiedError, SerializationError, TaskCancelledError, TaskTimeoutError
from actorflow.testing import crash_at_every_step

alice, bob, carol = map(Account.get, ("alice", "bob", "carol"))


@pytest.fixture
def actorflow_options(storage):
    return {"storage": storage}


async def count_calls():
    store = runtime.active.storage.store
    table = "actorflow.af_actor_calls" if store.database.leases else "af_actor_calls"
    return await store.write(lambda tx: tx.raw(f"SELECT count(*) FROM {table}", ()).fetchone()[0])


async def test_state_outlives_its_node_and_an_error_changes_nothing(storage):
    async with af.Node():
        refs = [alice.add.remote(amount) for amount in (5, -9, 2)]
        assert (await refs[0], await refs[2]) == (5, 7)
        with pytest.raises(ValueError, match="overdrawn") as caught:
            await refs[1]
        assert caught.traceback[-1].name == "add"
        bob.add.remote(1)  # Leaving the node lets it finish.
    async with af.Node():
        assert (await alice.read.remote(), await bob.read.remote()) == ([5, 2], [1])


async def test_a_key_counts_once_until_the_actor_is_deleted(actorflow_node):
    once = alice.add.options(key="a")
    assert await asyncio.gather(once.remote(5), once.remote(5), bob.add.options(key="a").remote(1)) == [5, 5, 1]
    with pytest.raises(ValueError, match="overdrawn"):
        await alice.add.options(key="b").remote(-9)
    alice.add.remote(10)
    assert await alice.add.options(key="b").remote(-9) == 6  # A key that failed may be tried again.
    alice.delete()
    assert await once.remote(1) == 1


async def test_a_call_that_was_seen_to_fail_does_not_take_effect_later(actorflow_node):
    stored = alice.add.options(key="a", delay=60).remote(-5)
    await actorflow_node.advance()
    with pytest.raises(ValueError, match="overdrawn"):
        await alice.add.options(key="a").remote(-5)
    await alice.add.remote(10)
    await actorflow_node.advance(60)
    with pytest.raises(ValueError, match="overdrawn"):
        await stored
    assert await alice.read.remote() == [10]


async def test_a_replaced_owner_of_a_run_cannot_store_a_call(actorflow_node):
    @workflow.define
    async def pay():
        await alice.add.options(delay=0).remote(1)

    def replace_owner(call):
        call.tag = call.tag._replace(epoch=call.tag.epoch - 1)
        return False

    runtime.active.intercept_calls(replace_owner)
    with pytest.raises(NodeDiedError, match="gone to another node"):
        await pay()
    assert await count_calls() == 0


async def test_delayed_calls_are_made_in_order_once_and_only_if_their_caller_commits(actorflow_node, caplog):
    late = alice.add.options(delay=300).remote(3)
    for _ in range(2):
        alice.add.options(delay=120, key="early").remote(1)
    withdrawn = alice.add.options(delay=120).remote(100)
    failing = alice.add.options(delay=60).remote(-1)
    await alice.remind.remote(180)
    with pytest.raises(KeyError):
        await alice.remind.remote(180, fail=True)
    with pytest.raises(CallCycleError, match="stored when its caller returns"):
        await alice.remind.remote(180, wait=True)
    af.cancel(withdrawn)
    await actorflow_node.advance(240)
    assert await alice.read.remote() == [1, "reminded"]
    await actorflow_node.advance(60)
    assert await late == 4
    with pytest.raises(ValueError, match="overdrawn"):
        await failing
    assert "the delayed call test-bank-account('alice').add failed" in caplog.text
    assert await count_calls() == 1  # Only the key is kept.


async def test_a_workflows_calls_count_once_and_go_with_the_run(actorflow_node):
    @workflow.define
    async def move(source, target):
        await source.add.remote(10)
        await asyncio.gather(*(target.add.remote(1) for _ in range(2)), target.relay.remote(source))
        return await target.add.options(delay=10).remote(source.add.remote(-2))

    assert await crash_at_every_step(move, alice, bob) == 10
    assert (await alice.read.remote(), await bob.read.remote()) == ([10, "relayed", -2], [1, 1, "relayed", 8])
    assert await count_calls() == 8  # With the record of the one inner call.
    assert await prune(runtime.active.storage, 0)
    assert await count_calls() == 0


async def test_a_call_that_no_node_can_serve_shows_what_it_waits_for(caplog, monkeypatch):
    @workflow.define
    async def remind():
        return await alice.add.options(delay=0).remote(1)

    async with af.Node():
        with monkeypatch.context() as patch:
            patch.setattr(activation_table.ActivationTable, "known", lambda self: {})
            patch.setattr(activation_table, "TIMEOUT", 0)
            patch.setattr(activation_table, "_CLEAN_UP_PERIOD", 0)
            run = await remind.start()
            await eventually(lambda: workflow.find(waiting_for=f"durable actor {alice!r}"))
            await eventually(lambda: f"a node that has the durable class {Account.name}" in caplog.text)
        assert await run.result() == 1


async def test_chains_that_wait_for_each_other_end_by_the_timeout_and_say_so():
    both = asyncio.Barrier(2)

    @af.durable
    class Diner:
        async def dine(self, other):
            await both.wait()
            await Diner.get(other).rest.options(timeout=0.05).remote()

        def rest(self): ...

    @workflow.define
    async def dinner():
        await asyncio.gather(Diner.get(1).dine.remote(2), Diner.get(2).dine.remote(1))

    async with af.Node():
        with pytest.raises(TaskTimeoutError, match=r"Diner\('.'\).rest did not answer.*waiting for this very caller"):
            await dinner()


async def test_a_cycle_raises_at_once_and_a_call_that_is_not_awaited_closes_none():
    @af.durable
    class Pinger:
        async def start(self, other, gate):
            other.answer.remote(Pinger.get("a"))
            await asyncio.sleep(gate)

        async def answer(self, back):
            self.got = f"heard {await back.get.remote()}"

        def get(self):
            return getattr(self, "got", "pong")

    async with af.Node():
        for cycle in ([alice], [bob, carol, alice]):
            with pytest.raises(CallCycleError, match=r"'alice'\) -> .*'alice'\)$"):
                await alice.relay.remote(*cycle)
        assert await alice.relay.remote(bob, carol) == "carol"
        assert await bob.read.remote() == ["relayed"]
        await Pinger.get("a").start.remote(Pinger.get("b"), 0.1)
        assert await Pinger.get("b").get.remote() == "heard pong"


async def test_a_timeout_or_cancel_stops_the_call_and_changes_nothing(tmp_path):
    async with af.Node(grace=0):
        await asyncio.gather(alice.read.remote(), bob.read.remote())
        first = alice.meet.options(timeout=0.5).remote("bob", tmp_path)
        second = bob.meet.remote("alice", tmp_path)
        with pytest.raises(TaskTimeoutError, match=r"within 0\.5 s, so it was stopped"):
            await first
        assert await second == []  # The timeout broke the cycle of two chains.
        stuck = alice.add_when.remote(tmp_path / "never", 5)
        with pytest.raises(TaskTimeoutError, match="never began"):
            await alice.add.options(timeout=0.05).remote(1)
        af.cancel(stuck)
        with pytest.raises(TaskCancelledError):
            await stuck
        assert await alice.add.remote(0) == 0
        stuck, behind = alice.add_when.remote(tmp_path / "never", 5), alice.add.remote(1)
    for ref in (stuck, behind):
        with pytest.raises(NodeDiedError, match="had no effect"):
            await ref


async def test_a_callers_calls_keep_their_order_when_one_waits_for_its_argument():
    @af.remote
    async def slow():
        return await alice.add.remote(1) + 1

    @af.remote
    async def never():
        await asyncio.Event().wait()

    @af.remote
    def from_worker(handle):
        handle.note.remote(slow.remote())
        return af.get(handle.read.remote())

    async with af.Node():
        alice.note.remote(value=slow.remote())
        alice.note.remote([af.put("nested")])
        assert await alice.read.remote() == [1, 2, ["nested"]]
        assert await from_worker.remote(bob) == [3]
        stuck = carol.note.options(timeout=0.05).remote(never.remote())
        failed = carol.note.remote(carol.add.remote(-1))
        assert await carol.read.remote() == []
        with pytest.raises(TaskTimeoutError, match="never began"):
            await stuck
        with pytest.raises(ValueError, match="overdrawn"):
            await failed


async def test_idle_actors_are_dropped_and_come_back(storage, monkeypatch):
    monkeypatch.setattr("actorflow._durable.activation_table.MAX_IDLE", 3)

    async def loaded(count):
        return await runtime.active.storage.store.read(overview.durable_classes, 100) == [(Account.name, 10, count)]

    async with af.Node():
        await asyncio.gather(*(Account.get(key).add.remote(key) for key in range(10)))
        await eventually(lambda: loaded(3))
        await Account.get("gone").add.remote(1)
        await Account.get("gone").delete()
        monkeypatch.setattr("actorflow._durable.activation_table.IDLE_LIFE", 0)
        await eventually(lambda: loaded(0))
        assert await Account.get("7").add.remote(1) == 8


def plain(fields):
    return type("Edited", (), {"__init__": lambda self: vars(self).update(fields)})


def slotted(fields):
    return dataclasses.make_dataclass("Edited", [(name, int, value) for name, value in fields.items()], slots=True)


def model(fields):
    return pydantic.create_model("Edited", **{name: (int, value) for name, value in fields.items()})


async def test_state_outlives_edits_to_its_class():
    def define(make, **fields):
        class Edited(make(fields)):
            __slots__ = ()

            def bump(self):
                self.kept += 1
                return [getattr(self, name) for name in fields]

        return af.durable(Edited).get(make.__name__)

    async with af.Node():
        for make in (plain, slotted, model):
            assert await define(make, removed=7, kept=0).bump.remote() == [7, 1]
            assert await define(make, added=3, kept=100).bump.remote() == [3, 2]


async def test_what_cannot_be_stored_fails_the_call_and_not_the_actor():
    @af.durable
    class Box:
        LIMIT = 3

        def keep(self, make):
            self.value = make()
            return Box.LIMIT

        def give(self, make):
            self.value = "changed"
            return make()

        def get(self):
            return self.value

    box = Box.get(1)
    async with af.Node():
        assert await box.keep.remote(lambda: [alice, bytes(2_000_000)]) == 3
        with pytest.raises(SerializationError, match=r"state of Box.*'value'"):
            await box.keep.remote(threading.Lock)
        with pytest.raises(SerializationError, match=r"result of Box\.give"):
            await box.give.remote(threading.Lock)
        with pytest.raises(af.exceptions.TaskError, match=r"sys\.exit"):
            await box.give.remote(exit)
        assert await box.get.remote() == [alice, bytes(2_000_000)]


async def test_wrong_use_is_refused_by_name():
    for members, error in [
        ({"__init__": lambda self, size: None}, "no argument but `key`"),
        ({"delete": lambda self: None}, "handle's own delete"),
        ({"items": lambda self: (yield)}, "is a generator"),
        ({"pay": af.method(num_returns=2)(lambda self: None)}, "num_returns"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            af.durable(type("Wrong", (), members))
    for wrong, error in [
        (Account, r"Account\.get\(key\)"),
        (lambda: Account.get(None), "key"),
        (lambda: alice.withdraw, "no method 'withdraw'"),
        (alice.add, r"add\.remote"),
        (alice.add.remote, "amount"),
        (lambda: alice.add.options(max_retries=1), "max_retries"),
        (lambda: alice.add.options(delay=-1), "delay"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError), match=error):
            wrong()
    first, second = (af.durable(name="Twin")(type(name, (), {"get": lambda self: 1})) for name in "AB")
    async with af.Node():
        await first.get(1).get.remote()
        with pytest.raises(TypeError, match="would share their state"):
            await second.get(1).get.remote()

"""Durable actors that several processes share, and that outlive them."""

import asyncio
import os
import signal

import psycopg
import pytest
from durable_bank import Account, Bomb, Peer, Teller, Wallet, give_once, peer
from support import eventually

import actorflow as af
from actorflow.exceptions import ActorDiedError, CallCycleError, TaskTimeoutError

alice, bob = Account.get("alice"), Account.get("bob")


async def test_calls_reach_the_one_owner_in_order_and_go_on_after_its_death(storage, project, tmp_path):
    async with peer(project) as other, af.Node():
        assert await other.ask("Account.get('alice').pid.remote()") == other.pid
        refs = [alice.note.remote(number) for number in range(100)]
        assert await alice.read.remote() == list(range(100))
        assert await alice.pid.remote() == other.pid
        with pytest.raises(ValueError, match="overdrawn") as caught:
            await alice.add.remote(-1)
        assert caught.traceback[-1].name == "add"

        assert await other.ask("Account.get('alice').add.options(key='k').remote(5)") == 5
        keyed, _, fresh = alice.add.options(key="k").remote(5), alice.delete(), alice.add.remote(1)
        assert (await keyed, await fresh) == (5, 1)

        await bob.read.remote()
        for first, second in [(alice, bob), (bob, alice)]:
            with pytest.raises(CallCycleError):
                await first.relay.remote(second, first)
        with pytest.raises(TaskTimeoutError):
            await alice.add_when.options(timeout=0.2).remote(tmp_path / "never", 50)

        refs = [alice.add_when.remote(tmp_path / "gate", 10), *(alice.note.remote(letter) for letter in "ab")]
        await eventually((tmp_path / "gate.begun").exists)
        other.process.kill()
        (tmp_path / "gate").touch()
        alice.note.remote("c")
        assert await refs[0] == 11
        assert await alice.read.remote() == [1, 0, "a", "b", "c"]


async def test_a_client_runs_nothing_and_its_delayed_call_outlives_it(storage, project):
    async with af.Node(adopt=False):
        for options in ({"delay": 0}, {}):
            with pytest.raises(TaskTimeoutError, match=r"may still take effect.*no node has its class"):
                await alice.note.options(timeout=0.1, **options).remote("late")
        alice.note.options(delay=0.1).remote("delayed")
    async with peer(project) as other, af.Node(adopt=False):
        assert await alice.read.options(delay=0.1).remote() == ["late", "late", "delayed"]
        assert await alice.pid.remote() == other.pid


async def test_a_workflows_call_and_the_calls_within_it_count_once_across_a_kill(storage, project, tmp_path):
    async with peer(project) as other:
        start = f"give_once.options(workflow_id='gift')('alice', 'bob', {str(tmp_path / 'died')!r})"
        assert await other.ask(start) == "dead"
    async with af.Node():
        assert await give_once.options(workflow_id="gift")("alice", "bob", str(tmp_path / "died")) == -5
        assert await bob.read.remote() == [5]


@pytest.mark.parametrize(
    ("dies", "outcomes"),
    [("after the debit", [None]), ("before the refund", ["PermissionError", None]), ("after the refund", [None])],
)
async def test_a_failing_transfer_makes_no_money_wherever_its_process_dies(project, monkeypatch, dies, outcomes):
    a, b = Wallet.get("a"), Wallet.get("b")
    async with af.Node():
        await b.freeze.remote(True)  # The wallets are this node's, so the inner calls go through the store.
        await a.add.remote(100)
        async with peer(project) as other:
            assert await other.ask(f"Teller.get(1).transfer.options(key='k').remote({dies!r})") == "dead"
        monkeypatch.setattr("durable_bank.die", lambda: None)
        await b.freeze.remote(False)
        for expected in outcomes:
            [outcome] = await asyncio.gather(
                Teller.get(1).transfer.options(key="k").remote(dies), return_exceptions=True
            )
            assert (outcome and type(outcome).__name__) == expected
        assert (await a.balance.remote(), await b.balance.remote()) == (70, 30)


async def test_a_call_that_kills_its_process_is_given_up(project):
    async with af.Node(adopt=False):
        with pytest.raises(TaskTimeoutError):  # By now it is stored, so that the first node to come finds it waiting.
            await Bomb.get(1).explode.options(key="boom", delay=0, timeout=0.01).remote()
        waiting = Bomb.get(1).explode.options(key="boom").remote()
        await eventually(Peer(project, max_tries=1).process.poll)
        async with peer(project, max_tries=1):
            with pytest.raises(ActorDiedError, match="each time its process died"):
                await waiting
            assert await Bomb.get(1).ping.remote() == "alive"


async def test_a_frozen_owner_is_replaced_and_its_write_refused(postgres, project, tmp_path):
    async with peer(project) as other, af.Node():
        await other.ask("Account.get('alice').add.remote(1)")
        other.tell(f"Account.get('alice').add_when.remote({str(tmp_path / 'gate')!r}, 100)")
        await eventually((tmp_path / "gate.begun").exists)
        other.process.send_signal(signal.SIGSTOP)
        with psycopg.connect(postgres, autocommit=True) as connection:  # Sooner than waiting for it to lapse.
            connection.execute("UPDATE actorflow.af_nodes SET lease = 0 WHERE pid = %s", [other.pid])
        assert await alice.add.remote(2) == 3
        (tmp_path / "gate").touch()
        other.process.send_signal(signal.SIGCONT)
        assert await other.read_reply() == "ActorDiedError"
        assert await other.ask("Account.get('alice').add.remote(3)") == 6
        assert await alice.read.remote() == [1, 2, 3]


SCRIPT = """
    import dataclasses, sys
    import actorflow as af
    from actorflow import workflow

    @dataclasses.dataclass
    class Entry:
        source: str

    @af.durable
    class Log:
        def __init__(self):
            self.entries = []

        def add(self, source):
            self.entries.append(Entry(source))

        def read(self):
            return [entry.source for entry in self.entries if isinstance(entry, Entry)]

    @af.remote
    def in_worker(log):
        af.get(log.add.remote("worker"))

    @workflow.define
    async def body(key):
        await Log.get(key).add.remote("body")
        await in_worker.remote(Log.get(key))

    log = Log.get("mine")
    if sys.argv[1] == "first":
        for number in range(3):
            log.add.remote(number)
        af.get(in_worker.remote(log))
        workflow.run(body.bind("mine"))
        workflow.run(body.bind("the manager's"))
        workflow.run(log.add.bind("graph"))
        Log.get("later").add.options(delay=0.5).remote("delayed")
    else:
        while not af.get(Log.get("later").read.remote()):
            pass
    print(af.get([log.read.remote(), Log.get("the manager's").read.remote()]))
"""


def test_scripts_workers_and_bodies_under_a_manager_share_actors(project):
    expected = [[0, 1, 2, "worker", "body", "worker", "graph"], ["body", "worker"]]
    for run in ("first", "second"):
        result = project.run(SCRIPT, run)
        assert (result.stdout, result.stderr) == (f"{expected}\n", "")


def test_a_script_that_was_edited_runs_its_new_method_while_the_old_node_lives(project):
    source = """
        import actorflow as af
        from actorflow import workflow

        @af.durable
        class Words:
            said = ""

            def say(self):
                self.said += "WORD"
                return self.said

        @workflow.define
        async def body():
            return await Words.get(1).say.remote()

        print(workflow.run(body.bind()))
    """
    assert [project.run(source.replace("WORD", word)).stdout for word in ("old", "new")] == ["old\n", "oldnew\n"]


async def test_a_started_app_serves_a_clients_calls(project):
    project.cli("start", "--app", "durable_bank", env={"PYTHONPATH": os.path.dirname(__file__)})
    async with af.Node(adopt=False):
        assert await alice.add.options(delay=0.1).remote(3) == 3
    project.cli("stop")

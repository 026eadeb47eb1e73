import asyncio
import os
import signal
import sys
import threading

import pytest
from core_support import MODES, Tally, tallies
from support import is_alive, until

import actorflow as af
from actorflow.exceptions import (
    ActorDiedError,
    CallCycleError,
    GetTimeoutError,
    PendingCallsLimitExceeded,
    TaskCancelledError,
    TaskTimeoutError,
)

pytestmark = pytest.mark.usefixtures("node")


def define():
    # Inside a function, so that workers get it by value and need not import this file.
    @af.remote
    class Log:
        def __init__(self, *_):
            self.entries = []

        def add(self, entry=None, *_):
            self.entries.append(entry)
            return self.entries

        def run(self, function, *args):
            return function(*args)

        def each(self):
            yield from self.entries

    return Log


Log = define()


@pytest.mark.parametrize("mode", MODES)
def test_calls_start_in_the_order_sent_even_when_one_waits_for_an_argument(mode, tmp_path):
    gate, log = Tally(tmp_path / "gate"), Log.options(mode=mode).remote()
    on_thread = af.remote(mode="thread")(lambda function: function())
    late, failed = on_thread.remote(gate.wait), on_thread.remote(lambda: 1 / 0)
    log.add.remote(0, late)
    skipped = log.add.remote("skipped", failed, failed)
    refs = [log.add.remote(index) for index in range(1, 700)]
    assert af.get(on_thread.remote(lambda: af.get(log.add.remote("other caller")))) == ["other caller"]
    gate.add()
    assert af.get(refs[-1]) == ["other caller", *range(700)]
    with pytest.raises(ZeroDivisionError):
        af.get(skipped)


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_constructor_is_the_cause_of_every_calls_error(mode):
    @af.remote(mode=mode, max_restarts=3)
    class Broken:
        def __init__(self):
            raise KeyError("setting")

        def ping(self):
            pass

    broken = Broken.remote()
    for _ in range(2):
        with pytest.raises(ActorDiedError, match="failed to start: KeyError") as caught:
            af.get(broken.ping.remote())
        assert type(caught.value.__cause__) is KeyError


def test_names_are_unique_within_a_namespace_and_free_again_after_the_end():
    named = Log.options(name="log", mode="thread")
    first, apart = named.remote(), named.options(namespace="other").remote()
    with pytest.raises(ValueError, match="already exists"):
        named.remote()
    af.get(named.options(get_if_exists=True).remote().add.remote(1))
    assert af.get(af.remote(lambda: af.get(af.get_actor("log").add.remote(2))).remote()) == [1, 2]
    assert af.get(af.get_actor("log", "other").add.remote(3)) == [3]
    af.kill(first)
    with pytest.raises(ValueError, match="no live actor"):
        af.get_actor("log")
    assert af.get(named.remote().add.remote(4)) == [4]
    assert af.get(apart.add.remote(5)) == [3, 5]


def test_names_are_settled_at_once_on_the_nodes_loop():
    named = Log.options(name="log", mode="loop")

    @af.remote
    async def work():
        first = named.remote()
        with pytest.raises(ValueError, match="already exists"):
            named.remote()
        cancelled = first.add.remote("cancelled")
        af.cancel(cancelled)
        assert await af.get_actor("log").add.remote(1) == [1]
        af.kill(first)
        assert await named.remote().add.remote(2) == [2]
        with pytest.raises(ValueError, match="no live actor"):
            await af.get_actor("nobody").add.remote()

    af.get(work.remote())


def test_racing_creators_with_get_if_exists_share_one_actor():
    shared = Log.options(name="log", mode="loop", get_if_exists=True)
    create = af.remote(mode="thread", num_cpus=0)(lambda: shared.remote())
    handles = af.get([create.remote() for _ in range(10)])
    assert [len(af.get(handle.add.remote())) for handle in handles] == list(range(1, 11))


def test_a_restart_loses_state_and_only_the_running_call():
    log = Log.options(max_restarts=1).remote()

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    before, crashed, after = log.add.remote(1), log.run.remote(crash), [log.add.remote(2), log.add.remote(3)]
    assert af.get([before, *after]) == [[1], [2], [2, 3]]
    with pytest.raises(ActorDiedError, match=r"SIGKILL.*being restarted"):
        af.get(crashed)
    assert af.get(log.run.remote(lambda: af.get_runtime_context().was_current_actor_reconstructed))
    with pytest.raises(ActorDiedError, match="1 restarts are used up"):
        af.get(log.run.remote(crash))


@pytest.mark.parametrize("mode", MODES)
def test_max_task_retries_runs_an_interrupted_call_again_in_its_place(mode, tmp_path):
    runs, log = Tally(tmp_path / "runs"), Log.options(mode=mode, max_restarts=-1, max_task_retries=1).remote()
    refs = [log.run.remote(lambda: runs.add("first") > 1 or sys.exit(1)), log.run.remote(runs.add, "second")]
    assert af.get(refs) == [True, 3]
    assert runs.all() == ["first", "first", "second"]


def test_a_thread_of_a_killed_actor_does_not_answer_for_the_retry(tmp_path):
    runs, old, new = tallies(tmp_path, 3)
    log = Log.options(mode="thread", max_restarts=1, max_task_retries=1).remote()

    ref = log.run.remote(lambda: (old if runs.add() == 1 else new).wait())
    runs.wait()
    af.kill(log, no_restart=False)
    runs.wait(2)
    old.add("old")
    until(lambda: sum(thread.name == "actorflow-call" for thread in threading.enumerate()) == 1)
    new.add("new")
    assert af.get(ref) == ["new"]


@pytest.mark.parametrize("mode", MODES)
def test_exit_actor_ends_it_for_good_and_later_calls_never_run(mode, tmp_path):
    runs, log = Tally(tmp_path / "runs"), Log.options(mode=mode, max_restarts=3).remote()
    for ref in [log.run.remote(af.actor.exit_actor), *(log.run.remote(runs.add) for _ in range(20))]:
        with pytest.raises(ActorDiedError, match="exit_actor"):
            af.get(ref)
    af.shutdown()
    assert not runs.all()


def test_kill_ends_a_busy_actor_and_the_actors_that_it_created(tmp_path):
    started, gate = tallies(tmp_path, 2)
    parent = Log.options(num_cpus=2).remote()
    child, kept = af.get(parent.run.remote(lambda: (Log.remote(), Log.options(mode="loop").remote())))
    pid = af.get(child.run.remote(os.getpid))
    busy = parent.run.remote(lambda: started.add() and gate.wait())
    started.wait()
    af.kill(parent)
    for ref, why in [(busy, "af.kill"), (child.add.remote(), "its creator"), (kept.add.remote(), "its creator")]:
        with pytest.raises(ActorDiedError, match=why):
            af.get(ref)
    until(lambda: not is_alive(pid) and af.available_resources().get("CPU") == 2)


def test_a_death_that_no_caller_hears_of_is_logged(caplog):
    Log.remote().run.remote(os._exit, 9)
    until(lambda: "exited with code 9" in caplog.text)


def test_an_actor_ends_when_the_last_handle_anywhere_is_gone():
    log = Log.remote()
    pid, keeper, bystander = af.get(log.run.remote(os.getpid)), Log.remote(), Log.remote([log])
    af.get([keeper.run.remote(lambda handle: setattr(sys, "kept", handle), log), bystander.add.remote()])
    del log
    assert af.get(keeper.run.remote(lambda: af.get(sys.kept.add.remote(1)))) == [1]
    last = af.get(keeper.run.remote(lambda: [vars(sys).pop("kept").add.remote(2)]))
    assert af.get(last) == [[1, 2]]
    until(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("mode", "is_async"), [("thread", False), ("process", False), ("loop", True), ("process", True)]
)
def test_max_concurrency_is_reached_and_not_passed(mode, is_async):
    class Plain:
        def __init__(self):
            self.inside, self.barrier = set(), threading.Barrier(3)

        def meet(self, index):
            self.inside.add(index)
            self.barrier.wait(60)
            count = len(self.inside)
            self.inside.remove(index)
            return count

    class Async:
        def __init__(self):
            self.inside, self.barrier = set(), asyncio.Barrier(3)

        async def meet(self, index):
            self.inside.add(index)
            await self.barrier.wait()
            count = len(self.inside)
            self.inside.remove(index)
            return count

    actor = af.remote(mode=mode, max_concurrency=3)(Async if is_async else Plain).remote()
    assert max(af.get([actor.meet.remote(index) for index in range(12)])) == 3


def test_a_full_mailbox_refuses_calls_until_it_has_room(tmp_path):
    gate, log = Tally(tmp_path / "gate"), Log.options(mode="thread", max_pending_calls=2).remote()
    failed = af.remote(mode="loop")(lambda: 1 / 0).remote()
    assert log.add.remote(failed, failed).future().exception()
    refs = [log.run.remote(gate.wait), log.add.remote()]
    with pytest.raises(PendingCallsLimitExceeded):
        log.add.remote()
    gate.add()
    af.get(refs)
    assert af.get(log.add.remote()) == [None, None]


@pytest.mark.parametrize("mode", ["loop", "process"])
@pytest.mark.parametrize("ending", ["handle", "kill", "shutdown"])
def test_an_async_context_manager_is_entered_first_and_exited_last(mode, ending, tmp_path):
    events = Tally(tmp_path / "events")

    @af.remote(mode=mode)
    class Managed:
        async def __aenter__(self):
            await asyncio.sleep(0.01)
            events.add("enter")

        async def __aexit__(self, *_):
            await asyncio.sleep(0.01)
            events.add("exit")

        async def work(self):
            events.add("work")

    handles = [Managed.remote()]
    af.get(handles[0].work.remote())
    {"handle": handles.clear, "kill": lambda: af.kill(handles[0]), "shutdown": af.shutdown}[ending]()
    assert events.wait(3) == ["enter", "work", "exit"]


@pytest.mark.parametrize("mode", ["loop", "process"])
def test_an_async_method_can_be_cancelled_or_timed_out_and_background_work_ends_with_the_actor(mode, tmp_path):
    events = Tally(tmp_path / "events")

    @af.remote(mode=mode)
    class Sleeper:
        async def sleep(self):
            try:
                events.add("asleep")
                await asyncio.sleep(1000)
            finally:
                events.add("woken")

        async def start(self):
            self.task = asyncio.create_task(self.sleep())

    sleeper = Sleeper.remote()
    ref = sleeper.sleep.remote()
    events.wait(1)
    af.cancel(ref)
    events.wait(2)
    with pytest.raises(TaskTimeoutError):
        af.get(sleeper.sleep.options(timeout=1).remote())
    assert type(ref.future().exception()) is TaskCancelledError
    events.wait(4)
    af.get(sleeper.start.remote())
    del sleeper
    assert events.wait(6) == ["asleep", "woken"] * 3


@pytest.mark.parametrize("mode", ["thread", "process"])
def test_a_plain_method_outlasts_its_timeout_and_a_queued_one_can_be_cancelled(mode, tmp_path):
    gate, log = Tally(tmp_path / "gate"), Log.options(mode=mode).remote()
    slow, refs = log.run.options(timeout=0.1).remote(gate.wait), [log.add.remote(index) for index in range(3)]
    with pytest.raises(TaskTimeoutError):
        af.get(slow)
    af.cancel(refs[1])
    gate.add()
    assert af.get(refs[2]) == [0, 2]


def define_relay():
    def relay(first, *others):
        return af.get(first.run.remote(relay, *others) if others else first.add.remote())

    return relay


@pytest.mark.parametrize("mode", ["thread", "process"])
def test_actors_that_block_on_each_other_get_an_error_and_live_on(mode, tmp_path):
    relay, arrived = define_relay(), Tally(tmp_path / "arrived")
    a, b = (Log.options(mode=mode).remote() for _ in range(2))
    task = af.remote(mode="thread")(lambda function, *args: function(*args))
    for ref in [
        lambda: a.run.remote(relay, a),
        lambda: a.run.remote(relay, b, a),
        lambda: a.run.remote(lambda: af.get(task.remote(relay, a))),
        lambda: a.run.remote(lambda: af.wait([task.remote(len, a.add.remote())])),
        lambda: a.run.remote(lambda: list(a.each.remote())),
    ]:
        with pytest.raises(CallCycleError, match=r"blocks on .*Log\.(add|each)"):
            af.get(ref(), timeout=60)

    def cross(other):
        arrived.add()
        arrived.wait(2)
        return relay(other)

    errors = [ref.future().exception(60) for ref in (a.run.remote(cross, b), b.run.remote(cross, a))]
    assert {type(error) for error in errors} == {CallCycleError, type(None)}


def test_a_constructor_or_a_frozen_loop_that_waits_for_its_own_actor_gets_an_error():
    def call_self():
        af.get(af.get_runtime_context().current_actor.ping.remote())

    @af.remote(mode="process")
    class Selfish:
        def __init__(self, at_once):
            if at_once:
                call_self()

        async def ping(self):
            pass

        async def block(self):
            call_self()

    with pytest.raises(ActorDiedError, match="CallCycleError"):
        af.get(Selfish.remote(True).ping.remote(), timeout=60)
    with pytest.raises(CallCycleError):
        af.get(Selfish.remote(False).block.remote(), timeout=60)


def test_a_wait_that_can_end_is_not_taken_for_a_cycle():
    relay = define_relay()
    a, b, c = (Log.options(mode="thread").remote() for _ in range(3))
    roomy = Log.options(mode="thread", max_concurrency=2).remote()
    slow = af.remote(asyncio.sleep)
    refs = [
        a.run.remote(lambda: len(af.wait([a.add.remote(), slow.remote(0.6)])[0])),
        b.run.remote(relay, a),
        roomy.run.remote(lambda: af.get(roomy.run.remote(lambda: af.get(slow.remote(0.6, "late"))))),
    ]
    timed = c.run.remote(lambda: af.get(c.add.remote(), timeout=0.6))
    assert af.get(refs) in ([1, [None], "late"], [1, [None, None], "late"])
    assert type(timed.future().exception()) is GetTimeoutError

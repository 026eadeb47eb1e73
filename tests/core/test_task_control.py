import asyncio
import os
import queue
import threading
import time
from datetime import timedelta

import pytest
from core_support import MODES, Tally, tallies
from support import is_alive, until

import actorflow as af
from actorflow._node import call_table
from actorflow.exceptions import GetTimeoutError, TaskCancelledError, TaskTimeoutError

pytestmark = pytest.mark.usefixtures("node")


@af.remote
async def echo(value=None):
    return value


@af.remote
async def never():
    await asyncio.Event().wait()


def assert_cancelled(*refs):
    for ref in refs:
        with pytest.raises(TaskCancelledError):
            af.get(ref, timeout=60)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_cpu": 1}, "did you mean 'num_cpus'"),
        ({"num_cpus": -1}, "not negative"),
        ({"timeout": "1"}, "seconds or a timedelta"),
        ({"runtime_env": {"pip": ["x"]}}, "'pip' is not supported"),
        ({"mode": "thread", "max_calls": 1}, "needs a process"),
        ({"max_restarts": 1}, "not supported by a task"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        echo.options(**options)


def test_arguments_are_checked_at_the_call():
    with pytest.raises(TypeError, match=r"echo.*too many"):
        echo.remote(1, 2)


def test_a_direct_ref_becomes_its_value_and_a_nested_one_stays():
    pair = af.remote(lambda direct, *, named, nested: (direct, named, af.get(nested[0])))
    assert af.get(pair.remote(echo.remote(1), named=af.put(2), nested=[echo.remote(3)])) == (1, 2, 3)


def test_a_futures_callback_in_a_worker_may_wait_for_another_ref():
    one = af.remote(mode="loop")(lambda: 1)

    @af.remote
    def chain():
        results = queue.SimpleQueue()
        one.remote().future().add_done_callback(lambda done: results.put(done.result() + af.get(one.remote())))
        return results.get()

    assert af.get(chain.remote(), timeout=60) == 2


def test_a_failure_runs_down_a_long_chain():
    ref = af.remote(mode="thread")(lambda: 1 / 0).remote()
    for _ in range(3000):
        ref = echo.remote(ref)
    with pytest.raises(ZeroDivisionError):
        af.get([never.remote(), ref])


def test_get_and_wait_give_up_on_time_without_touching_the_work():
    slow, quick = never.remote(), echo.remote(1)
    assert af.wait([slow, quick]) == ([quick], [slow])
    assert af.wait([slow, quick], num_returns=2, timeout=0.01) == ([quick], [slow])
    with pytest.raises(GetTimeoutError, match="1 of 2"):
        af.get([slow, quick], timeout=timedelta(milliseconds=10))
    poll = af.remote(lambda refs: (af.wait(refs, timeout=0)[0], af.get(refs[1], timeout=0)))
    assert af.get(poll.remote([slow, quick])) == ([quick], 1)


@pytest.mark.parametrize("mode", MODES)
def test_num_returns_splits_the_result(mode):
    split = af.remote(mode=mode, num_returns=2)(lambda values: values)
    assert af.get(split.remote("ab")) == ["a", "b"]
    for ref in split.remote("abc"):
        with pytest.raises(ValueError, match="returned 3 values"):
            af.get(ref)


@pytest.mark.parametrize(
    ("wanted", "runs"),
    [(False, 1), (True, 3), ([KeyError], 3), ([OSError], 1), (lambda error: error.args[0] < 2, 2)],
)
def test_retry_exceptions_chooses_what_is_retried(wanted, runs, caplog):
    seen = []

    @af.remote(retry_exceptions=wanted, max_retries=2, retry_delay=0)
    async def fail():
        seen.append(None)
        raise KeyError(len(seen))

    with pytest.raises(KeyError, match=str(runs)):
        af.get(fail.remote())
    assert not caplog.text


def test_retry_delay_is_waited_for_and_its_own_failure_is_reported():
    times = []

    @af.remote(retry_exceptions=True, retry_delay=lambda error, attempt: {1: 0.1}[attempt])
    async def fail():
        times.append(time.monotonic())
        raise OSError

    with pytest.raises(KeyError, match="retry_delay function of fail"):
        af.get(fail.remote())
    assert times[1] - times[0] > 0.09


def test_a_timeout_kills_a_process_before_its_retry_starts(tmp_path):
    pids = Tally(tmp_path / "pids")

    @af.remote(timeout=5, retry_exceptions=True, max_retries=1, retry_delay=0)  # It includes importing this module.
    def hang():
        assert not any(os.path.exists(f"/proc/{pid}") for pid in pids.all())
        pids.add(os.getpid())
        time.sleep(1000)

    with pytest.raises(TaskTimeoutError, match=r"hang .* 5 s"):
        af.get(hang.remote())
    until(lambda: not any(is_alive(int(pid)) for pid in pids.all()))
    assert len(pids.all()) == 2


def test_a_retry_waits_for_a_thread_that_will_not_stop_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(call_table, "UNSTOPPABLE_WARNING", 0.05)
    release, runs = threading.Event(), []

    @af.remote(mode="thread", timeout=0.3, retry_exceptions=True, retry_delay=0)
    def hang():
        runs.append(None)
        return release.wait(60)

    ref = hang.remote()
    until(lambda: "attempt 1 of hang ran past its timeout and has not stopped" in caplog.text)
    assert len(until(lambda: runs)) == 1
    with pytest.raises(TaskTimeoutError):
        af.get(hang.options(max_retries=0).remote())
    release.set()
    assert af.get(ref) is True


def test_a_timeout_cancels_a_coroutine_and_the_calls_that_it_made():
    children = []

    @af.remote(timeout=1)
    async def parent():
        children.append(never.remote())
        await children[0]

    with pytest.raises(TaskTimeoutError):
        af.get(parent.remote())
    assert_cancelled(*children)


def test_a_call_can_be_cancelled_wherever_it_waits(tmp_path):
    ran, gate = tallies(tmp_path, 2)
    note = af.remote(mode="thread")(lambda *_: ran.add())
    flaky = af.remote(mode="loop", retry_exceptions=True, retry_delay=1000)(lambda: gate.add() / 0)
    holder, argument = never.options(mode="loop", num_cpus=2).remote(), never.remote()
    refs = [note.remote(), note.remote(argument), flaky.remote()]
    gate.wait()
    for ref in (*refs, holder, argument):
        af.cancel(ref)
    assert_cancelled(*refs, holder, argument)
    done = note.remote()
    assert af.get(done) == 1
    af.cancel(done)
    assert af.get(done) == 1


@pytest.mark.parametrize("kind", ["plain", "forced", "async", "async in a worker"])
def test_cancel_stops_a_running_task_and_lets_it_clean_up_unless_forced(tmp_path, kind):
    events = Tally(tmp_path / "events")

    def plain():
        try:
            events.add("started")
            while True:
                time.sleep(0.01)
        finally:
            events.add("cleaned")

    async def asynchronous():
        try:
            events.add("started")
            await asyncio.sleep(1000)
        finally:
            events.add("cleaned")

    mode = "loop" if kind == "async" else "process"
    ref = af.remote(mode=mode, num_cpus=2)(asynchronous if "async" in kind else plain).remote()
    events.wait()
    af.cancel(ref, force=kind == "forced")
    assert_cancelled(ref)
    until(lambda: af.available_resources().get("CPU") == 2)
    assert events.all() == ["started", "cleaned"][: 1 if kind == "forced" else 2]


def test_a_cancelled_call_stays_cancelled_when_its_timeout_falls_due():
    release = threading.Event()
    ref = af.remote(mode="thread", timeout=0.5)(lambda: release.wait(60)).remote()
    af.cancel(ref)
    first = type(ref.future().exception())
    with pytest.raises(TaskTimeoutError):
        af.get(never.options(timeout=0.5).remote())
    release.set()
    assert type(ref.future().exception()) is first


def test_cancelling_some_of_many_short_tasks_spares_the_others():
    work = af.remote(max_retries=0)(lambda index: index)
    af.get([work.remote(index) for index in range(200)])
    refs = [work.remote(index) for index in range(3000)]
    for ref in refs[::-500]:
        af.cancel(ref, force=True)
    for index, ref in enumerate(refs):
        if index % 500 != 499 or type(ref.future().exception()) is not TaskCancelledError:
            assert af.get(ref) == index


@pytest.mark.parametrize("recursive", [True, False])
def test_cancel_reaches_children_only_if_recursive(recursive):
    children = []

    @af.remote
    async def parent():
        children.append(never.remote())
        await children[0]

    ref = parent.remote()
    until(lambda: children)
    af.cancel(ref, recursive=recursive)
    af.get(echo.remote())
    assert bool(af.wait(children, timeout=0)[0]) is recursive


@pytest.mark.parametrize("mode", MODES)
def test_the_runtime_context_says_where_code_runs(mode):
    def facts():
        context = af.get_runtime_context()
        return context.node_id, context.job_id, context.task_id, context.get_actor_name()

    @af.remote(mode=mode, name="named", num_cpus=0.5)
    class Named:
        def look(self):
            context = af.get_runtime_context()
            return facts()[3], context.current_actor, context.get_assigned_resources()

    ref, here, actor = af.remote(mode=mode)(facts).remote(), facts(), Named.remote()
    assert af.get(ref) == (*here[:2], ref.hex(), None)
    assert here[2:] == (None, None)
    assert af.get(actor.look.remote()) == ("named", actor, {"CPU": 0.5})

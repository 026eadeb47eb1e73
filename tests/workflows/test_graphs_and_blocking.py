"""Graphs of `.bind` calls and the blocking functions, on a node that keeps its runs."""

import asyncio
import os
import queue
import sys
import threading
import time
from datetime import timedelta

import pytest
from support import until

import actorflow as af
from actorflow import workflow
from actorflow.exceptions import GetTimeoutError, TaskCancelledError

calls, opened = [], set()


@pytest.fixture(autouse=True)
def own_node():
    calls.clear()
    opened.clear()
    af.init(num_cpus=2, detach=False)


@af.remote
async def add(*numbers):
    calls.append(numbers)
    return sum(numbers)


@af.remote
async def same(value):
    return value


@af.remote
async def gated(name, value=None):
    calls.append(name)
    while name not in opened:
        await asyncio.sleep(0.01)
    return value


@af.remote
async def broken(value):
    if "fixed" not in opened:
        raise KeyError(value)
    return value


@af.remote
async def count_down(n, total=0):
    return workflow.continuation(count_down.bind(n - 1, total + n)) if n else total


@af.remote
def factorial(n):
    return workflow.continuation(times.bind(n, factorial.bind(n - 1))) if n else 1


@af.remote
def times(a, b):
    return a * b


@workflow.define
async def doubled(value):
    return await add.remote(value, value)


def named(function, **options):
    return function.options(**workflow.options(**options))


def test_a_node_that_is_used_twice_runs_once_wherever_it_is_nested():
    shared = add.bind(1, 2)
    graph = same.bind({"list": [shared, (shared, 4)], "child": doubled.bind(shared), "ref": af.put(5)})
    assert workflow.run(graph, workflow_id="a") == {"list": [3, (3, 4)], "child": 6, "ref": 5}
    assert calls == [(1, 2), (3, 3)]


def test_graphs_may_be_deeper_and_wider_than_the_recursion_limit():
    size, chain = sys.getrecursionlimit() + 100, add.bind(0)
    for _ in range(size):
        chain = add.bind(chain, 1)
    assert workflow.run(chain) == size
    assert workflow.run(add.bind(*(same.bind(n) for n in range(size)))) == sum(range(size))
    assert workflow.run(count_down.bind(size)) == sum(range(size + 1))


def test_a_result_that_holds_itself_passes_from_step_to_step():
    @af.remote
    async def loop():
        (ring := []).append(ring)
        return ring

    ring = workflow.run(same.bind(loop.bind()))
    assert ring[0] is ring


def test_a_continuation_from_a_worker_gives_its_steps_result_and_outside_a_workflow_just_runs():
    assert workflow.run(factorial.bind(5)) == 120
    assert af.get(factorial.remote(3)) == 6
    with pytest.raises(TypeError, match="takes a graph"):
        workflow.continuation(5)


def test_steps_are_found_by_their_task_id_with_their_metadata():
    first = named(add, task_id="first", metadata={"part": 1}).bind(1, 2)
    began = time.time()
    assert workflow.run(add.bind(add.bind(first, 10), 100), workflow_id="a", metadata={"by": "me"}) == 113
    assert [workflow.get_output("a", task_id=name) for name in ("first", "add", "add_1")] == [3, 13, 113]
    run, step = workflow.get_metadata("a"), workflow.get_metadata("a", "first")
    assert (run["status"], run["user_metadata"], step["user_metadata"]) == ("SUCCESSFUL", {"by": "me"}, {"part": 1})
    last = workflow.get_metadata("a", "add_1")["stats"]
    assert began <= run["stats"]["start_time"] <= step["stats"]["end_time"] <= last["start_time"]
    for find in (workflow.get_output, workflow.get_metadata):
        with pytest.raises(ValueError, match="no step with the task_id 'add_2'"):
            find("a", task_id="add_2")


def test_the_output_of_a_step_can_be_awaited_while_its_run_goes_on():
    workflow.run_async(gated.bind("end", named(gated, task_id="early").bind("early", 7)), workflow_id="a")
    ref = workflow.get_output_async("a", task_id="early")
    opened.add("early")
    assert (af.get(ref), workflow.get_status("a")) == (7, workflow.RUNNING)


def test_the_output_of_a_named_step_that_continues_is_the_value_of_its_continuation():
    @af.remote
    async def indirect(value):
        return workflow.continuation(broken.bind(value))

    graph = add.bind(named(count_down, task_id="sum").bind(3), named(indirect, task_id="late").bind(10))
    with pytest.raises(workflow.WorkflowExecutionError):
        workflow.run(gated.bind("end", graph), workflow_id="a")
    with pytest.raises(workflow.WorkflowExecutionError, match="KeyError: 10"):
        workflow.get_output("a", task_id="late")
    opened.add("fixed")
    ref = workflow.resume_async("a")
    assert [workflow.get_output("a", task_id=name) for name in ("sum", "late")] == [6, 10]
    opened.add("end")
    assert af.get(ref) == 16
    with pytest.raises(ValueError, match="not named with"):
        workflow.get_output("a", task_id="count_down")


def test_catch_exceptions_gives_a_pair_also_for_a_continuation_and_as_a_decorator():
    @workflow.options(catch_exceptions=True)
    @af.remote
    async def indirect(node):
        return workflow.continuation(node[0]())

    assert workflow.run(named(add, catch_exceptions=True).bind(1)) == (1, None)
    assert workflow.run(indirect.bind([lambda: add.bind(2)])) == (2, None)
    for graph in (named(broken, catch_exceptions=True).bind("x"), indirect.bind([lambda: broken.bind("x")])):
        value, error = workflow.run(same.bind(graph))
        assert (value, repr(error)) == (None, "KeyError('x')")


def test_a_result_without_a_checkpoint_is_computed_again_only_if_it_is_still_needed():
    unsaved = named(add, checkpoint=False)
    graph = add.bind(broken.bind(unsaved.bind(1)), same.bind(unsaved.bind(unsaved.bind(2))))
    with pytest.raises(workflow.WorkflowExecutionError):
        workflow.run(broken.bind(same.bind(unsaved.bind(5))), workflow_id="past")
    with pytest.raises(workflow.WorkflowExecutionError):
        workflow.run(graph, workflow_id="needed")
    opened.add("fixed")
    assert (workflow.resume("past"), workflow.resume("needed")) == (5, 3)
    assert (calls.count((5,)), calls.count((1,))) == (1, 2)
    with pytest.raises(ValueError, match="no step"):
        workflow.get_output("past", task_id="add")


def test_a_result_without_a_checkpoint_arrives_as_its_value_wherever_it_is_used():
    unsaved = named(add, checkpoint=False)
    graph = same.bind([unsaved.bind(1), doubled.bind(unsaved.bind(2))])
    assert workflow.run(graph) == [1, 4]
    assert workflow.run(same.bind(named(factorial, checkpoint=False).bind(2))) == 2


def test_sleep_is_a_timer_that_the_run_shows():
    began = time.time()
    assert (
        workflow.run(same.bind([workflow.sleep(timedelta(milliseconds=200)), workflow.sleep(add.bind(0))]))
        == [None] * 2
    )
    assert time.time() - began >= 0.2
    workflow.run_async(workflow.sleep(3600), workflow_id="long")
    until(lambda: asyncio.run(workflow.find(waiting_for="timer")))
    workflow.cancel("long")
    assert workflow.get_status("long") == workflow.CANCELED


class Listener(workflow.EventListener):
    async def poll_for_event(self, name, *, value):
        return await gated.remote(name, value)

    async def event_checkpointed(self, event):
        calls.append([step.name for step in await workflow.handle("a").steps() if step.ended_at])


def test_an_event_is_acknowledged_once_it_is_on_disk():
    ref = workflow.run_async(same.bind(workflow.wait_for_event(Listener, "event", value=9)), workflow_id="a")
    until(lambda: calls)
    opened.add("event")
    assert af.get(ref) == 9
    assert calls == ["event", ["Listener.poll_for_event"]]


def test_a_failed_run_raises_with_the_users_error_and_goes_on_when_it_is_run_again():
    graph = broken.bind(add.bind(1))
    for fetch in (lambda: workflow.run(graph, workflow_id="a"), lambda: workflow.get_output("a")):
        with pytest.raises(workflow.WorkflowExecutionError, match="'a' failed: KeyError") as caught:
            fetch()
        assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(workflow.WorkflowExecutionError):
        workflow.run(broken.bind(2), workflow_id="b")
    assert (workflow.list_all("failed"), workflow.resume_all()) == ([("a", "FAILED"), ("b", "FAILED")], [])
    opened.add("fixed")
    assert workflow.run(graph, workflow_id="a") == 1
    assert [(name, af.get(ref)) for name, ref in workflow.resume_all(include_failed=True)] == [("b", 2)]
    assert calls == [(1,)]


def test_one_id_is_one_run_until_it_is_deleted():
    assert [workflow.run(add.bind(1), workflow_id="a") for _ in range(2)] == [1, 1]
    for other, what in ((add.bind(2), "other arguments"), (same.bind(1), "another workflow")):
        with pytest.raises(workflow.WorkflowConflictError, match=what):
            workflow.run(other, workflow_id="a")
    workflow.delete("a")
    for function in (workflow.get_status, workflow.get_output, workflow.resume, workflow.cancel, workflow.delete):
        with pytest.raises(workflow.WorkflowNotFoundError):
            function("a")
    assert workflow.run(add.bind(2), workflow_id="a") == 2
    assert calls == [(1,), (2,)]


def test_the_ref_of_a_run_works_with_wait_get_cancel_and_as_an_argument():
    slow, quick = workflow.run_async(gated.bind("slow"), workflow_id="slow"), workflow.run_async(add.bind(4))
    assert af.wait([slow, quick]) == ([quick], [slow])
    assert af.get(times.remote(quick, 2)) == 8
    assert workflow.run(add.bind(workflow.run_async(add.bind(1)), 1)) == 2
    with pytest.raises(GetTimeoutError):
        af.get(slow, timeout=0.05)
    with pytest.raises(workflow.WorkflowStillActiveError):
        workflow.delete("slow")
    af.cancel(slow)
    with pytest.raises((workflow.WorkflowCancellationError, TaskCancelledError)):
        af.get(slow)
    assert workflow.get_status("slow") == workflow.CANCELED


def test_only_so_many_runs_go_at_once_and_only_so_many_wait():
    workflow.init(max_running_workflows=1, max_pending_workflows=1)
    refs = [workflow.run_async(gated.bind(name, name), workflow_id=name) for name in "ab"]
    until(lambda: calls)
    with pytest.raises(queue.Full):
        workflow.run_async(gated.bind("c"))
    assert (workflow.list_all(), calls) == ([("a", "RUNNING"), ("b", "PENDING")], ["a"])
    opened.update("ab")
    assert af.get(refs) == ["a", "b"]


@workflow.define
async def echo():
    return await workflow.receive("topic")


@af.remote
def from_a_worker():
    assert workflow.run(times.bind(2, 3), workflow_id="inner") == 6
    ref = workflow.run_async(echo.bind(), workflow_id="echo")
    sent = [workflow.send("echo", "topic", os.getpid(), key="once") for _ in range(2)]
    return sent, af.get(ref) == os.getpid(), workflow.get_output("inner"), workflow.list_all()[-2:]


@pytest.mark.parametrize("call", [lambda node: af.get(node.execute()), workflow.run], ids=["task", "step"])
def test_the_blocking_functions_work_in_a_worker(call):
    assert call(from_a_worker.bind()) == ([True, False], True, 6, [("inner", "SUCCESSFUL"), ("echo", "SUCCESSFUL")])


def test_a_blocking_function_on_the_nodes_loop_raises_and_shows_the_await():
    @af.remote
    async def misuse():
        workflow.run(add.bind(1))

    with pytest.raises(RuntimeError, match="await my_workflow"):
        af.get(misuse.remote())


def test_a_node_that_keeps_its_runs_starts_no_manager_and_leaves_them_resumable():
    @af.remote
    async def where():
        return os.getpid(), threading.current_thread().name

    assert workflow.run(where.bind()) == (os.getpid(), "actorflow-node")
    workflow.run_async(gated.bind("end", add.bind(1)), workflow_id="a")
    until(lambda: "end" in calls)
    af.shutdown()
    af.init(detach=False)
    assert workflow.list_all(workflow.RESUMABLE) == [("a", "RESUMABLE")]
    opened.add("end")
    assert (workflow.resume("a"), calls) == (1, [(1,), "end", "end"])
    assert not os.path.exists(os.path.join(os.environ["ACTORFLOW_STORAGE"], "manager.log"))

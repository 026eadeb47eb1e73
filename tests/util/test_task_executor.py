import asyncio
import concurrent.futures
import operator
import os
import threading

import pytest
from support import until

import actorflow as af
from actorflow.exceptions import NodeDiedError, SerializationError
from actorflow.util import Executor
from actorflow.util.queue import Queue


def test_results_errors_and_options(node):
    with Executor(runtime_env={"env_vars": {"COLOUR": "red"}}) as executor:
        assert executor.submit(os.getenv, "COLOUR").result() == "red"
        assert executor.submit(lambda fn, self: fn + self, fn=1, self=2).result() == 3
        assert isinstance(executor.submit(operator.truediv, 1, 0).exception(), ZeroDivisionError)
        with pytest.raises(SerializationError, match="lock"):
            executor.submit(id, threading.Lock())
        for chunksize in (1, 7):
            products = executor.map(operator.mul, range(50), range(60), chunksize=chunksize)
            assert list(products) == [x * x for x in range(50)]
        futures = [executor.submit(abs, -x) for x in range(40)]
    assert all(future.done() for future in futures)
    assert sorted(future.result() for future in concurrent.futures.as_completed(futures)) == list(range(40))
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(abs, 1)
    with pytest.raises(TypeError, match="num_cpus"):
        Executor(num_cpu=1)


def test_arguments_are_copied_at_submit_even_if_the_call_waits(node):
    items, futures = [], []
    with Executor(max_workers=1) as executor:
        for item in range(3):
            items.append(item)
            futures.append(executor.submit(len, items))
    assert [future.result() for future in futures] == [1, 2, 3]


def test_only_calls_that_have_not_started_are_cancelled(node):
    gate, executor = Queue(), Executor(max_workers=1)
    first, second, third = (executor.submit(gate.get_async) for _ in range(3))
    until(first.running)
    assert (first.cancel(), second.cancel()) == (False, True)
    executor.shutdown(wait=False, cancel_futures=True)
    gate.put("done")
    assert (first.result(), third.cancelled()) == ("done", True)


def test_a_task_that_waits_on_its_futures_lends_its_cpu():
    af.init(num_cpus=1)

    @af.remote
    def total():
        with Executor() as executor:
            return sum(executor.map(abs, range(-20, 0)))

    assert af.get(total.remote(), timeout=60) == 210


def test_stopping_the_node_fails_the_backlog(node):
    gate, executor = Queue(), Executor(max_workers=1)
    futures = [executor.submit(gate.get_async) for _ in range(3)]
    until(futures[0].running)
    af.shutdown()
    assert all(isinstance(future.exception(30), NodeDiedError | af.exceptions.ActorDiedError) for future in futures)
    assert not af.is_initialized()


async def test_run_in_executor_on_the_nodes_own_loop():
    async with af.Node(num_cpus=1):
        with Executor() as executor:
            assert await asyncio.get_running_loop().run_in_executor(executor, os.getpid) != os.getpid()
        with pytest.raises(RuntimeError, match="await the futures"), Executor() as executor:
            waiting = executor.submit((gate := Queue()).get_async)
        await gate.put_async("done")
        assert await asyncio.wrap_future(waiting) == "done"

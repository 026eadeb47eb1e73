"""Plain tasks and steps on a `concurrent.futures.Executor`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster_support import Counter, call

import actorflow as af
from actorflow.exceptions import TaskCancelledError, TaskTimeoutError, WorkerCrashedError


def test_tasks_and_steps_run_on_a_dask_cluster(project):
    project.run("""
        import os, pathlib
        import numpy
        from distributed import Client, LocalCluster
        import actorflow as af
        from actorflow import workflow

        class Refused(Exception):
            pass

        @af.remote
        def pid():
            return os.getpid(), os.urandom(8)

        @af.remote
        def double(value):
            return value * 2

        @af.remote(retry_exceptions=Refused, retry_delay=0, max_retries=1)
        def refuse():
            raise Refused(workflow.current().attempt)

        @workflow.define
        async def flow():
            try:
                await refuse.remote()
            except Refused as error:
                return error.args, (await pid.remote())[0]

        if __name__ == "__main__":
            options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
            with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
                (worker,) = client.run(os.getpid).values()
                try:
                    af.init(executor=client)
                except TypeError as error:
                    assert "client.get_executor()" in str(error)
                with af.init(executor=client.get_executor()):
                    first, second = af.get([pid.remote(), pid.remote()])
                    assert first[0] == second[0] == worker and first != second
                    assert af.get(double.remote(double.remote(af.put(numpy.ones(1 << 18))))).sum() == 4 << 18
                    assert workflow.run(flow.bind()) == ((2,), worker)
    """)


def test_what_needs_the_node_stays_with_it_and_the_executors_faults_are_named():
    gate = threading.Event()
    with ThreadPoolExecutor(1, "lent") as pool:
        af.init(executor=pool)
        assert af.get(call.remote(lambda: threading.current_thread().name)).startswith("lent")
        assert af.get(call.options(num_returns=2).remote(divmod, 7, 2)) == [3, 1]
        counter = Counter.options(mode="thread").remote()
        assert af.get(call.remote(lambda handle: af.get(handle.add.remote()) and os.getppid(), counter)) == os.getpid()

        pool.submit(gate.wait)
        queued = call.remote(os.abort)
        af.cancel(queued)
        with pytest.raises(TaskCancelledError):
            af.get(queued)
        with pytest.raises(TaskTimeoutError):
            af.get(call.options(timeout=0.05).remote(os.abort))
        af.nodes()
        gate.set()
    with pytest.raises(WorkerCrashedError, match="the executor failed to run call: RuntimeError"):
        af.get(call.remote(abs, 1))


def test_a_server_makes_its_executor_with_a_factory(project):
    project.write(
        "pools.py",
        """
        from concurrent.futures import ThreadPoolExecutor
        def make(): return ThreadPoolExecutor(2, "made")
        """,
    )
    assert "MODULE:FACTORY" in project.cli("start", "--executor", "pools:absent", code=2).stderr
    project.cli("start", "--executor", "pools:make")
    af.init(address="auto")
    assert af.get(call.remote(lambda: threading.current_thread().name)).startswith("made")

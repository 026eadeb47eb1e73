import asyncio
import re
import threading

import pytest
import uvloop
from support import until

import actorflow as af
from actorflow.exceptions import ActorDiedError, NodeDiedError


@af.remote
class Sleeper:
    async def sleep(self, seconds):
        return await asyncio.sleep(seconds, "rested")


def test_a_node_that_started_by_itself_says_so_to_whoever_opens_another():
    af.put(1)
    for opening in (af.init, lambda: asyncio.run(af.Node().start())):
        with pytest.raises(RuntimeError, match="started by itself when an earlier call needed one"):
            opening()


def test_a_second_init_is_refused_until_shutdown():
    af.init(num_cpus=1)
    with pytest.raises(RuntimeError, match="already has a node"):
        af.init()
    af.init(num_cpus=5, ignore_reinit_error=True)
    assert af.cluster_resources()["CPU"] == 1
    af.shutdown()
    assert not af.is_initialized()
    af.init(num_cpus=3)
    assert af.cluster_resources()["CPU"] == 3


def test_shutdown_answers_every_pending_call_and_a_leftover_thread_starts_no_new_node(caplog):
    af.init(num_cpus=1)
    sleeper, started = Sleeper.remote(), threading.Event()
    method, coroutine = sleeper.sleep.remote(1000), af.remote(asyncio.sleep).remote(1000)
    stopped = threading.Event()

    @af.remote(mode="thread")
    def linger():
        started.set()
        stopped.wait(60)
        af.put(1)

    refs = [coroutine, linger.remote(), linger.remote(), Sleeper.options(mode="loop").remote().sleep.remote(coroutine)]
    started.wait(60)
    af.shutdown()
    stopped.set()
    for ref in (method, *refs):
        with pytest.raises((NodeDiedError, ActorDiedError)):
            af.get(ref, timeout=0)
    until(lambda: not any(thread.name == "actorflow-call" for thread in threading.enumerate()))
    assert not af.is_initialized()
    assert not caplog.text
    with pytest.raises(ActorDiedError, match="ended with its node"):
        af.get(sleeper.sleep.remote(0))


def test_a_script_exits_quietly_with_work_of_every_kind_pending(project):
    output = project.run("""
        import asyncio, os, time
        import actorflow as af

        af.init(num_cpus=3)

        def hang(name):
            open(name, "w").close()
            time.sleep(1000)

        class Plain:
            def hang(self, name):
                hang(name)

        @af.remote
        def count():
            yield from range(1000)

        generator = count.remote()
        next(generator)
        refs = [af.remote(asyncio.sleep).remote(1000)]
        for mode in ("thread", "process"):
            refs.append(af.remote(mode=mode)(hang).remote(f"task-{mode}.started"))
            refs.append(af.remote(mode=mode)(Plain).remote().hang.remote(f"actor-{mode}.started"))
        while sum(name.endswith(".started") for name in os.listdir()) < 4:
            time.sleep(0.01)
        refs += [af.remote(hang).remote("late") for _ in range(5)]
        """)
    assert (output.stdout, output.stderr) == ("", "")


@pytest.mark.parametrize("shown", [True, False])
def test_all_output_reaches_the_driver_with_a_label(project, shown):
    output = project.run(f"""
        import subprocess, sys
        import actorflow as af

        af.init(num_cpus=1, log_to_driver={shown})

        @af.remote
        def talk():
            for index in range(2000):
                print(index)
            print("warning", file=sys.stderr)
            print("no newline", end="")

        @af.remote
        class Shell:
            def run(self):
                subprocess.run(["echo", "from a subprocess"])

        af.get(talk.remote())
        af.get(Shell.remote().run.remote())
        """)
    stdout, stderr = (re.sub(r" pid=\d+", "", text).splitlines() for text in (output.stdout, output.stderr))
    expected = [*(f"(talk) {index}" for index in range(2000)), "(talk) no newline", "(Shell) from a subprocess"]
    assert (stdout, stderr) == ((expected, ["(talk) warning"]) if shown else ([], []))


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def test_a_node_runs_on_the_applications_loop_and_leaves_nothing_on_it(new_loop):
    eager = getattr(asyncio, "eager_task_factory", None)  # From Python 3.12.
    double = af.remote(lambda value: value * 2)

    @af.remote
    async def where():
        return id(asyncio.get_running_loop())

    @af.remote
    def count():
        yield from range(20)

    async def main():
        asyncio.get_running_loop().set_task_factory(eager if new_loop is asyncio.SelectorEventLoop else None)
        async with af.Node(num_cpus=1):
            assert await where.remote() == id(asyncio.get_running_loop())
            assert await asyncio.gather(double.remote(1), double.remote(2).as_future()) == [2, 4]
            assert await asyncio.to_thread(af.get, double.remote(3)) == 6
            assert [await ref async for ref in count.remote()] == list(range(20))
            with pytest.raises(RuntimeError, match="await ref"):
                af.get(double.remote(1))
            sleeper = Sleeper.remote()
            pending = sleeper.sleep.remote(1000)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pending, 0.01)
            assert await sleeper.sleep.remote(0) == "rested"
        with pytest.raises(ActorDiedError):
            await pending
        assert len(asyncio.all_tasks()) == 1

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert not af.is_initialized()

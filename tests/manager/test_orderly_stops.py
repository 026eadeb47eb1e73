"""A node that was told to stop has not crashed, however its process then ends."""

import os
import signal
import time

import pytest
from databases import Postgres
from runs_support import PRELUDE, live, read, row_of, sql
from support import until

from actorflow._store import location
from actorflow._store.queries import nodes

JOB = (
    PRELUDE
    + """
import hashlib

@af.remote
async def step():
    note("began")
    if "holding the GIL" in sys.argv:
        sum(range(10**14))
    if "in C" in sys.argv:
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
    await async_gate("never")

@workflow.define
async def job():
    await step.remote()

async def begin():
    await job.options(workflow_id="a").start()
"""
)
APP = """
async def main():
    async with af.Node(grace=600):
        await begin()
        {}
        await async_gate("never")

asyncio.run(main())
"""
SCRIPT = "af.init(detach={})\nworkflow.run(job.bind(), workflow_id='a')"


def begun(project, source, *arguments):
    process = project.start(project.write("app.py", JOB + source), *arguments)
    until(lambda: project.lines("effects"), 60)
    return process


def release_nodes(from_another_machine=False):
    """As the next node would that finds them gone."""

    def release(tx, node_id):
        tx.now = time.time()
        nodes.release_node(tx, node_id, True, True)

    for (node_id,) in sql("SELECT id FROM {nodes}"):
        if from_another_machine:
            location.lock_path(location.locate(None), node_id).unlink(missing_ok=True)
        read(release, node_id)
    assert not sql("SELECT id FROM {nodes}")


def deaths(**options):
    release_nodes(**options)
    return row_of("a").crashes


@pytest.mark.parametrize(
    ("source", "loop"),
    [(APP.format(""), "free"), (APP.format(""), "in C"), (SCRIPT.format(False), "free")],
    ids=["app", "blocked app", "script"],
)
def test_sigterm_ends_a_process_with_no_handler_and_is_not_counted(project, storage, source, loop):
    process = begun(project, source, loop)
    process.terminate()
    assert process.wait(30) == -signal.SIGTERM
    assert deaths(from_another_machine=storage.startswith("postgres")) == 0


@pytest.mark.parametrize(("number", "count"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_only_the_signal_decides_when_python_cannot_run(project, number, count):
    process = begun(project, APP.format(""), "holding the GIL")
    process.send_signal(number)
    assert (process.wait(30), deaths()) == (-number, count)


def test_sigterm_acts_while_the_store_is_down(project, monkeypatch):
    with Postgres() as server:
        monkeypatch.setenv("ACTORFLOW_STORAGE", server.new_database())
        process = begun(project, APP.format(""))
        server.stop()
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
        server.start()
        assert deaths() == 0


def test_a_server_inside_the_node_stops_its_own_way_and_raises_the_signal_again(project, storage):
    source = """
import contextlib, fastapi, uvicorn

@contextlib.asynccontextmanager
async def lifespan(app):
    note("up", "server")
    yield
    note("down", "server")

server = uvicorn.Server(uvicorn.Config(fastapi.FastAPI(lifespan=lifespan), port=0))
"""
    process = begun(project, source + APP.format("await server.serve()"))
    until(lambda: project.lines("server"), 60)
    process.terminate()
    assert (process.wait(30), project.lines("server")) == (-signal.SIGTERM, ["up", "down"])
    assert deaths(from_another_machine=storage.startswith("postgres")) == 0


def test_being_killed_while_steps_are_given_their_grace_is_not_counted(project, postgres):
    process = begun(project, APP.format(""))
    process.send_signal(signal.SIGINT)
    until(lambda: sql("SELECT 1 FROM {settings} WHERE name LIKE 'stopping%'"))
    process.kill()
    process.wait()
    assert deaths(from_another_machine=True) == 0
    assert not sql("SELECT 1 FROM {settings} WHERE name LIKE 'stopping%'")


@pytest.mark.parametrize("how", ["SIGTERM", "stop --force"])
def test_stopping_a_manager_is_not_counted_against_a_node_that_cannot_hear_it(project, how):
    begun(project, SCRIPT.format(True).replace("run(", "run_async("), "holding the GIL")
    if how == "SIGTERM":
        os.kill(live("manager")[0].pid, signal.SIGTERM)
        until(lambda: sql("SELECT 1 FROM {settings} WHERE name = ?", f"stopping {live('context')[0].id}"))
        os.kill(live("manager")[0].pid, signal.SIGKILL)  # As a supervisor does that has waited long enough.
    else:
        project.cli(*how.split())
    until(lambda: not live("manager", "context"))
    assert deaths() == 0


def test_handlers_of_the_program_are_left_alone_and_children_do_not_inherit_ours(project, storage):
    source = """
import multiprocessing

def handler(*_):
    note("handled", "signals")

def chained(*arguments):
    earlier(*arguments)
    handler()

async def main():
    global earlier
    async with af.Node(grace=0):
        await begin()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert not any(lock.read_bytes() for lock in pathlib.Path("..").rglob("nodes/*.lock"))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    async with af.Node(grace=0):
        earlier = signal.signal(signal.SIGTERM, chained)
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler)
    async with af.Node(grace=0):
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)

asyncio.run(main())
"""
    project.run(JOB + source)
    assert project.lines("signals") == ["handled"] * 4


@pytest.mark.parametrize(("number", "tries"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_stop_does_not_use_up_the_tries_of_a_durable_call(project, storage, number, tries):
    source = """
@af.durable
class Report:
    async def build(self):
        note("began")
        await async_gate("never")

async def begin():
    global building
    building = Report.get("x").build.options(delay=0.01).remote()
"""
    process = begun(project, source + APP.format(""))
    process.send_signal(number)
    process.wait(30)
    release_nodes()
    assert sql("SELECT tries FROM {actor_calls}") == [(tries,)]

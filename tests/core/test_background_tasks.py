import asyncio

import pytest
from support import eventually

import actorflow as af
from actorflow._model import runtime
from actorflow._system import tasks
from actorflow.exceptions import NodeDiedError


async def test_a_loop_that_raises_is_restarted_and_logged_once(caplog):
    causes, starts = [], []

    async def loop():
        starts.append(None)
        if len(starts) < 4:
            raise OSError("not now")
        await asyncio.Event().wait()

    supervisor = tasks.TaskSupervisor(causes.append)
    task = supervisor.supervise("testing", loop)
    await eventually(lambda: len(starts) == 4)
    await supervisor.stop()
    assert (task.cancelled(), causes) == (True, [])
    assert caplog.messages == ["testing failed, and is being restarted"]


async def test_a_loop_that_keeps_raising_stops_its_node_with_the_cause(monkeypatch):
    monkeypatch.setattr(tasks, "GIVE_UP_AFTER", 0.1)

    async def loop():
        raise OSError("never")

    @af.remote
    async def wait():
        await asyncio.Event().wait()

    async with af.Node():
        waiting = wait.remote()
        runtime.active.tasks.supervise("testing", loop)
        cause = r"stopped, because testing failed \d+ times in a row: OSError: never"
        with pytest.raises(NodeDiedError, match=cause):
            await waiting
        with pytest.raises(NodeDiedError, match=cause):
            await wait.remote()

"""Several jobs on one machine: they share its resources, take turns, and are told what they wait for."""

import itertools
import json
import os
import re
import signal
import textwrap
import uuid

import pytest
from aiohttp.test_utils import TestClient, TestServer
from runs_support import PRELUDE, live
from support import until

from actorflow import web

JOB = f"""{PRELUDE}
import json
from actorflow.util import placement_group

@af.remote
def hold(name):
    note(name)
    gate(f"release-{{name}}")

@af.remote
def timed(name, seconds):
    began = time.monotonic()
    time.sleep(seconds)
    note(f"{{name}} {{began}} {{time.monotonic()}}", "spans")

@af.remote
class Holder:
    def note(self, name):
        note(name)
"""


@pytest.fixture(autouse=True)
def own_gpu(monkeypatch):
    """A GPU's lock is shared by all of a user's programs, so each test has a GPU of another name."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{uuid.uuid4()}")


def start_server(project):
    project.cli("start", "--num-cpus", 2, "--num-gpus", 1, "--resources", '{"disk": 1}')


def start_job(project, name, source, init='address="auto"'):
    """Start a script, whose stderr goes to the file NAME.err."""
    script = project.write(f"{name}.py", f"{JOB}\naf.init({init})\n{textwrap.dedent(source)}")
    with open(project.path / f"{name}.err", "w") as errors:
        return project.start(script, stderr=errors)


def finish(project, job):
    """Wait for a job to succeed, and give what it printed."""
    stdout, _ = job.communicate(timeout=60)
    assert job.returncode == 0, job.args[1] + "\n".join(project.lines(job.args[1].removesuffix("py") + "err"))
    return stdout


def noted(project, *names):
    until(lambda: set(names) <= set(project.lines("effects")))


def warnings_of(project, name):
    return [line for line in project.lines(f"{name}.err") if "has waited" in line]


async def test_jobs_share_memory_a_custom_resource_and_a_gpu_and_get_them_back_from_one_that_is_killed(project):
    start_server(project)
    first = start_job(
        project,
        "first",
        """
        memory = af.cluster_resources()["memory"] - 2**28
        holder = Holder.options(num_cpus=0.5, num_gpus=0.5, memory=memory, resources={"disk": 1}).remote()
        af.get(holder.note.remote("first"))
        gate("never")
        """,
    )
    second = start_job(
        project,
        "second",
        """
        gate("effects")
        print(json.dumps(af.available_resources()))
        free = timed.options(num_cpus=0.1)
        too_large = [
            free.options(memory=2**29).remote("memory", 0),
            free.options(resources={"disk": 1}).remote("disk", 0),
            free.options(num_gpus=0.75).remote("gpu", 0),
        ]
        af.get(free.options(num_gpus=0.5, memory=2**28).remote("fits", 0))
        print(len(af.wait(too_large, timeout=0.3)[0]))
        note("second")
        af.get(too_large)
        while af.available_resources() != af.cluster_resources():
            time.sleep(0.02)
        """,
    )
    noted(project, "second")
    assert [line.split()[0] for line in project.lines("spans")] == ["fits"]
    token = uuid.uuid4().hex
    async with TestClient(TestServer(web.dashboard(token))) as client:
        page = await (await client.get("/nodes", headers={"Authorization": f"Bearer {token}"})).text()
    assert [page.count(f">{held}<") for held in ("0.5 CPU", "0.5 GPU")] == [2, 2]  # The server's row, and the job's.

    first.kill()
    available, started_early = finish(project, second).splitlines()
    assert json.loads(available) == {"CPU": 1.5, "GPU": 0.5, "memory": 2**28}
    assert started_early == "0"
    assert len(project.lines("spans")) == 4


def test_a_job_that_arrives_at_a_busy_machine_gets_its_share_and_no_cpu_is_booked_twice(project):
    start_server(project)
    busy = start_job(
        project,
        "busy",
        """
        refs = []
        while not os.path.exists("enough"):
            refs += [timed.remote("busy", 0.005) for _ in range(200 - len(refs))]
            refs = af.wait(refs, num_returns=50)[1]
        """,
    )
    late = start_job(
        project,
        "late",
        """
        gate("spans")
        af.get([timed.remote("late", 0.005) for _ in range(50)])
        actor = Holder.options(num_cpus=1).remote()
        af.get(actor.note.remote("actor"))
        af.kill(actor)
        group = placement_group([{"CPU": 1}, {"CPU": 1}])
        af.get(group.ready())
        note("group")
        """,
    )
    finish(project, late)
    assert busy.poll() is None and project.lines("effects") == ["actor", "group"]
    count = len(project.lines("spans"))
    until(lambda: len(project.lines("spans")) > count + 20)  # The machine is the busy job's again.
    (project.path / "enough").touch()
    finish(project, busy)

    spans = [line.split() for line in project.lines("spans")]
    edges = sorted([(float(began), 1) for _, began, _ in spans] + [(float(ended), -1) for _, _, ended in spans])
    assert max(itertools.accumulate(change for _, change in edges)) == 2


def test_a_long_wait_is_told_to_its_own_caller_with_the_holder_and_a_backlog_is_not(project):
    """The cases run side by side, since each must wait for five seconds."""
    start_server(project)
    holder = start_job(
        project,
        "holder",
        """
        holder = Holder.options(num_cpus=0, resources={"disk": 1}).remote()
        af.get(holder.note.remote("disk"))
        backlog = [hold.options(num_cpus=2).remote("backlog") for _ in range(2)]
        af.get(backlog)
        """,
    )
    outsider = start_job(project, "outsider", 'af.get(hold.options(num_gpus=1).remote("gpu"))', init="num_gpus=1")
    noted(project, "disk", "backlog", "gpu")
    waiters = {
        "actor": 'af.get(Holder.options(num_cpus=0, resources={"disk": 1}).remote().note.remote("actor"))',
        "gpu": 'af.get(timed.options(num_cpus=0, num_gpus=1).remote("gpu", 0))',
    }
    jobs = [start_job(project, name, source) for name, source in waiters.items()]
    step = """
        @af.remote(num_cpus=0, resources={"disk": 1})
        def needs_disk():
            note("step")

        if __name__ == "__main__":
            workflow.run(needs_disk.bind())
    """
    jobs.append(start_job(project, "step", step, init=""))
    until(lambda: all(warnings_of(project, name) for name in ("actor", "gpu", "step")))
    assert "resources (1 disk)" in project.cli("workflow", "list").stdout
    assert not project.lines("spans") and sorted(project.lines("effects")) == ["backlog", "disk", "gpu"]

    (project.path / "release-backlog").touch()
    (project.path / "release-gpu").touch()
    for job in (holder, outsider, *jobs):
        finish(project, job)
    holds_disk = rf"asks for 1 disk\..*a job in {re.escape(str(project.path))} holds 1 disk \(the actor Holder"
    (of_actor,), (of_gpu,), (of_step,) = (warnings_of(project, name) for name in ("actor", "gpu", "step"))
    assert re.search(rf"Holder.* has waited 5 s to start: it {holds_disk}", of_actor)
    assert re.search(rf"needs_disk has waited 5 s to start: it {holds_disk}", of_step)
    assert re.search(r"timed has waited 5 s to start: it asks for 1 GPU\..*another program .* holds 1 GPU", of_gpu)
    assert not warnings_of(project, "holder") and not warnings_of(project, "outsider")


BLOCKS_ITS_LOOP = """
    @af.remote
    async def blocks():
        note("blocked")
        gate("release")

    @workflow.define
    async def flow():
        await timed.remote("warm", 0.2)
        await blocks.remote()

    if __name__ == "__main__":
        workflow.run(flow.bind())
"""


def test_a_node_whose_loop_is_blocked_holds_up_neither_other_jobs_nor_its_own_scripts_starts(project):
    start_server(project)
    blocker = start_job(project, "blocker", BLOCKS_ITS_LOOP, init="")
    noted(project, "blocked")
    finish(project, start_job(project, "other", 'af.get(timed.options(num_cpus=2).remote("other", 0), timeout=30)'))
    source = """
        if __name__ == "__main__":
            began = time.monotonic()
            for _ in range(3):
                workflow.run_async(timed.bind("later", 0))
            assert time.monotonic() - began < 19  # A wait for a node to start is 20 s.
    """
    finish(project, start_job(project, "starter", source, init=""))
    (project.path / "release").touch()
    finish(project, blocker)


def test_a_suspended_node_loses_the_cpus_that_it_does_not_use(project):
    start_server(project)
    start_job(project, "first", 'af.get(timed.remote("first", 0)); note("ran"); gate("never")')
    noted(project, "ran")
    (node,) = live("context")
    os.kill(node.pid, signal.SIGSTOP)
    try:
        finish(project, start_job(project, "other", 'af.get(timed.remote("other", 0), timeout=30)'))
    finally:
        os.kill(node.pid, signal.SIGCONT)

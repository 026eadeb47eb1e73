"""A workflow outlives the script that started it, and goes on from its last completed step."""

import json
import os
import pty
import signal
import textwrap

import pytest
from runs_support import PRELUDE, kill_managers, live, reaches, row_of
from support import until

from actorflow import workflow

STEPS = PRELUDE + textwrap.dedent("""
    @af.remote
    def double(x):
        note("double")
        print("doubling", x)
        return 2 * x

    @af.remote
    def add_two(x):
        note("add_two")
        gate("go")
        print("adding to", x, file=sys.stderr)
        return x + 2

    def start(x=10, name="sum"):
        return workflow.run_async(add_two.bind(double.bind(x)), workflow_id=name)
""")


def finishes(project, name="sum"):
    project.write("go", "")
    assert workflow.get_output(name) == 22
    assert workflow.get_status(name) == workflow.SUCCESSFUL


def test_with_nothing_started_the_script_exits_and_leaves_its_pipes_free(project):
    # `run` reads both pipes to their end, which it could not if the manager held them while step two waits.
    shown = project.run(STEPS + "start(af.put(10)); print(*workflow.list_all()[0])").stdout
    assert {"sum PENDING", "sum RUNNING"} & set(shown.splitlines())
    until(lambda: project.lines("effects") == ["double", "add_two"])
    assert workflow.get_status("sum") == workflow.RUNNING
    finishes(project)
    logs = [(line["step"], line["stream"], line["text"]) for line in map(json.loads, logs_of(project))]
    assert logs == [("double", "stdout", "doubling 10"), ("add_two", "stderr", "adding to 20")]


def logs_of(project):
    return project.cli("workflow", "logs", "sum", "--json").stdout.splitlines()


def test_a_script_joins_a_started_node_and_its_run_stays_there(project, monkeypatch):
    store = os.environ["ACTORFLOW_STORAGE"]
    project.cli("start", "--head")
    with monkeypatch.context() as without:
        without.delenv("ACTORFLOW_STORAGE")
        project.run(STEPS + "af.init(address='auto'); start()")
    finishes(project)
    assert [node.role for node in live("server", "manager", url=store)] == ["server"]
    assert not (project.path / ".actorflow").exists()


def test_the_run_goes_on_when_the_script_and_its_whole_group_are_killed(project):
    script = project.write("script.py", STEPS + "af.get(start(af.put(10)))")
    process = project.start(script, start_new_session=True)
    until(lambda: "add_two" in project.lines("effects"), 60)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=30)
    finishes(project)
    assert project.lines("effects") == ["double", "add_two"]


def test_the_run_goes_on_when_the_terminal_closes(project):
    script = project.write("script.py", STEPS + "os.login_tty(os.dup(0)); af.get(start())")
    terminal, theirs = pty.openpty()
    process = project.start(script, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    until(lambda: "add_two" in project.lines("effects"), 60)
    os.close(terminal)
    assert process.wait(30) == -signal.SIGHUP
    finishes(project)
    assert project.lines("effects") == ["double", "add_two"]


def by_the_command(project):
    assert project.cli("workflow", "resume", "sum").stdout.splitlines()[-1] == "22"


def by_resume_all(project):
    assert [(name, ref.future().result()) for name, ref in workflow.resume_all()] == [("sum", 22)]


def by_its_script(project):
    shown = project.run(STEPS + "print(af.get(start()))")
    assert shown.stdout == "22\n"
    assert "adding to 20" in shown.stderr


def by_a_started_node(project):
    project.cli("start")
    reaches("sum", "SUCCESSFUL")


@pytest.mark.parametrize("resume", [by_the_command, by_resume_all, by_its_script, by_a_started_node])
def test_after_its_manager_is_killed_a_run_resumes_without_repeating_a_step(project, resume):
    project.run(STEPS + "start()")
    until(lambda: "add_two" in project.lines("effects"), 60)
    kill_managers()
    assert workflow.list_all() == [("sum", workflow.RESUMABLE)]
    project.write("go", "")
    resume(project)
    finishes(project)
    assert project.lines("effects") == ["double", "add_two", "add_two"]


def test_a_waiting_script_replaces_its_manager_but_takes_no_other_run(project):
    script = project.write("script.py", STEPS + "start(1, 'other') if sys.argv[1:] else print(af.get(start()))")
    project.python(script, "other")
    process = project.start(script)
    until(lambda: project.lines("effects").count("add_two") == 2, 60)
    (first,) = live("manager")
    os.kill(first.pid, signal.SIGKILL)
    until(lambda: project.lines("effects").count("add_two") == 3, 60)
    project.write("go", "")
    lines = process.communicate(timeout=60)[0].splitlines()
    assert [line.partition(") ")[2] or line for line in lines] == ["doubling 10", "22"]
    assert row_of("other").status == "RESUMABLE"


def test_a_started_app_serves_clients_and_takes_its_runs_up_again(project):
    app = """
        @workflow.define
        async def total(x):
            return await add_two.remote(await double.remote(x))
    """
    project.write("shop.py", STEPS + textwrap.dedent(app))
    client = """
        import asyncio, actorflow as af, shop
        async def main():
            async with af.Node(adopt=False):
                print(await (await shop.total.options(workflow_id="sum").start(10)).status())
        asyncio.run(main())
    """
    assert project.run(client).stdout == "RESUMABLE\n"
    assert "No module named 'shopp'" in project.cli("start", "--app", "shopp", code=1).stderr
    project.cli("start", "--app", "shop")
    until(lambda: "add_two" in project.lines("effects"), 60)
    kill_managers()
    assert row_of("sum").status == "RESUMABLE"
    project.cli("start", "--app", "shop")
    finishes(project)
    assert project.lines("effects") == ["double", "add_two", "add_two"]

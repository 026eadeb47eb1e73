"""A script sends its starts to the manager's node over a link, and hears the results there."""

import os
import signal
import subprocess
import textwrap

import pytest
from runs_support import PRELUDE, live, row_of, sql
from support import until

WORKFLOWS = f"""{PRELUDE}
@af.remote
def step(name):
    note(name)
    return name

@af.remote
def naps():
    time.sleep(0.3)  # The script asks for the result meanwhile.
    return "done"

@af.remote
async def instant():
    return "done"

@af.remote(max_calls=1)
def surroundings():
    import resource

    os.write(1, b"written past sys.stdout\\n")
    variables = {{name: value for name, value in os.environ.items() if not name.startswith("ACTORFLOW")}}
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    return os.getpid(), (variables, sys.path, os.getcwd(), sys.argv, limit, len(os.listdir("/dev/fd")))


@af.remote
def held():
    gate("release")

@af.remote
def talks(number):
    print("printed", number)
    return number

@af.remote
async def blocks_the_loop():
    note("blocked", "loop")
    gate("release")
"""


def script(project, source):
    main = textwrap.indent(textwrap.dedent(source), "    ")
    return project.write("script.py", f'{WORKFLOWS}\nif __name__ == "__main__":\n{main}')


def test_a_run_is_running_when_run_async_returns(project, storage):
    source = """
        refs = []
        for number in range(40):  # The later ones are a burst, which the script inserts itself.
            refs.append(workflow.run_async(held.bind(), workflow_id=f"run-{number}"))
            print(workflow.get_status(f"run-{number}") == "RUNNING")
        note("", "release")
        af.get(refs)
    """
    assert project.python(script(project, source)).stdout.split() == ["True"] * 40


@pytest.mark.parametrize("trouble", ["blocked", "suspended", "killed"])
def test_a_start_that_the_node_does_not_answer_is_stored_once_and_runs_once(project, trouble):
    source = """
        from actorflow.workflow._engine import handover

        workflow.run(step.bind("first"), workflow_id="first")
        if sys.argv[1] == "blocked":
            workflow.run_async(blocks_the_loop.bind(), workflow_id="blocker")
            gate("loop")
        if sys.argv[1] != "killed":
            handover._ANSWER_TIMEOUT = 0.2
        note("ready", "script")
        gate("go")
        note("starting", "script")
        refs = [workflow.run_async(step.bind(name), workflow_id=name) for name in ("second", "third")]
        note("started", "script")
        print(*af.get(refs), workflow.run(step.bind("last"), workflow_id="last"))
    """
    process = project.start(script(project, source), trouble)
    until(lambda: project.lines("script"))
    (node,) = live("context")
    if trouble != "blocked":
        os.kill(node.pid, signal.SIGSTOP)
    try:
        (project.path / "go").touch()
        until(lambda: ("starting" if trouble == "killed" else "started") in project.lines("script"))
        if trouble != "killed":
            assert row_of("second") and row_of("third") and project.lines("effects") == ["first"]
    finally:
        (project.path / "release").touch()
        os.kill(node.pid, signal.SIGKILL if trouble == "killed" else signal.SIGCONT)

    stdout, stderr = process.communicate(timeout=60)
    assert stdout == "second third last\n", stderr
    assert sorted(project.lines("effects")) == ["first", "last", "second", "third"]
    assert sql("SELECT count(*) FROM {runs} WHERE id <> 'blocker'")[0][0] == 4


def test_a_short_runs_prints_are_shown_before_its_result(project):
    source = """
        for number in range(10):
            print("result", workflow.run(talks.bind(number)), flush=True)
    """
    lines = project.python(script(project, source), stderr=subprocess.STDOUT).stdout.splitlines()
    expected = [[word, str(number)] for number in range(10) for word in ("printed", "result")]
    assert [line.split()[-2:] for line in lines] == expected


@pytest.mark.parametrize("step", ["naps", "instant"])
def test_a_script_whose_run_is_short_and_silent_never_opens_the_store(project, step):
    source = f"""
        from actorflow.workflow._runs import following, waiters

        following._FIRST_POLL = waiters.POLL = 60  # So that the run is short however busy the machine is.
        print(workflow.run({step}.bind()), "sqlite3" in sys.modules)
    """
    assert project.python(script(project, source)).stdout == "done False\n"


def test_a_nodes_first_worker_which_is_forked_is_like_the_later_ones(project):
    source = """
        (first_pid, first), (second_pid, second) = (workflow.run(surroundings.bind()) for _ in range(2))
        assert first_pid != second_pid and first == second, (first, second)
    """
    project.python(script(project, source))

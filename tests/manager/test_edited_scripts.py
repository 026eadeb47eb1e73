"""Running a script again moves its unfinished run to the script as it is now."""

import pytest
from runs_support import PRELUDE, reaches, row_of, sql
from support import until

from actorflow import workflow

JOB = """
@af.remote
async def slow():
    note("slow {edition}")
    await async_gate("go")
    return "slow {edition}"

@af.remote
async def report(*earlier):
    return [*earlier, "report {edition}", os.environ.get("TOKEN")]

@workflow.define
async def waiting():
    await workflow.receive("approved")
    return await report.remote()

@workflow.define
async def working():
    return [await slow.remote(), "body {edition}"]

@workflow.define
async def parent():
    return [*await waiting.options(workflow_id="child")(), "parent {edition}"]

STARTS = {{
    "waiting": waiting.bind(),
    "working": working.bind(),
    "parent": parent.bind(),
    "graph": report.bind(slow.bind()),
}}
for name in sys.argv[1:]:
    workflow.run_async(STARTS[name], workflow_id=name)
"""


def is_waiting(workflow_id):
    return (row := row_of(workflow_id)) and row.waiting_for


def test_runs_that_wait_or_work_and_their_children_go_on_with_the_edited_script(project, storage):
    names = ("waiting", "working", "parent", "graph")
    project.run(PRELUDE + JOB.format(edition="old"), *names)
    until(lambda: len(project.lines("effects")) == 2 and is_waiting("waiting") and is_waiting("child"), 60)
    project.run(PRELUDE + JOB.format(edition="new"), *names)
    workflow.send("waiting", "approved")
    workflow.send("child", "approved")
    assert workflow.get_output("waiting") == ["report new", None]
    assert workflow.get_output("parent") == ["report new", None, "parent new"]
    project.write("go", "")
    assert workflow.get_output("working") == ["slow old", "body new"]
    assert workflow.get_output("graph") == ["slow old", "report new", None]
    assert project.lines("effects") == ["slow old"] * 2


def test_an_unchanged_script_leaves_its_run_alone_until_its_variables_change(project):
    source = PRELUDE + "BEGAN = time.time()\n" + JOB.format(edition="one").replace("*earlier, ", "BEGAN > 0, ")
    script = project.write("script.py", source)
    project.python(script, "waiting", env={"TOKEN": "old"})
    before = sql("SELECT route, code, updates FROM {runs}")
    project.python(script, "waiting", env={"TOKEN": "old"})
    assert sql("SELECT route, code, updates FROM {runs}") == before
    project.python(script, "waiting", env={"TOKEN": "rotated"})
    workflow.send("waiting", "approved")
    assert workflow.get_output("waiting") == [True, "report one", "rotated"]


def test_a_constant_from_an_edited_module_reaches_a_run_that_has_not_begun(project):
    source = """
from prices import RATE

@af.remote
async def hold():
    await async_gate("go")

@workflow.define(queue=workflow.Queue("one", concurrency=1))
async def bill(held):
    if held:
        await hold.remote()
    return RATE

workflow.run_async(bill.bind(True), workflow_id="first")
workflow.run_async(bill.bind(False), workflow_id="second")
"""
    script = project.write("script.py", PRELUDE + source)
    for rate in (1, 20):
        project.write("prices.py", f"RATE = {rate}")
        project.python(script)
        assert workflow.get_status("second") == "PENDING"
    project.write("go", "")
    assert workflow.get_output("second") == 20


@pytest.mark.parametrize("ending", ["retried", "cancelled"])
def test_a_step_that_never_ends_does_not_keep_a_run_on_the_old_code(project, ending):
    source = """
@af.remote(max_retries=-1, retry_exceptions=True, retry_delay=0.2)
async def step():
    note("tried")
    {step}

@af.remote
async def clean_up(edition):
    note(edition, "cleaned")

@workflow.define
async def job():
    try:
        return await step.remote()
    finally:
        await clean_up.remote({edition})

workflow.run_async(job.bind(), workflow_id="a")
"""
    stuck = {"retried": "raise OSError", "cancelled": "await async_gate('never')"}[ending]
    project.run(PRELUDE + source.format(step=stuck, edition=1))
    until(lambda: project.lines("effects"), 60)
    project.run(PRELUDE + source.format(step="return 'fixed'", edition=2))
    if ending == "cancelled":
        workflow.cancel("a")
    reaches("a", "CANCELED" if ending == "cancelled" else "SUCCESSFUL")
    assert project.lines("cleaned") == ["2"]


def test_a_script_that_keeps_its_runs_takes_one_from_a_live_copy_of_itself_only_after_an_edit(project):
    def write(edition):
        ending = "note('', 'started')\ngate('go')"
        return project.write("script.py", f"{PRELUDE}af.init(detach=False)\n{JOB.format(edition=edition)}{ending}")

    def start(script):
        count = len(project.lines("started"))
        project.start(script, "waiting")
        until(lambda: len(project.lines("started")) > count, 60)
        return row_of("waiting").route

    script = write("old")
    assert start(script) == start(script) != start(write("new"))
    workflow.send("waiting", "approved")
    assert workflow.get_output("waiting") == ["report new", None]
    project.write("go", "")


def test_a_rotated_secret_in_a_global_is_accepted(project):
    source = PRELUDE + 'TOKEN = os.environ["API_TOKEN"]\n' + JOB.format(edition="one")
    script = project.write("script.py", source.replace('os.environ.get("TOKEN")', "TOKEN[::-1]"))
    for token in ("first-secret", "second-secret"):
        project.python(script, "parent", env={"API_TOKEN": token})
        until(lambda: is_waiting("child"), 60)
    workflow.send("child", "approved")
    assert workflow.get_output("parent") == ["report one", "second-secret"[::-1], "parent one"]

"""Starting a workflow whose code uses a script's global that holds a ref with no value."""

SCRIPT = """
    import asyncio, sys
    import actorflow as af
    from actorflow import workflow
    from actorflow.exceptions import SerializationError

    REMINDERS = {}

    @af.durable
    class Account:
        def read(self):
            return len(REMINDERS)

    @workflow.define
    async def report():
        return await Account.get("b").read.remote()

    @workflow.define
    async def other_report():
        return await Account.get("b").read.remote()
"""


def test_a_node_that_runs_the_code_itself_starts_the_run(project):
    main = """
    async def main():
        async with af.Node():
            REMINDERS["a"] = await Account.get("a").read.options(delay=3600).schedule()
            print(await report())
            af.cancel(REMINDERS["a"])
            await asyncio.gather(REMINDERS["a"], return_exceptions=True)
            print(await other_report())

    asyncio.run(main())
    """
    output, errors = project.start(project.write("main.py", SCRIPT + main)).communicate(timeout=30)
    assert (output.split(), errors) == (["1", "1"], "")


def test_a_start_that_needs_a_copy_names_the_global(project):
    main = """
    import logging
    from actorflow.workflow import _global_refs

    def start():
        try:
            workflow.run(report.bind())
        except SerializationError as error:
            print(error)

    class Canceller(logging.Handler):
        def emit(self, record):
            print(record.getMessage())
            af.cancel(REMINDERS["a"])

    @af.remote
    async def endless():
        await asyncio.Event().wait()

    REMINDERS["a"] = Account.get("a").read.options(delay=3600).remote()
    start()
    af.cancel(REMINDERS["a"])
    start()
    _global_refs.QUIET_WAIT = 0
    logging.getLogger("actorflow").addHandler(Canceller())
    REMINDERS = {"a": endless.remote()}
    start()
    """
    output, errors = project.start(project.write("main.py", SCRIPT + main)).communicate(timeout=30)
    delayed, cancelled, waiting, _ = output.splitlines()
    assert "the global REMINDERS: it holds the ref of a delayed call" in delayed
    assert "the global REMINDERS: it holds a ref whose call ended with TaskCancelledError" in cancelled
    assert "report will start once the ref in the global REMINDERS has its value" in waiting
    assert errors == ""

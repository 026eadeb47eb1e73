"""Clients, in this process and in others that have none of the workflows' code."""

import asyncio
import concurrent.futures
import dataclasses
import threading
import uuid
from datetime import date

import pytest
from support import eventually, until

import actorflow as af
from actorflow import workflow
from actorflow.exceptions import GetTimeoutError, SerializationError, StoreError

SHOP = """
    import asyncio, dataclasses, datetime, os
    import actorflow as af
    from actorflow import workflow

    @dataclasses.dataclass
    class Order:
        number: int
        due: datetime.date
        rush: bool = False

    @af.remote
    async def weekday(order):
        if os.path.exists("broken"):
            raise OSError("no calendar")
        return f"{order.number} {order.due:%A}"

    @workflow.define(name="ship")
    async def ship_order(order: Order):
        return await weekday.remote(order)

    @workflow.define
    async def echo(value):
        return value

    @workflow.define
    async def typed(order: Order):
        return order

    @workflow.define
    async def chat():
        await workflow.publish("state", "listening")
        while (word := await workflow.receive("say")) is not None:
            await workflow.emit("words", word)
        return "bye"

    async def main():
        async with af.Node(grace=0):
            await ship_order.options(workflow_id="by-app")(Order(1, datetime.date(2030, 5, 1)))
            open("ready", "w").close()
            await asyncio.Event().wait()
"""
ORDER = {"number": 1, "due": "2030-05-01"}


@dataclasses.dataclass
class Parcel:
    due: date
    code: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


def start_shop(project):
    project.write("shop.py", SHOP)
    (project.path / "ready").unlink(missing_ok=True)
    process = project.start("-c", "import asyncio, shop; asyncio.run(shop.main())")
    until(lambda: (project.path / "ready").exists() or process.poll() is not None, 60)
    assert process.poll() is None, process.communicate()
    return process


def test_a_client_steers_the_runs_of_another_process(storage, project):
    start_shop(project)
    with workflow.Client() as client:
        run = client.start("ship", ORDER, workflow_id="a", metadata={"shop": 1})
        assert run.result(30) == "1 Wednesday"
        assert [step.name for step in run.steps()] == ["weekday"]
        assert [info.id for info in client.find(metadata={"shop": 1})] == ["a"]
        assert client.start("shop:echo", "x" * 300_000).result(30) == "x" * 300_000
        assert client.start("echo", value=date(2030, 5, 1)).result(30) == date(2030, 5, 1)

        chat = client.start("chat")
        assert chat.get("state", 30) == "listening"
        with pytest.raises(GetTimeoutError):
            chat.result(0.05)
        assert [chat.send("say", word, key=word) for word in ("a", "a", "b", None)] == [True, False, True, True]
        assert [item.value for item in chat.stream("words")] == ["a", "b"]
        (other := client.start("chat")).cancel()
        until(lambda: other.status() == "CANCELED")
        other.delete()

        broken = project.write("broken", "")
        with pytest.raises(OSError, match="no calendar"):
            (failed := client.start("ship", ORDER)).result(30)
        broken.unlink()
        assert failed.resume().result(30) == failed.fork(0).result(30) == "1 Wednesday"

        with pytest.raises(ValueError, match=r"ship\(\): order.due"):
            client.start("ship", ORDER | {"due": "soon"}).result(30)
        with pytest.raises(SerializationError, match=r"(?s)this client cannot load.*shop"):
            client.start("typed", ORDER).result(30)
        with pytest.raises(workflow.WorkflowNotFoundError, match=r"shop:echo.*Did you mean 'ship'"):
            client.start("shipp")

        for workflow_id in ("a", "by-app"):
            assert client.start("ship", ORDER, workflow_id=workflow_id).result(30) == "1 Wednesday"
            assert client.start("ship", order=ORDER, workflow_id=workflow_id).id == workflow_id
            for change in ({"due": "2030-05-02"}, {"rush": True}):
                with pytest.raises(workflow.WorkflowConflictError, match="other arguments"):
                    client.start("ship", ORDER | change, workflow_id=workflow_id)
            with pytest.raises(workflow.WorkflowConflictError, match="another workflow"):
                client.start("typed", ORDER, workflow_id=workflow_id)
    assert not af.is_initialized()
    with pytest.raises(StoreError, match="closed"):
        run.status()


def test_starts_wait_for_an_application_that_is_down(storage, project):
    shop = start_shop(project)
    shop.kill()
    shop.wait()
    with workflow.Client() as client:
        runs = [client.start("ship", ORDER), client.start("shop:echo", 5)]
        assert [run.status() for run in runs] == ["RESUMABLE"] * 2
        start_shop(project)
        assert [run.result(30) for run in runs] == ["1 Wednesday", 5]
    assert project.cli("workflow", "start", "echo", "7", "--wait").stdout == "7\n"


def test_one_client_serves_threads_and_forked_children(storage, project):
    start_shop(project)
    ended = project.run("""
        import concurrent.futures, os, sys
        import actorflow as af
        from actorflow import workflow

        client = workflow.Client()
        chat = client.start("chat")
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            waiting = pool.submit(chat.result, 60)
            assert list(pool.map(lambda n: client.start("echo", n).result(), range(9))) == list(range(9))
            children = []
            for number in range(3):
                if not (pid := os.fork()):
                    os._exit(client.start("echo", number).result(60))
                children.append(pid)
            print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children])
            chat.send("say", None)
            print(waiting.result(), af.is_initialized(), "shop" in sys.modules)
    """)
    assert ended.stdout == "[0, 1, 2]\nbye False False\n"
    assert "Traceback" not in ended.stderr


def test_a_client_still_works_while_its_process_exits(project):
    ended = project.run("""
        import atexit
        from actorflow import workflow

        atexit.register(lambda: print(client.handle("a").status()))
        client = workflow.Client()
        client.start("absent:flow", workflow_id="a")
    """)
    assert (ended.stdout, ended.stderr) == ("RESUMABLE\n", "")


async def test_the_workflows_own_options_hold_and_its_arguments_are_converted_once(storage):
    @workflow.define(name="deliver", queue=workflow.Queue("vans", concurrency=1), timeout=3600)
    async def deliver(parcel: Parcel):
        await workflow.publish("code", parcel.code)
        await workflow.receive("go")
        return parcel

    @workflow.define(name="hurry", timeout=0.05)
    async def hurry():
        await workflow.receive("never")

    async with af.Node(grace=0), workflow.AsyncClient() as client:
        first = await client.start("deliver", {"due": "2030-05-01"})
        code = await first.get("code", 30)
        second = await client.start("deliver", {"due": "2030-05-02"})
        await second.send("go")
        await eventually(lambda: waits_for(second, "queue vans"))
        with pytest.raises(af.exceptions.TaskTimeoutError):
            await (await client.start("hurry")).result(30)
    async with af.Node(grace=0), workflow.AsyncClient() as client:
        await client.handle(first.id).send("go")
        assert await client.handle(first.id).result(30) == Parcel(date(2030, 5, 1), code)
        assert (await client.handle(second.id).result(30)).due == date(2030, 5, 2)


async def test_runs_keep_their_order_in_the_workflows_own_queue_whichever_nodes_take_them(project, storage):
    app = """
        import asyncio, actorflow as af
        from actorflow import workflow

        @af.remote
        async def apply(number):
            with open("applied", "a") as file:
                print(number, file=file)

        @workflow.define(queue=workflow.Queue("accounts", per_key=1))
        async def post(number: int):
            await apply.remote(number)
    """
    project.write("bank.py", app)
    serve = "import asyncio, actorflow as af, bank\nasync def main():\n async with af.Node(): await asyncio.sleep(99)\n"
    script = project.write("serve.py", serve + "asyncio.run(main())")
    async with workflow.AsyncClient() as client:
        runs = [await client.start("bank:post", number, key="ada") for number in range(20)]
        apps = [project.start(script) for _ in range(2)]
        await runs[0].result(60)
        runs += [await client.start("bank:post", number, key="ada") for number in range(20, 60)]
        await asyncio.gather(*(run.result(60) for run in runs))
    for app in apps:
        app.kill()
    assert project.lines("applied") == list(map(str, range(60)))


async def test_a_named_workflow_is_not_started_by_its_address(storage):
    @workflow.define(name="order")
    async def order():
        return "done"

    async with af.Node(), workflow.AsyncClient() as client:
        assert await (await client.start("order")).result(30) == "done"
        with pytest.raises(af.exceptions.WorkflowNotFoundError, match="start it as 'order'"):
            await client.start("shop:order")


async def waits_for(run, what):
    return (await run.info()).waiting_for == what


@pytest.mark.parametrize("delay", [0, 3600], ids=["converted", "not yet converted"])
async def test_an_application_starts_the_id_of_a_clients_run_again(delay):
    @workflow.define(name="plan")
    async def plan(day: date):
        return day

    async with af.Node(grace=0), workflow.AsyncClient() as client:
        run = await client.start("plan", "2030-05-01", workflow_id="a", delay=delay)
        if not delay:
            await run.result(30)
        assert await plan.options(workflow_id="a").start(day=date(2030, 5, 1)) == run
        with pytest.raises(workflow.WorkflowConflictError, match="other arguments"):
            await plan.options(workflow_id="a").start(date(2030, 5, 2))


async def test_a_name_that_fits_two_workflows_is_refused():
    def one():
        @workflow.define
        async def twin():
            return 1

        return twin

    @workflow.define
    async def twin():
        return 2

    both = one(), twin
    async with af.Node(grace=0), workflow.AsyncClient() as client:
        with pytest.raises(workflow.WorkflowConflictError, match=r"ambiguous.*one\.<locals>\.twin, .*twin"):
            await client.start("twin")
        assert await (await client.start(f"{__name__}:{both[0].__qualname__}")).result(30) == 1


def test_closing_ends_the_waits_and_a_dropped_client_leaves_no_thread():
    client = workflow.Client()
    run = client.start("absent:flow")
    assert asyncio.run(workflow.AsyncClient().handle(run.id).status()) == "RESUMABLE"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(run.result)
        client.close()
        with pytest.raises(StoreError, match="closed"):
            waiting.result(30)
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("actorflow")])


def test_a_blocking_run_has_every_method_of_a_run():
    def methods(cls):
        return {name for name in vars(cls) if not name.startswith("_")}

    assert methods(workflow.BlockingRun) == methods(workflow.Run)


def test_importing_workflows_loads_neither_the_engine_nor_the_store(project):
    ended = project.python("-c", "import sys, actorflow.workflow; print(*sys.modules)")
    heavy = ("actorflow.workflow._engine", "actorflow._store.queries", "sqlalchemy", "cronsim", "pydantic")
    assert [name for name in ended.stdout.split() if name.startswith(heavy)] == []

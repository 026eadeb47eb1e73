"""Steps and workflows that share a bare name are told apart, and one that has only moved is still itself."""

import functools
import operator
from unittest.mock import Mock

import numpy
import pytest
from replay_support import a_node, reaches, why_blocked

import actorflow as af
from actorflow import workflow
from actorflow._model.closures import Closure, differences

FETCH = """
import actorflow as af
from actorflow import workflow
from actorflow._model.closures import Closure, differences

@af.remote
async def fetch(day):
    print("fetched by", __name__)
    return __name__

@workflow.define
async def process(order):
    return __name__
"""
APP = """
import asyncio, sys
import actorflow as af
from actorflow import workflow
from actorflow._model.closures import Closure, differences
from {module} import fetch

@workflow.define(name="report")
async def report():
    source = await fetch.remote("monday")
    await workflow.publish("fetched", True)
    await workflow.receive("go")
    return source

async def main():
    async with af.Node():
        await (run := await report.options(workflow_id="r").start()).get("fetched")
        if sys.argv[1:]:
            await run.send("go")
            print(*await asyncio.gather(run.result(), return_exceptions=True))

asyncio.run(main())
"""


@pytest.mark.parametrize(
    "old_module", ["", "from us import fetch", FETCH], ids=["emptied", "re-exports", "has its own"]
)
def test_a_step_that_moved_is_itself_unless_the_old_one_is_still_there(project, old_module):
    for module in ("eu", "us"):
        project.write(f"{module}.py", FETCH)
    assert project.run(APP.format(module="eu")).stdout == "fetched by eu\n"
    project.write("eu.py", old_module)
    printed = project.run(APP.format(module="us"), "go").stdout
    assert "it was fetch of eu, and is now fetch of us" in printed if old_module == FETCH else printed == "eu\n"


def test_an_id_is_not_shared_by_two_workflows_of_one_name(project):
    for module in ("orders", "refunds"):
        project.write(f"{module}.py", FETCH)
    script = """
        import actorflow as af, orders, refunds
        from actorflow import workflow

        af.init(detach=False)
        for name in ("process", "fetch"):
            print(workflow.run(getattr(orders, name).bind(1), workflow_id=name))
            try:
                workflow.run(getattr(refunds, name).bind(1), workflow_id=name)
            except workflow.WorkflowConflictError as error:
                print(error)
    """
    printed = project.run(script).stdout
    assert printed.count("of orders, and is now") == 2 and "\nrefunds\n" not in printed


class Shop:
    def __init__(self, account):
        self.account = account

    async def pay_out(self):
        await workflow.receive("approved")
        return self.account


async def pay_out_to(account):
    await workflow.receive("approved")
    return account


@pytest.mark.parametrize(
    "make",
    [lambda name: Shop(name).pay_out, functools.partial(functools.partial, pay_out_to)],
    ids=["method", "partial"],
)
async def test_a_workflow_goes_on_with_what_it_was_bound_to(make):
    flows = [workflow.define(make(name)) for name in ("north", "south")]
    async with a_node():
        await reaches(run := await flows[0].options(workflow_id="n").start(), waiting_for="approved")
        with pytest.raises(workflow.WorkflowConflictError, match="bound to another value"):
            await flows[1].options(workflow_id="n").start()
    flows = [workflow.define(make(name)) for name in ("north", "south")]
    async with a_node():
        await run.send("approved")
        assert await run.result() == "north"


def test_anything_callable_can_still_be_a_task():
    deep = None
    for _ in range(5000):
        deep = [deep]
    callables = [len, numpy.sin, "text".upper, [].append, operator.itemgetter(0), Mock(), functools.partial(len, deep)]
    assert all(af.remote(function, mode="loop") for function in callables)


def retrying(times):
    def decorate(function):
        @functools.wraps(function)
        async def wrapper():
            return times and await function()

        return wrapper

    return decorate


async def plain():
    return "done"


@pytest.mark.parametrize("edit", ["a decorator's setting", "a rotated secret", "the account"])
async def test_only_the_data_that_a_step_is_bound_to_is_part_of_it(monkeypatch, edit):
    def release(number):
        monkeypatch.setenv("BANK_TOKEN", token := f"tok-{number}-0123456789")
        value = token if edit == "a rotated secret" else f"account {number}"

        async def pay():
            return value and "done"

        step = af.remote(retrying(number)(plain) if edit == "a decorator's setting" else pay)

        @workflow.define(name="job")
        async def job():
            return await step.remote(), await workflow.receive("go")

        return job

    async with a_node():
        await reaches(run := await release(1).start(), waiting_for="go")
    job = release(2)
    async with a_node():
        await run.send("go", job.name)
        if edit == "the account":
            assert "bound to another value of value" in await why_blocked(run)
        else:
            assert await run.result() == ("done", "job")


def test_a_closure_with_a_credential_is_not_compared_with_format_1s_digest_of_it(monkeypatch):
    def closing_over(token, region):
        return lambda: (token, region)

    with_the_credential_hashed = Closure(closing_over("sk-4f9a2c71", "eu")).digests
    monkeypatch.setenv("SHOP_TOKEN", "sk-4f9a2c71")
    assert differences(Closure(closing_over("sk-4f9a2c71", "eu")).digests, with_the_credential_hashed) == []
    assert differences(Closure(closing_over("sk-4f9a2c71", "us")).digests, with_the_credential_hashed) == ["region"]

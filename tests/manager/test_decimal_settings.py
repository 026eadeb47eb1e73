"""Calls round as their program said at start-up."""

import pytest
from runs_support import PRELUDE, kill_managers

from actorflow import workflow

PRICING = """
import decimal
{setting}.rounding = decimal.ROUND_HALF_UP

def price():
    found = str(decimal.Decimal("2.665").quantize(decimal.Decimal("0.01")))
    decimal.getcontext().rounding = decimal.ROUND_DOWN
    return found

async def async_price():
    return price()

class Till:
    def total(self):
        return price()

@workflow.define
async def bill():
    await workflow.receive("go")
    return [await af.remote(price).remote(), await af.remote(async_price).remote()]
"""


@pytest.mark.parametrize("setting", ["decimal.getcontext()", "decimal.getcontext(); decimal.DefaultContext"])
def test_every_kind_of_call_gets_the_settings_and_keeps_its_changes_to_itself(project, setting):
    source = """
af.init(num_cpus=1)
calls = [af.remote(mode=mode)(price) for mode in ("loop", "thread", "process")]
calls += [af.remote(mode=mode)(async_price) for mode in ("loop", "process")]
calls += [(till := af.remote(Till).remote()).total]
print(*{af.get(call.remote()) for call in calls * 2})
"""
    assert project.run(PRELUDE + PRICING.format(setting=setting) + source).stdout == "2.67\n"


def test_the_settings_go_to_an_executor(project):
    source = """
if __name__ == "__main__":
    import concurrent.futures, multiprocessing
    decimal.getcontext().rounding = decimal.ROUND_HALF_UP
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with af.init(executor=pool):
            print(af.get(af.remote(price).remote()))
"""
    assert project.run(PRELUDE + PRICING.format(setting="decimal.Context()") + source).stdout == "2.67\n"


@pytest.mark.parametrize("started_by", ["script", "command"])
def test_a_run_keeps_the_settings_when_the_command_line_resumes_it(project, started_by):
    source = PRELUDE + PRICING.format(setting="decimal.getcontext()")
    if started_by == "script":
        project.run(source + "workflow.run_async(bill.bind(), workflow_id='a')")
    else:
        project.write("billing.py", source)
        project.cli("workflow", "start", "billing:bill", "--id", "a")
    kill_managers()
    workflow.send("a", "go")
    assert project.json("workflow", "resume", "a") == ["2.67", "2.67"]


def test_a_program_that_does_not_use_decimal_does_not_import_it(project):
    source = "print(af.get(af.remote(lambda: 'decimal' in sys.modules).remote()), 'decimal' in sys.modules)"
    assert project.run(f"import sys, actorflow as af\n{source}").stdout == "False False\n"

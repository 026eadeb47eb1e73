"""The workflow rows in DBOS's blocking style."""

import contextlib
import time

from dbos import DBOS
from dbos_setup import launched
from measuring import MESSAGES, PAUSE_BEFORE_MESSAGE, duration, expect, in_turn, main, timed, typical
from samples import sample


@DBOS.step()
def step(index):
    return {"index": index, "ok": True}


@DBOS.workflow()
def sequence(steps):
    for index in range(steps):
        step(index)
    return steps


@DBOS.step()
def same(value):
    return value


@DBOS.workflow()
def relay(value, steps):
    for _ in range(steps):
        value = same(value)
    return steps


@DBOS.step()
def fail():
    raise LookupError("no such order")


@DBOS.workflow()
def failures(steps):
    for _ in range(steps):
        with contextlib.suppress(LookupError):
            fail()
    return steps


@DBOS.workflow()
def echo():
    return DBOS.recv("go")


def lone_run(steps):
    return steps / duration(lambda: sequence(steps))


def many_runs(runs, steps):
    def work():
        for handle in [DBOS.start_workflow(sequence, steps) for _ in range(runs)]:
            handle.get_result()

    return runs * steps / duration(work)


def short_runs(runs, steps):
    return in_turn(runs, lambda: sequence(steps))


def step_values(name):
    value, steps = sample(name)
    return steps / duration(lambda: relay(value, steps))


def failing_steps(steps):
    return steps / duration(lambda: failures(steps))


def message():
    samples = []
    for index in range(1 + MESSAGES):
        handle = DBOS.start_workflow(echo)
        time.sleep(PAUSE_BEFORE_MESSAGE)
        with timed(samples):
            DBOS.send(handle.workflow_id, index, "go")
            expect(handle.get_result(), index)
    return typical(samples) * 1e3


if __name__ == "__main__":
    with launched():
        main(globals())

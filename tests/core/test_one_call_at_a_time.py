"""A blocking caller that makes one call at a time talks to the worker directly, which must change nothing it sees."""

import asyncio
import os
import random
import threading
import time

import pytest

import actorflow as af
from actorflow._model import runtime
from actorflow.exceptions import ActorDiedError, GetTimeoutError, TaskCancelledError, WorkerCrashedError


def act(what, value):
    match what:
        case "slow":
            time.sleep(0.004)
        case "print":
            print("line", value)
        case "large":
            return [value] * 5000
        case "raise":
            raise KeyError(value)
        case "nested":
            return af.get(task.remote("plain", value))
        case "die":
            os._exit(1)
        case "hang":
            time.sleep(60)
    return value


task = af.remote(max_retries=0)(act)


@af.remote
class Counter:
    def __init__(self):
        self.calls = 0

    def act(self, what, value):
        self.calls += 1
        return act(what, value)

    def count(self):
        return self.calls


def on_a_channel(call, *arguments):
    while True:
        af.get(call("plain", 0))
        if runtime.active.turn.channel:
            return call(*arguments)


@pytest.mark.parametrize("kind", ["task", "actor"])
def test_any_mix_of_calls_and_ways_to_wait_gets_the_right_answers(node, capfd, kind):
    counter, rng, printed = Counter.remote(), random.Random(5), []
    call = task.remote if kind == "task" else counter.act.remote
    waits = [af.get] * 6 + [
        lambda ref: ref.future().result(),
        lambda ref: af.get(af.wait([ref])[0])[0],
        lambda ref: asyncio.run(asyncio.wait_for(ref, 30)),
        lambda ref: af.get(task.remote("plain", ref)),
        lambda ref: af.get([ref, call("plain", 0)])[0],
    ]
    for value in range(1500):
        what = rng.choice(["plain"] * 20 + ["slow", "print", "large", "raise", "nested"])
        ref = call(what, value)
        if what == "raise":
            with pytest.raises(KeyError, match=str(value)):
                rng.choice(waits)(ref)
        else:
            assert rng.choice(waits)(ref) == ([value] * 5000 if what == "large" else value)
        printed += [f"line {value}"] * (what == "print")
    assert [line.partition(") ")[2] for line in capfd.readouterr().out.splitlines()] == printed
    assert af.available_resources()["CPU"] == 2


def test_threads_share_an_actor_and_each_call_runs_once(node):
    counter = Counter.remote()

    def work():
        for value in range(500):
            assert af.get(counter.act.remote("plain", value)) == value

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    assert af.get(counter.count.remote()) == 2000


def test_a_call_on_a_channel_can_crash_be_cancelled_and_be_killed(node):
    with pytest.raises(WorkerCrashedError):
        af.get(on_a_channel(task.remote, "die", 0))
    with pytest.raises(GetTimeoutError):
        af.get(ref := on_a_channel(task.remote, "hang", 0), timeout=0.01)
    af.cancel(ref, force=True)
    af.cancel(ref := on_a_channel(task.remote, "hang", 0), force=True)
    with pytest.raises(TaskCancelledError):
        af.get(ref)
    counter = Counter.remote()
    ref = on_a_channel(counter.act.remote, "hang", 0)
    af.kill(counter)
    with pytest.raises(ActorDiedError):
        af.get(ref)

"""Many tasks and actors: microseconds for each, the memory they hold, and how much of it is kept after them."""

import gc
import time
from pathlib import Path

from measuring import duration, expect, main, timed, tree_memory

import actorflow as af

CPUS = 2
TASK_SECONDS = 0.01
RELEASE_SECONDS = 5


@af.remote
def increment(value):
    return value + 1


@af.remote
def hold_cpu(gate):
    while not gate.exists():
        time.sleep(0.005)


@af.remote
def spin(seconds):
    # CPU time, so that a worker which loses its core to the node takes longer.
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


@af.remote
class AsyncAdder:
    async def increment(self, value):
        return value + 1


def queued_tasks(size):
    af.get([increment.remote(index) for index in range(1000)])
    on_loop = AsyncAdder.remote()
    before, samples = tree_memory(), []
    gate = Path("gate").resolve()
    holders = [hold_cpu.remote(gate) for _ in range(CPUS)]
    with timed(samples):
        refs = [increment.remote(index) for index in range(size)]
        # Its reply shows that the node has taken in all that was sent before.
        af.get(on_loop.increment.remote(0))
    queued = tree_memory()
    with timed(samples):
        gate.touch()
        af.get(holders)
        expect(af.get(refs)[-1], size)
    peak = max(queued, tree_memory())
    del refs
    return figures(sum(samples) / size, before, peak)


def live_actors(size):
    af.get(AsyncAdder.remote().increment.remote(0))
    before, samples = tree_memory(), []
    with timed(samples):
        actors = [AsyncAdder.remote() for _ in range(size)]
        expect(sum(af.get([actor.increment.remote(0) for actor in actors])), size)
    peak = tree_memory()
    del actors
    return figures(sum(samples) / size, before, peak)


def figures(seconds_each, before, peak):
    for _ in range(RELEASE_SECONDS):
        gc.collect()
        time.sleep(1)
    kept = (tree_memory() - before) / (peak - before)
    return {"value": seconds_each * 1e6, "memory": peak, "kept": kept * 100}


def cpu_bound(size):
    seconds_each = duration(lambda: af.get([spin.remote(TASK_SECONDS) for _ in range(size)]), rounds=3) / size
    return {"value": seconds_each * 1e6, "speed-up": TASK_SECONDS / CPUS / seconds_each * 100}


if __name__ == "__main__":
    af.init(num_cpus=CPUS)
    main(globals())

"""Tasks and actors, called from a script. The same code runs on actorflow and on Ray."""

import importlib
import os

from measuring import duration, expect, in_turn, main

library = importlib.import_module(os.environ["BENCH_LIBRARY"])


@library.remote
def increment(value):
    return value + 1


@library.remote
def last(array):
    return float(array[-1])


@library.remote
class Adder:
    def increment(self, value):
        return value + 1


@library.remote
class AsyncAdder:
    async def increment(self, value):
        return value + 1


def serial(count, function):
    return in_turn(count, lambda: library.get(function.remote(1)))


def batch(count, function):
    return count / duration(lambda: expect(library.get([function.remote(i) for i in range(count)])[-1], count))


def task_serial(count):
    return serial(count, increment)


def task_batch(count):
    return batch(count, increment)


def task_chain(count):
    def work():
        ref = 0
        for _ in range(count):
            ref = increment.remote(ref)
        expect(library.get(ref), count)

    return count / duration(work)


def actor_serial(count):
    actor = Adder.remote()
    return serial(count, actor.increment)


def actor_batch(count):
    actor = Adder.remote()
    return batch(count, actor.increment)


def async_calls(count):
    actor = AsyncAdder.remote()
    return batch(count, actor.increment)


def async_create(count):
    def work():
        actors = [AsyncAdder.remote() for _ in range(count)]
        library.get([actor.increment.remote(1) for actor in actors])

    return count / duration(work)


def put_array(count):
    import numpy

    array = numpy.ones(100_000_000 // 8)
    return in_turn(count, lambda: expect(library.get(last.remote(library.put(array))), 1))


if __name__ == "__main__":
    library.init(num_cpus=2)
    main(globals())
    library.shutdown()

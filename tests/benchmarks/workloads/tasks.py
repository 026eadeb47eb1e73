"""Tasks and actors, called from a script. The same code runs on actorflow and on Ray."""

import contextlib
import importlib
import os

from measuring import duration, expect, in_turn, main
from samples import sample

library = importlib.import_module(os.environ["BENCH_LIBRARY"])


@library.remote
def increment(value):
    return value + 1


@library.remote
def same(value):
    return value


@library.remote
def fail():
    raise LookupError("no such order")


@library.remote
def last(array):
    return float(array[-1])


@library.remote
class Adder:
    def same(self, value):
        return value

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


def there_and_back(name, function):
    value, count = sample(name)
    expect(library.get(function.remote(value)) == value, True)
    return in_turn(count, lambda: library.get(function.remote(value)))


def task_values(name):
    return there_and_back(name, same)


def actor_values(name):
    actor = Adder.remote()
    return there_and_back(name, actor.same)


def task_failures(count):
    def call():
        with contextlib.suppress(LookupError):
            expect(library.get(fail.remote()), "an error")

    return in_turn(count, call)


def put_array(count):
    import numpy

    array = numpy.ones(100_000_000 // 8)
    return in_turn(count, lambda: expect(library.get(last.remote(library.put(array))), 1))


if __name__ == "__main__":
    library.init(num_cpus=2)
    main(globals())
    library.shutdown()

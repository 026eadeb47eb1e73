import os

import pytest
from support import until

import actorflow as af
from actorflow.exceptions import ActorDiedError
from actorflow.util import ActorPool
from actorflow.util.queue import Queue

pytestmark = pytest.mark.usefixtures("node")


@af.remote
class Doubler:
    async def double(self, value):
        if isinstance(value, Queue):  # The test decides when this call ends.
            value = await value.get_async()
        return 2 * value

    def crash(self):
        os._exit(1)


def double(actor, value):
    return actor.double.remote(value)


def pool_of(count):
    return ActorPool([Doubler.remote() for _ in range(count)])


def test_map_keeps_the_order_and_map_unordered_loses_nothing():
    pool = pool_of(3)
    assert list(pool.map(double, range(50))) == list(range(0, 100, 2))
    assert sorted(pool.map_unordered(double, range(50))) == list(range(0, 100, 2))
    assert not pool.has_next()
    with pytest.raises(StopIteration):
        pool.get_next()


def test_free_actors_go_on_working_behind_a_slow_first_call():
    pool, gate = pool_of(2), Queue()
    pool.submit(double, gate)
    pool.submit(double, 1)
    pool.submit(lambda actor, value: (gate.put(5), double(actor, value))[1], 2)
    assert [pool.get_next(timeout=30) for _ in range(3)] == [10, 2, 4]


def test_a_timeout_keeps_the_result_unless_told_to_skip_it():
    pool, gate = pool_of(2), Queue()
    for value in (gate, 1, gate, 2):
        pool.submit(double, value)
    assert pool.get_next_unordered() == 2
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0)
    with pytest.raises(TimeoutError, match="skipped"):
        pool.get_next_unordered(timeout=0, ignore_if_timedout=True)
    gate.put_nowait_batch([7, 7])
    assert [pool.get_next(), pool.get_next(), pool.has_next()] == [14, 4, False]


def test_map_drops_earlier_results():
    pool = pool_of(1)
    pool.submit(double, 100)
    pool.submit(double, 200)
    assert list(pool.map(double, [1])) == [2]


def test_an_error_takes_the_place_of_its_own_result():
    pool = pool_of(1)
    with pytest.raises(TypeError, match="must give a ref"):
        pool.submit(lambda actor, value: value, 1)
    pool.submit(double, None)
    pool.submit(lambda actor, value: 1 / 0, 1)
    pool.submit(double, 3)
    with pytest.raises(TypeError, match="NoneType"):
        pool.get_next()
    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    assert pool.get_next() == 6


def test_actors_come_and_go():
    pool = pool_of(1)
    actor = pool.pop_idle()
    assert (pool.has_free(), pool.pop_idle()) == (False, None)
    pool.submit(double, 1)
    with pytest.raises(ActorDiedError, match="no live actor"):
        pool.get_next()
    pool.push(actor)
    with pytest.raises(ValueError, match="already"):
        pool.push(actor)
    assert pool.get_next() == 2
    assert pool.has_free()


def test_a_dead_actor_leaves_and_a_restarted_one_stays():
    dead = Doubler.remote()
    af.kill(dead)
    until(lambda: dead.double.remote(1).future().exception())
    pool = ActorPool([dead, Doubler.options(mode="process", max_restarts=1).remote()])
    pool.submit(double, 1)
    pool.submit(lambda actor, _: actor.crash.remote(), None)
    for _ in range(2):
        with pytest.raises(ActorDiedError):
            pool.get_next()
    assert list(pool.map(double, range(5))) == [0, 2, 4, 6, 8]

import itertools

import pytest

import actorflow as af
from actorflow.util import as_completed, map_unordered
from actorflow.util.queue import Queue

pytestmark = pytest.mark.usefixtures("node")


@af.remote
async def take(gate):
    return await gate.get_async()


@af.remote
async def invert(x):
    return 1 / x


def test_each_value_comes_as_soon_as_it_is_ready():
    gates = [Queue() for _ in range(3)]
    values = as_completed([take.remote(gate) for gate in gates])
    for index in (2, 0, 1):
        gates[index].put(index)
        assert next(values) == index
    assert list(values) == []


def test_one_value_is_not_held_back_by_hundreds_that_are_pending():
    gate = Queue()
    values = as_completed([take.remote(gate) for _ in range(450)])
    gate.put("first")
    assert next(values) == "first"
    gate.put_nowait_batch(range(449))
    assert sorted(values) == list(range(449))


def test_an_error_does_not_cost_the_other_results():
    refs = [invert.remote(x) for x in (0, 1, 2)]
    af.wait(refs, num_returns=3)
    values = as_completed(refs)
    with pytest.raises(ZeroDivisionError):
        next(values)
    assert list(values) == [1, 0.5]
    assert list(as_completed(refs, yield_obj_refs=True)) == refs


def test_a_long_list_comes_whole():
    refs = [invert.remote(x) for x in range(1, 3000)]
    assert set(as_completed(refs, yield_obj_refs=True, timeout=0)) == set(refs)


def test_map_unordered_reads_only_as_far_ahead_as_allowed():
    items = itertools.count(1)
    values = list(itertools.islice(map_unordered(invert, items, backpressure_size=5), 20))
    assert len(set(values)) == 20
    assert next(items) <= 26
    assert sorted(map_unordered(invert, [1, 2, 4], backpressure_size=None)) == [0.25, 0.5, 1]
    with pytest.raises(ValueError, match="backpressure_size"):
        map_unordered(invert, [], backpressure_size=0)

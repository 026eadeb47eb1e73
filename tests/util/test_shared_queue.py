import asyncio
import queue
from datetime import timedelta

import pytest
from support import until

import actorflow as af
from actorflow.exceptions import ActorDiedError
from actorflow.util.queue import Empty, Full, Queue


def test_limits_and_batches(node):
    shared = Queue(maxsize=3)
    assert shared.empty()
    shared.put_nowait_batch(iter([None, 1]))
    with pytest.raises(Full):
        shared.put_nowait_batch([2, 3])
    shared.put(2)
    assert (shared.full(), len(shared), shared.qsize()) == (True, 3, 3)
    for options in ({"block": False}, {"timeout": 0.01}):
        with pytest.raises(queue.Full):
            shared.put(3, **options)
    with pytest.raises(Empty):
        shared.get_nowait_batch(4)
    assert [shared.get(), *shared.get_nowait_batch(2)] == [None, 1, 2]
    for options in ({"block": False}, {"timeout": timedelta(milliseconds=10)}):
        with pytest.raises(queue.Empty):
            shared.get(**options)
    with pytest.raises(ValueError, match="timeout"):
        shared.get(timeout=-1)


def test_workers_on_one_cpu_pass_each_item_once_and_in_order():
    af.init(num_cpus=1)

    @af.remote
    def produce(shared):
        for item in [*range(40), None, None]:
            shared.put(item)

    @af.remote
    def consume(shared):
        return list(iter(shared.get, None))

    shared = Queue(2)
    one, other, _ = af.get([consume.remote(shared), consume.remote(shared), produce.remote(shared)], timeout=60)
    assert sorted(one + other) == list(range(40))
    assert (one, other) == (sorted(one), sorted(other))


def test_a_consumer_that_is_killed_while_it_waits_takes_nothing():
    af.init(num_cpus=1)

    @af.remote
    def consume(shared, started):
        started.put(True)
        return shared.get()

    shared, started, consumers = Queue(), Queue(), []
    for _ in range(2):
        consumers.append(consume.remote(shared, started))
        started.get()
    until(lambda: af.available_resources().get("CPU") == 1)
    af.cancel(consumers[0], force=True)
    shared.put("item")
    assert af.get(consumers[1], timeout=30) == "item"


async def test_more_waiters_than_an_actor_takes_by_default():
    async with af.Node():
        shared = Queue(1)
        getters = asyncio.gather(*(shared.get_async() for _ in range(1100)))
        await asyncio.sleep(0)
        for item in range(1100):
            await shared.put_async(item)
        assert sorted(await getters) == list(range(1100))


async def test_an_item_gets_past_a_long_line_of_callers_who_left():
    async with af.Node():
        shared = Queue()
        *leavers, last = (asyncio.ensure_future(shared.get_async()) for _ in range(60))
        await asyncio.sleep(0)
        for leaver in leavers:
            leaver.cancel()
        await shared.put_async("item")
        assert await last == "item"


async def test_a_cancelled_get_loses_no_item():
    async with af.Node():
        shared = Queue()
        for turns in range(16):
            getter = asyncio.ensure_future(shared.get_async())
            if turns % 2:
                await asyncio.sleep(0)
            putter = asyncio.ensure_future(shared.put_async(turns))
            for _ in range(turns // 2):
                await asyncio.sleep(0)
            getter.cancel()
            await asyncio.wait([getter, putter])
            assert (await shared.get_async(timeout=10) if getter.cancelled() else getter.result()) == turns
            assert await shared.size_async() == 0


async def test_blocking_on_the_nodes_loop_is_refused_and_changes_nothing():
    async with af.Node():
        shared = Queue()
        with pytest.raises(RuntimeError, match=r"await queue\.put_async"):
            shared.put(1)
        assert await shared.size_async() == 0
        shared.shutdown()


@pytest.mark.parametrize("force", [False, True])
async def test_shutdown_ends_those_who_wait(node, force):
    shared = Queue(actor_options={"name": "jobs"})
    assert af.get_actor("jobs") == shared.actor
    getter = asyncio.ensure_future(shared.get_async())
    await asyncio.sleep(0)
    shared.shutdown(force=force)
    with pytest.raises(ActorDiedError):
        await getter
    with pytest.raises(ActorDiedError, match="shut down"):
        shared.put(1)

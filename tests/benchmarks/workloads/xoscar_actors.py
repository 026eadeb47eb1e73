"""The actor rows on xoscar: in a second process for a process actor, else on the caller's loop."""

import contextlib
import os
from pathlib import Path

import uvloop
import xoscar
from measuring import at_once, in_turn_async, main
from xoscar.backends.allocate_strategy import ProcessIndex
from xoscar_adder import Adder


@contextlib.asynccontextmanager
async def creator(process):
    """Yields a function that creates an actor in that process of a pool; 0 is this one."""
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=process) as pool:
        yield lambda: xoscar.create_actor(Adder, address=pool.external_address, allocate_strategy=ProcessIndex(process))


async def actor_serial(count):
    async with creator(process=1) as create:
        actor = await create()
        return await in_turn_async(count, lambda: actor.increment(1))


async def actor_batch(count):
    async with creator(process=1) as create:
        return await at_once(count, (await create()).increment)


async def async_calls(count):
    async with creator(process=0) as create:
        return await at_once(count, (await create()).increment)


async def async_create(count):
    async def create_and_call(index):
        await (await create()).increment(index)

    async with creator(process=0) as create:
        return await at_once(count, create_and_call)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    main(globals(), uvloop.run)

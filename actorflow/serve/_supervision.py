"""Carrying out the controller's orders on replica actors, and telling it what became of them."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from actorflow._library import public as af
from actorflow._library.reporting import printable
from actorflow.exceptions import ActorflowError, SerializationError
from actorflow.serve._controller import Order, Pool, Verb
from actorflow.serve._replica import ReplicaContext, ServeReplica
from actorflow.serve._router import Replica
from actorflow.serve._startup import Delay
from actorflow.util.queue import Queue

FAILED_CHECKS = 3  # In a row, so that one slow moment does not cost a replica.
LEAST_PLACING = 30.0  # A short startup_timeout_s is meant for the constructor, and a process may be slow to come.
SLOW_START = 30.0
_replicas = af.remote(ServeReplica)
log = logging.getLogger("actorflow.serve")


class Supervisor:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._lives: dict[Replica, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def carry_out(self, order: Order, app: str, awaited: Callable[[], bool]) -> None:
        """`awaited` says whether somebody waits for the application, and so will be told if it fails."""
        verb, pool, replica = order
        if verb is Verb.START:
            self._lives[replica] = self._spawn(self._live(pool, replica, app, awaited))
        elif verb is Verb.RECONFIGURE:
            self._spawn(self._reconfigure(pool, replica))
        else:
            self._lives.pop(replica).cancel()
            self._spawn(self._retire(pool, replica))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._on_change())
        return task

    async def _live(self, pool: Pool, replica: Replica, app: str, awaited: Callable[[], bool]) -> None:
        name, earlier = f"{pool.spec.name} of {app!r}", pool.trouble
        slow = asyncio.create_task(_warn_if_slow(replica, name, awaited))
        try:
            why = await self._start(replica, ReplicaContext(app, pool.spec.name, os.urandom(4).hex()))
        finally:
            slow.cancel()
        if why is not None:
            pool.failed_to_start(replica, why, time.monotonic())
            if pool.failure and not awaited():
                log.error("%s starts no more replicas until it is deployed again: %s", name, printable(pool.failure))
        else:
            if replica.failed_tries:
                log.warning("%s started at try %d. Before that, %s", name, replica.failed_tries + 1, printable(earlier))
            pool.started(replica, time.monotonic())
            self._on_change()
            why = await self._watch(pool, replica)
            log.warning("a replica of %s is being replaced: %s", name, printable(why))
            pool.lost(replica, why, time.monotonic())
        del self._lives[replica]
        self._on_change()
        await self._retire(pool, replica)

    async def _start(self, replica: Replica, context: ReplicaContext) -> str | None:
        """Gives the reason if it fails."""
        limit = replica.spec.settings.startup_timeout_s
        try:
            spec = replica.spec.with_secrets()
            # Its requests are limited by the router. Checks and orders must never wait behind them.
            replica.actor = _replicas.options(**spec.actor_options, max_concurrency=2**30).remote()
            async with asyncio.timeout(max(limit, LEAST_PLACING)):
                await replica.actor.__ray_ready__.remote()
            replica.placed = True
            # The replica says when its time is up, and where. This is for one that is too stuck even for that.
            async with asyncio.timeout(limit + 10) as deadline:
                delays = Queue[Delay](actor_options={"mode": "loop"})
                listening = asyncio.create_task(_hear_delays(delays, replica, deadline))
                try:
                    return await replica.actor.start.remote(spec, context, delays)  # type: ignore[no-any-return]
                finally:
                    listening.cancel()
                    delays.shutdown()
        except TimeoutError:
            return f"its startup_timeout_s of {limit:g} passed while waiting for {replica.awaited()}"
        except (ActorflowError, ValueError, TypeError) as error:
            return str(error)

    async def _watch(self, pool: Pool, replica: Replica) -> str:
        """Returns when it has died or is unhealthy, with the reason."""
        death = asyncio.create_task(_reason(replica.actor.live.remote(), None, ""))
        failures, why = 0, None
        try:
            while failures < FAILED_CHECKS:
                await asyncio.wait([death], timeout=pool.spec.settings.health_check_period_s)
                if death.done():
                    return str(death.result())
                limit = pool.spec.settings.health_check_timeout_s
                why = await _reason(replica.actor.check.remote(), limit, "health_check_timeout_s")
                failures = failures + 1 if why else 0
        finally:
            death.cancel()
        return f"it failed {FAILED_CHECKS} health checks in a row:\n{why}"

    async def _reconfigure(self, pool: Pool, replica: Replica) -> None:
        config, limit = pool.spec.user_config, pool.spec.settings.startup_timeout_s
        try:
            call = replica.actor.reconfigure.remote(pool.spec.with_secrets().user_config)
        except SerializationError as error:
            pool.reconfigured(replica, config, str(error))
        else:
            pool.reconfigured(replica, config, await _reason(call, limit, "startup_timeout_s"))

    async def _retire(self, pool: Pool, replica: Replica) -> None:
        """Let its requests end, then let it clean up, and then, or when its time is up, kill it."""
        if replica.has_run:
            with suppress(TimeoutError, ActorflowError):
                async with asyncio.timeout(pool.spec.settings.graceful_shutdown_timeout_s):
                    while replica.ongoing:
                        await asyncio.sleep(0.02)
                    await replica.actor.close.remote()
        if replica.actor:
            af.kill(replica.actor)
        pool.gone(replica)


async def _reason(call: af.ObjectRef[str | None], limit: float | None, option: str) -> str | None:
    """Why a call to a replica failed, if it did."""
    try:
        async with asyncio.timeout(limit):
            return await call
    except TimeoutError:
        return f"it did not answer within its {option} of {limit:g}"
    except ActorflowError as error:
        return str(error)


async def _hear_delays(delays: Queue[Delay], replica: Replica, deadline: asyncio.Timeout) -> None:
    is_overdue = False
    with suppress(ActorflowError):
        while not is_overdue:
            replica.stuck_at, is_overdue = await delays.get_async()
        if not deadline.expired():
            deadline.reschedule(0)


async def _warn_if_slow(replica: Replica, name: str, awaited: Callable[[], bool]) -> None:
    await asyncio.sleep(SLOW_START)
    if not awaited():
        log.warning("%s is still waiting for %s", name, printable(replica.awaited()))

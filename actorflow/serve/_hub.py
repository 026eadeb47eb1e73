"""The actor at the centre of Serve: the front end, the routers and the controller, on one node's loop."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Self

from actorflow._format.secrets import Secret, lend
from actorflow._library import public as af
from actorflow.serve._controller import App
from actorflow.serve._dispatch import Visit
from actorflow.serve._front import Front, Route
from actorflow.serve._specs import AppSpec, DesiredState, Invocation, Outcome
from actorflow.serve._supervision import Supervisor
from actorflow.serve.config import HTTPOptions
from actorflow.serve.exceptions import DeploymentFailedError, ServeError
from actorflow.serve.schema import ApplicationStatus, ReplicaState, ServeStatus

TICK = 0.1
log = logging.getLogger("actorflow.serve")


@af.remote(mode="loop", max_concurrency=2**30)
class ServeController:
    def __init__(self, wanted: DesiredState, save: Callable[[DesiredState], Awaitable[None]] | None) -> None:
        self._save, self._saving, self._serial = save, asyncio.Lock(), 0
        self._apps: dict[str, App] = {}
        self._awaited: dict[str, AppSpec] = {}
        self._due, self._planned = asyncio.Event(), asyncio.Event()
        self._closing = False
        self._front, self._supervisor = Front(wanted.http), Supervisor(self._due.set)
        self._restore(wanted)

    async def __aenter__(self) -> Self:
        await self._front.open()
        self._planning = asyncio.create_task(self._keep_planning())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop_planning()
        await self._front.close(0)

    async def stop_planning(self) -> None:
        self._planning.cancel()
        self._supervisor.close()

    async def _keep_planning(self) -> None:
        while True:
            self._due.clear()
            try:
                self._plan()
            except Exception:
                log.exception("an internal error in actorflow")
            self._planned.set()
            self._planned.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK if any(app.needs_time() for app in self._apps.values()) else None):
                    await self._due.wait()

    def _plan(self) -> None:
        routes = {}
        for name, app in list(self._apps.items()):
            for order in app.plan(time.monotonic()):
                self._supervisor.carry_out(order, name, lambda name=name: name in self._awaited)  # type: ignore[misc]
            if app.is_gone():
                del self._apps[name]
            prefix = None if app.status is ApplicationStatus.DELETING else app.live.route_prefix
            # One that never ran answers 503 until another takes its route.
            if prefix and (prefix not in routes or app.good or app.is_deploying):
                routes[prefix] = Route(name, app.pools[app.live.ingress].router)
        self._front.route(routes)

    async def _until(self, condition: Callable[[], object]) -> None:
        self._due.set()
        await self._planned.wait()
        while not condition():
            await self._planned.wait()

    def _want(self, spec: AppSpec) -> App:
        if app := self._apps.get(spec.name):
            app.deploy(spec, time.time())
        else:
            app = self._apps[spec.name] = App(spec, time.time(), self._due.set)
        return app

    def _restore(self, wanted: DesiredState) -> None:
        self._serial = wanted.serial
        for app in self._apps.values():
            app.delete()
        for spec in wanted.apps:
            app = self._want(spec)
            app.good = app.spec
        self._due.set()

    async def _store(self) -> None:
        if self._save and not self._closing:
            async with self._saving:
                self._serial += 1
                apps = [app.good for app in self._apps.values() if app.good]
                await asyncio.shield(self._save(DesiredState((await self.address())[0], apps, self._serial)))

    async def hold(self, wanted: DesiredState) -> None:
        """Catch up with what the store has, and never return: the caller learns of this actor's end."""
        if wanted.serial > self._serial:
            self._restore(wanted)
        await self.live()

    async def live(self) -> None:
        await asyncio.Event().wait()

    async def address(self) -> tuple[HTTPOptions, str]:
        return dataclasses.replace(self._front.options, port=self._front.port), self._front.url

    async def deploy(self, spec: AppSpec, secrets: Sequence[Secret] = ()) -> str:
        """The `secrets` were withheld from the spec. They are kept in memory, and never stored."""
        if self._closing:
            raise ServeError("Serve is shutting down")
        lend(secrets)
        for name, other in self._apps.items():
            taken = (other.good and other.good.route_prefix, other.is_deploying and other.spec.route_prefix)
            if name != spec.name and spec.route_prefix and spec.route_prefix in taken:
                raise ValueError(
                    f"the application {name!r} has the route_prefix {spec.route_prefix!r}; give another, or delete it"
                )
        app = self._want(spec)
        mine = self._awaited[spec.name] = app.spec
        # Not cancelled with its caller: a version that takes over must also get into the store.
        return await asyncio.shield(self._see_through(app, mine))

    async def _see_through(self, app: App, mine: AppSpec) -> str:
        await self._until(lambda: app.spec is not mine or not app.is_deploying)
        if latest := self._awaited.get(mine.name) is mine:
            del self._awaited[mine.name]
        if app.good is not mine:
            why = app.message if latest and app.message else "it was deleted or deployed again meanwhile"
            raise DeploymentFailedError(f"the application {mine.name!r} was not deployed: {why}")
        await self._store()
        return self._front.url

    async def delete(self, name: str) -> None:
        if app := self._apps.get(name):
            app.delete()
            self._due.set()
            await self._store()
            await self._until(lambda: app.is_gone() or app.status is not ApplicationStatus.DELETING)

    async def close_front(self, grace: float) -> None:
        await self._front.close(grace)

    async def drain(self) -> None:
        """Let requests end and replicas clean up, before this actor is killed."""
        self._closing = True
        pools = [pool for app in self._apps.values() for pool in app.pools.values()]
        await self._front.close(max((pool.spec.settings.graceful_shutdown_timeout_s for pool in pools), default=0))
        await asyncio.gather(*map(self.delete, list(self._apps)))

    async def status(self) -> ServeStatus:
        return ServeStatus(self._front.url, {name: app.overview() for name, app in self._apps.items()})

    async def waits(self, name: str, seconds: float) -> list[str]:
        """What an application's replicas lack that have been starting for this long."""
        before = time.monotonic() - seconds
        return [
            f"{own} of {name!r} is still waiting for {replica.awaited()}"
            for own, pool in (self._apps[name].pools.items() if name in self._apps else ())
            for replica in pool.replicas
            if replica.state is ReplicaState.STARTING and replica.began < before
        ]

    async def require(self, name: str, deployment: str | None) -> str:
        """The name of a deployment that exists."""
        app = self._apps.get(name)
        if not app or (app.status is ApplicationStatus.DELETING and deployment in (None, app.live.ingress)):
            raise ServeError(f"no application is named {name!r}; there are {sorted(self._apps) or 'none'}")
        if (deployment := deployment or app.live.ingress) not in app.pools:
            raise ServeError(f"the application {name!r} has no deployment {deployment!r}, only {sorted(app.pools)}")
        return deployment

    async def _visit(self, invocation: Invocation) -> Visit:
        for _, ref, _ in invocation.pending:  # Before it takes a place, which what it waits for may need.
            await ref._done()
        app, deployment, _ = invocation.target
        deployment = await self.require(app, deployment)
        router = self._apps[app].pools[deployment].router
        return Visit(router, router.take() or await router.queue())

    async def call(self, invocation: Invocation) -> Outcome:
        with await self._visit(invocation) as visit:
            return await visit.actor.call.remote(visit.number, invocation)  # type: ignore[no-any-return]

    async def stream(self, invocation: Invocation) -> AsyncIterator[list[Outcome]]:
        with await self._visit(invocation) as visit:
            await visit.actor.open_stream.remote(visit.number, invocation)
            more = True
            while more:
                outcomes, more = await visit.pull()
                yield outcomes

"""Where the controller lives, and finding it. All of this runs on the loop of the caller's node.

| The node that starts Serve | The controller's namespace | It lives |
|---|---|---|
| joined a cluster | `CLUSTER` | under a manager, which a workflow brings back to it |
| is alone, but other processes must find it | `ANNOUNCED` | on that node, with its name in the store |
| is alone | the job's own | on that node, and no store is opened |
"""

from __future__ import annotations

import asyncio
import importlib
import sys
import time
from contextlib import suppress
from typing import Any

from actorflow._api.handles import ActorHandle
from actorflow._library import public as af
from actorflow._model import runtime
from actorflow._node.names import Found
from actorflow._node.node import LocalNode
from actorflow.exceptions import ActorDiedError, ActorflowError, NodeDiedError
from actorflow.serve._specs import DesiredState
from actorflow.serve.config import HTTPOptions
from actorflow.serve.exceptions import ServeError

NAME = "actorflow.serve"
CLUSTER, ANNOUNCED = f"{NAME}.cluster", f"{NAME}.script"
_REMEMBERED_FOR = 1.0
on_node = af.remote(mode="loop", max_retries=0)


def _handle(found: Found) -> Any:
    return ActorHandle(found.token, found.interface, NAME, found.namespace)


async def load(module: str) -> Any:
    """Off the loop, since aiohttp and the store each take a good part of a second to import."""
    return await asyncio.to_thread(importlib.import_module, f"actorflow.serve.{module}")


class Hosting:
    def __init__(self, node: LocalNode) -> None:
        self.node = node
        self.stopping = asyncio.Event()
        self._held: Any = None  # A controller on this node, which lives while it has a handle.
        self._seen: tuple[Any, float] = None, 0.0
        self._changing = asyncio.Lock()
        node.before_stop.insert(0, self._wind_down)

    @staticmethod
    def here() -> Hosting:
        node = runtime.current()
        assert isinstance(node, LocalNode)
        return node.part(Hosting)

    def _local(self) -> Found | None:
        spaces = (self.node.job.id, ANNOUNCED, CLUSTER)
        return next(filter(None, (self.node.names.find_here(NAME, space) for space in spaces)), None)

    async def look_up(self, *spaces: str) -> Any:
        for space in spaces:
            if found := await self.node.names.find(NAME, space):
                return _handle(found)
        return None

    async def find(self) -> Any:
        """This node's controller, else that of its store, else None."""
        if found := self._local():
            return _handle(found)
        if time.monotonic() > self._seen[1]:
            hub = await self.look_up(CLUSTER, ANNOUNCED)
            if not hub and await self.node.storage.existing():
                hub = await (await load("_persistence")).await_return(self)
            self._seen = hub, (hub and time.monotonic() + _REMEMBERED_FOR) or 0.0
        return self._seen[0]

    def forget(self) -> None:
        self._seen = None, 0.0

    async def own(self) -> Any:
        """The controller that this node may change. One that has not joined a cluster leaves others' alone."""
        self.forget()
        if found := self._local():
            return _handle(found)
        return await self.find() if self.node.settings.joined else None

    async def create(self, wanted: DesiredState, namespace: str, save: Any = None) -> Any:
        kind = (await load("_hub")).ServeController
        lifetime = "detached" if namespace == CLUSTER else None
        hub = kind.options(name=NAME, namespace=namespace, lifetime=lifetime).remote(wanted, save)
        try:
            await hub.address.remote()
        except ActorDiedError as error:
            raise error.__cause__ or error from None
        self._held = hub
        return hub

    async def start(self, http: HTTPOptions, announce: bool = False) -> Any:
        async with self._changing:
            self.forget()
            if found := self._local():
                return _handle(found)
            if self.node.settings.joined:
                return await self.look_up(CLUSTER) or await (await load("_persistence")).launch(self, http)
            # A script's workflows run under a manager, and reach its deployments from there.
            announce = announce or (self.node.settings.kind.uses_manager and "actorflow.workflow" in sys.modules)
            if not announce or await self.look_up(ANNOUNCED):
                return await self.create(DesiredState(http), self.node.job.id)
            hub = await self.create(DesiredState(http), ANNOUNCED)
            await self.node.directory.register((ANNOUNCED, NAME), True)
            return hub

    async def shut_down(self, anywhere: bool) -> bool:
        async with self._changing:
            self.forget()
            shared, found = anywhere or self.node.settings.joined, self._local()
            hub = _handle(found) if found else await self.look_up(CLUSTER, ANNOUNCED) if shared else None
            # The stored state goes first, so that nothing brings the controller back.
            stored = shared and await self.node.storage.existing() and await (await load("_persistence")).erase()
            if hub:
                with suppress(ActorDiedError, NodeDiedError):
                    await hub.drain.remote()
                    af.kill(hub)
                    await hub.live.remote()
            self._held = None
            return bool(hub or stored)

    async def _wind_down(self, grace: float) -> None:
        """HTTP requests get their time. Handles work on, for the steps that are still running."""
        self.stopping.set()
        if self._held and grace:
            with suppress(ActorflowError):
                await self._held.close_front.remote(grace)

    async def stop(self, grace: float) -> None:
        """Replicas are about to end with the node's other actors, and are not to be replaced."""
        if self._held:
            with suppress(ActorflowError):
                await self._held.stop_planning.remote()


async def require_hub() -> Any:
    if hub := await Hosting.here().find():
        return hub
    if await Hosting.here().node.storage.existing() and (why := await (await load("_persistence")).why_absent()):
        raise ServeError(why)
    raise ServeError("Serve is not running on this node or on its store; start an application with serve.run")

"""What a node takes up unasked: the runs, schedules and durable actors whose code its process has."""

from __future__ import annotations

import asyncio
import sys
from contextlib import suppress
from typing import Any

from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.connection import POLL
from actorflow.exceptions import StoreError


def _defined(module: str) -> list[Any]:
    """Nothing is defined with a module that was never imported, and importing it here would cost every program."""
    return list(getattr(sys.modules.get(module), "defined", {}).values())


class _Adoption:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._runs = self._actors = False

    async def attempt(self) -> None:
        node, url = self._node, self._node.settings.storage
        workflows, classes = _defined("actorflow.workflow._programs"), _defined("actorflow._durable.classes")
        wants_runs = not self._runs and "actorflow.workflow" in sys.modules
        if not (wants_runs or (classes and not self._actors)):
            return
        # A database that the application uses too is made ready now, before its own transactions can be in the way.
        shared = bool(workflows) and location.is_shared(url)
        scheduled = node.settings.kind.adopts_work and any(workflow._schedule for workflow in workflows)
        if not await node.storage.existing(create=shared or scheduled) or not node.settings.kind.adopts_work:
            return
        from actorflow.workflow._bridge import load_part

        if wants_runs:
            await (await load_part(node, "actorflow.workflow._engine.cron_scheduler", "CronScheduler")).start()
            self._runs = True
        if classes:
            await (await load_part(node, "actorflow._durable.activations", "ActivationTable")).ready()
            self._actors = True

    async def keep_trying(self) -> None:
        """Another process may make the store, and this one may import more code."""
        while not (self._runs and self._actors):
            await asyncio.sleep(POLL)
            with suppress(StoreError):
                await self.attempt()


async def take_up_work(node: LocalNode) -> None:
    adoption = _Adoption(node)
    await adoption.attempt()
    if node.settings.kind.adopts_work:
        task = node.spawn(adoption.keep_trying())

        async def stop(grace: float) -> None:
            task.cancel()

        node.before_stop.insert(0, stop)

"""What a node that adopts work does unasked: take up runs, and start the scheduled ones."""

from __future__ import annotations

import asyncio
from contextlib import closing, suppress
from typing import Any

from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.queries import schedules
from actorflow._store.records import Topic
from actorflow.exceptions import StoreError
from actorflow.workflow import _programs
from actorflow.workflow._engine.runs import Runs


class CronScheduler:
    def __init__(self, node: LocalNode) -> None:
        self._node, self._runs = node, node.part(Runs)
        self.next_due: dict[Any, float] = {}  # By schedule and workflow name.
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._runs.engine.serve(None)
        await self.fire_due()
        self._tasks.append(self._node.spawn(self._keep_schedules()))

    async def fire_due(self) -> None:
        store = await self._runs.access.open()
        for workflow in list(_programs.defined.values()):
            key = workflow._schedule, workflow.name
            if workflow._schedule and store.now() >= self.next_due.get(key, 0):
                self.next_due[key] = await self._fire(workflow)

    async def _fire(self, workflow: Any) -> float:
        """Start the latest due run, if there is one and the one before it has ended. Gives the time to look again."""
        store, schedule = await self._runs.access.open(), workflow._schedule
        last_due = await store.write(schedules.register, workflow.name, *schedule)
        now = store.now()
        if due := schedule.latest(last_due, now):
            request = workflow.options(workflow_id=f"{workflow.name}@{due.isoformat()}")._request((due,), {})
            run, _ = await self._runs.new_run(request)
            if not await store.write(schedules.fire, run._replace(owner=None), due.timestamp()):
                return now + POLL
        return float(schedule.next_after(now))

    async def _keep_schedules(self) -> None:
        store = await self._runs.access.open()
        with closing(self._runs.access.subscribe(Topic(0))) as subscription:
            while True:
                await subscription.wait(min(self.next_due.values(), default=float("inf")) - store.now() + 0.001)
                self.next_due = {key: at for key, at in self.next_due.items() if at > store.now()}
                with suppress(StoreError):
                    await self.fire_due()

    async def stop(self, grace: float) -> None:
        for task in self._tasks:
            task.cancel()

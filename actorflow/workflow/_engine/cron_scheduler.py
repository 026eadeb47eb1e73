"""Starting the runs of cron workflows when they are due."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from contextlib import closing

from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.driver.store import Store
from actorflow._store.queries import schedules
from actorflow._store.records import Topic
from actorflow._system.tasks import back_off
from actorflow.exceptions import StoreError
from actorflow.workflow import _registry
from actorflow.workflow._engine.runs import Runs
from actorflow.workflow._registry import WorkflowDefinition
from actorflow.workflow._requests import request_for_workflow
from actorflow.workflow._schedule import Schedule

_LONGEST_RETRY = 30.0
_Key = tuple[Schedule, str]  # With the name of its workflow.
log = logging.getLogger("actorflow")


class CronScheduler:
    """Fires the schedules of the workflows that this process defines. The store lets one node fire each due time."""

    def __init__(self, node: LocalNode) -> None:
        self._node, self._runs = node, node.part(Runs)
        self.next_due: dict[_Key, float] = {}
        self._failures: Counter[_Key] = Counter()  # In a row.
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Fire what is due now, and go on firing in the background."""
        await self.fire_due()
        self._task = self._task or self._node.tasks.supervise("firing schedules", self._keep_firing)

    async def fire_due(self) -> None:
        """Fire each schedule that is due. One that cannot fire is tried again later, and holds up no other."""
        store = await self._node.storage.open()
        for workflow in list(_registry.defined.values()):
            if not workflow._schedule or store.now() < self.next_due.get(key := (workflow._schedule, workflow.name), 0):
                continue
            try:
                self.next_due[key] = await self._fire(store, workflow, workflow._schedule)
            except StoreError:  # The store has logged its own trouble.
                self.next_due[key] = store.now() + POLL
            except Exception as error:
                self._failures[key] += 1
                if self._failures[key] == 1:
                    log.error("the schedule of %s cannot fire, and is being retried", workflow.name, exc_info=error)
                self.next_due[key] = store.now() + back_off(POLL / 2, _LONGEST_RETRY, self._failures[key])
            else:
                del self._failures[key]

    async def _fire(self, store: Store, workflow: WorkflowDefinition, schedule: Schedule) -> float:
        """Start the latest due run, if there is one and the one before it has ended. Gives the time to look again."""
        last_due = await store.write(schedules.register, workflow.name, schedule.cron, schedule.timezone)
        now = store.now()
        if due := schedule.latest(last_due, now):
            request = request_for_workflow(workflow, (due,), {}).with_id(f"{workflow.name}@{due.isoformat()}")
            run = (await self._runs.prepare(request)).run
            if not await store.write(schedules.fire, run._replace(owner=None), due.timestamp()):
                return now + POLL
        return schedule.next_after(now)

    async def _keep_firing(self) -> None:
        store = await self._node.storage.open()
        with closing(self._node.storage.subscribe(Topic(0))) as subscription:
            while True:
                await subscription.wait(min(self.next_due.values(), default=float("inf")) - store.now() + 0.001)
                self.next_due = {key: at for key, at in self.next_due.items() if at > store.now()}
                await self.fire_due()

    async def stop(self, grace: float) -> None:
        if self._task:
            self._task.cancel()

"""Starting the runs of cron workflows when they are due."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from contextlib import closing, suppress

from actorflow._cluster.membership import NodeMembership
from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.driver.store import Store
from actorflow._store.queries import schedules
from actorflow._store.records import APP_ROUTE, Topic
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
        self._membership = node.part(NodeMembership)
        self._warnings: set[str] = set()
        node.before_stop.append(self.stop)  # Or it would start runs that this node no longer takes.

    async def start(self) -> None:
        """Fire what is due now, and go on firing in the background."""
        await self.fire_due()
        if not self._task:
            self._task = self._node.tasks.supervise("firing schedules", self._keep_firing)
            self._membership.on_change.append(self._check_names)

    def _check_names(self) -> None:
        """Report a schedule whose name another application uses too. The store keeps one schedule for each name."""
        own = {workflow.name: workflow._home for workflow in list(_registry.defined.values()) if workflow._schedule}
        if own:
            self._membership.amend(schedules=own)
        for node in self._membership.live:
            for name, route in node.details.get("schedules", {}).items():
                if own.get(name, route) != route:
                    both = " and ".join(sorted(each.removeprefix(APP_ROUTE) for each in (own[name], route)))
                    self._warn(
                        f"the cron workflows {both} share the schedule {name}, so each misses runs; give one another "
                        "name with @workflow.define(name=...)"
                    )

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.error("%s", text)

    async def fire_due(self) -> None:
        """Fire each schedule that is due. One that cannot fire is tried again later, and holds up no other."""
        store = await self._node.storage.open()
        self._check_names()
        with suppress(StoreError):
            await self._membership.publish()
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
            if previous := await store.write(schedules.fire, run._replace(owner=None), due.timestamp()):
                if previous.status in ("RESUMABLE", "BLOCKED"):
                    self._warn(
                        f"the schedule of {workflow.name} is held up by its run {previous.id!r}, which is "
                        f"{previous.status}; resume or cancel that"
                    )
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

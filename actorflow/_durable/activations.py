"""A node's durable actors: loading them for calls made here or found in the inbox, and dropping the idle ones."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from actorflow._durable import classes
from actorflow._durable.classes import DurableClass
from actorflow._durable.inbox import Inbox, visit_of
from actorflow._durable.invocations import TIMEOUT, Desk, Visit
from actorflow._durable.resident import Resident
from actorflow._format.naming import is_script
from actorflow._manager.membership import Membership
from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.driver.store import Store
from actorflow._store.queries import actors
from actorflow._store.records import Topic, waits_for_store
from actorflow.exceptions import StoreError

IDLE_LIFE = 10.0
# A manager's node has the code of one run of a script, and must not be in the way of the next run's.
IDLE_LIFE_UNDER_MANAGER = 0.1
MAX_IDLE = 5000
_TIDY_PERIOD = 600.0
log = logging.getLogger("actorflow")


class ActivationTable:
    store: Store
    inbox: Inbox

    def __init__(self, node: LocalNode) -> None:
        # The desk comes first and so stops last, when it is known which calls were stored.
        self.node, self.desk, self._member = node, node.part(Desk), node.part(Membership)
        self.stopping = False
        self.next_due: float | None = None
        self.residents: dict[tuple[str, str], Resident] = {}
        self.in_hand: set[int] = set()  # The inbox's calls that have been given to a resident.
        self.resting: dict[Resident, float] = {}  # Since when, longest first.
        self._classes: dict[str, DurableClass[Any]] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._dropping: asyncio.TimerHandle | None = None
        self._member.on_replaced.append(self._disown)

    async def ready(self) -> Store:
        if not self._sweeping:
            token = waits_for_store.set(True)  # Each call has its own timeout.
            try:
                self.store = await self._member.join()
            finally:
                waits_for_store.reset(token)
        if not self._sweeping:
            self.inbox = Inbox(self.node, self.store, self.desk)
            self._sweeping, self.desk.keeper = self.node.spawn(self._sweep()), self
        return self.store

    def is_busy(self) -> bool:
        return bool(self.residents or self.next_due or self.desk.deadlines)

    def work(self) -> Iterator[tuple[object, str]]:
        """The calls that do not merely wait for their time."""
        visits = [line[0] for line in self.desk.lines.values()]
        visits += filter(None, (resident.next_up() for resident in self.residents.values()))
        return ((visit, str(visit)) for visit in (*visits, *self.inbox.work()))

    def known(self) -> dict[str, DurableClass[Any]]:
        settings = self.node.settings
        return (
            {}
            if settings.kind.only_starts
            else {**(classes.defined if settings.kind.adopts_work else {}), **self._classes}
        )

    def take(self, visit: Visit) -> None:
        cls = visit.cls
        if (known := self._classes.get(cls.name)) is not cls:
            scripted = known and (is_script(known._address[0]) or is_script(cls._address[0]))
            if known and known._address != cls._address and not scripted:
                both = " and ".join(".".join(item._address) for item in (known, cls))
                clash = TypeError(f"{both} would share their state; give one of them @af.durable(name=...)")
                return self.desk.fail(visit, clash)
            self._classes[cls.name] = cls
        if visit.maker and not visit.call.settled and (failure := visit.maker.admit(visit)):
            self.node.loop.call_soon(self.desk.answer, visit, failure)  # After the calls made beside it, as at first.
            return None
        if visit.terms.delay is None:
            return self._resident(cls.name, visit.key).take(visit)
        return self.inbox.post(visit)

    def _resident(self, kind: str, key: str) -> Resident:
        if resident := self.residents.get((kind, key)):
            self.resting.pop(resident, None)
        else:
            resident = self.residents[kind, key] = Resident(self, kind, key)
        return resident

    def rested(self, resident: Resident) -> None:
        self.resting[resident] = time.monotonic()
        if len(self.resting) > MAX_IDLE:
            self._drop(next(iter(self.resting)))
        if not self._dropping:
            self._drop_idle()

    def _drop_idle(self) -> None:
        settings, now = self.node.settings, time.monotonic()
        life = IDLE_LIFE_UNDER_MANAGER if settings.manager and not settings.kind.adopts_work else IDLE_LIFE
        while self.resting and now - self.resting[oldest := next(iter(self.resting))] > life:
            self._drop(oldest)
        going_on = self.resting and not self.stopping
        self._dropping = self.node.loop.call_later(min(life, POLL), self._drop_idle) if going_on else None

    def _drop(self, resident: Resident) -> None:
        del self.resting[resident], self.residents[resident.kind, resident.key]
        resident.close()
        if resident.epoch is not None:
            self.store.send(actors.release, (resident.kind, resident.key, resident.epoch))

    def _disown(self) -> None:
        for resident in list(self.resting):
            self._drop(resident)

    async def _sweep(self) -> None:
        tidy_at = 0.0
        with closing(self._member.access.subscribe(Topic.CALLS)) as subscription:
            while True:
                if (now := time.monotonic()) > tidy_at:
                    tidy_at = now + _TIDY_PERIOD
                    self.store.send(actors.drop_expired, ())
                    self.store.fetch(actors.overdue, (TIMEOUT,), self._warn_of)
                with suppress(StoreError):
                    if await self._take_due() == actors.DUE_AT_ONCE and len(self.in_hand) < MAX_IDLE:
                        subscription.wake()
                await subscription.wait(POLL if self.next_due is None else self.next_due - self.store.now())

    def _warn_of(self, overdue: dict[str, int] | Exception) -> None:
        for kind in () if isinstance(overdue, Exception) else overdue.keys() - self.known():
            log.warning("stored calls wait for a node that has the durable class %s; none has taken them up", kind)

    async def _take_due(self) -> int:
        if not (known := self.known()):
            return 0
        waiting, self.next_due = await self.store.read(actors.due, list(known), self.node.node_id, list(self.in_hand))
        for found in waiting:
            if found.id not in self.in_hand:
                self.in_hand.add(found.id)
                self._resident(found.kind, found.key).take(visit_of(known[found.kind], found))
        return len(waiting)

    async def stop(self, grace: float) -> None:
        """Let the calls in hand finish. The actors are handed back when the node leaves the store."""
        if not self._sweeping:
            return
        self.stopping, deadline = True, time.monotonic() + max(grace, 1)
        self._sweeping.cancel()
        if self._dropping:
            self._dropping.cancel()
        while (self.desk.lines or len(self.residents) > len(self.resting)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.desk.keeper = None
        self.inbox.stop()
        for resident in self.residents.values():
            resident.close()

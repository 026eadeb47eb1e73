"""A node's durable actors: serving those that it has, and calling the others through the store."""

from __future__ import annotations

import asyncio
import functools
import os
import time
from contextlib import closing, suppress
from typing import Any

from actorflow._cluster.access import POLL
from actorflow._cluster.member import Member
from actorflow._core.node import LocalNode
from actorflow._core.objects import NONE, unpack
from actorflow._durable import classes
from actorflow._durable.classes import DurableClass, Envelope
from actorflow._durable.resident import Resident, Visit, failure
from actorflow._store import actors
from actorflow._store.actors import Reply
from actorflow._store.records import Topic
from actorflow._store.store import Store
from actorflow._wire.naming import is_script
from actorflow.exceptions import NodeDiedError, StoreError, TaskTimeoutError
from actorflow.workflow._stored import encode

IDLE_LIFE = 10.0
MAX_IDLE = 5000
_TIDY_PERIOD = 600.0


class Keeper:
    store: Store

    def __init__(self, node: LocalNode) -> None:
        self.node, self._member = node, node.part(Member)
        self.stopping = False
        self.sweeps = 0
        self.next_due: float | None = None
        self.residents: dict[tuple[str, str], Resident] = {}
        self._resting: dict[Resident, None] = {}  # Longest first.
        self._classes: dict[str, DurableClass[Any]] = {}
        self._awaited: dict[int, list[Visit]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._member.on_replaced.append(self._disown)

    async def ready(self) -> Store:
        self.store = await self._member.join()
        if not self._tasks:
            self._replies = self._member.access.pulse(Topic.REPLIES)
            self._tasks = [self.node.spawn(self._sweep()), self.node.spawn(self._collect_replies())]
        return self.store

    def is_busy(self) -> bool:
        return bool(self.residents or self.next_due)

    async def call(
        self, cls: DurableClass[Any], method: str, envelope: Envelope, args: Any, kwargs: Any, in_step: bool
    ) -> Any:
        if (known := self._classes.get(cls.name)) is not cls:
            if (
                known
                and known._address != cls._address
                and not any(map(is_script, (known._address[0], cls._address[0])))
            ):
                both = " and ".join(".".join(item._address) for item in (known, cls))
                raise TypeError(f"{both} would share their state; give one of them @af.durable(name=...)")
            self._classes[cls.name] = cls
        visit = Visit(method, envelope, args, kwargs, future := self.node.loop.create_future())
        if self.stopping:
            raise NodeDiedError("the node is stopping")
        if envelope.delay:
            await self.ready()
            self.post(cls, visit)
        else:
            self._resident(cls, envelope.key).take(visit)
        # A step waits as long as it takes, so that its run never records a failure for a call that still takes effect.
        timer = (
            None
            if in_step
            else self.node.loop.call_later(envelope.delay + envelope.timeout + 0.05, self._time_out, cls, visit)
        )
        try:
            reply = await future
        finally:
            if timer:
                timer.cancel()
        if reply.failed:
            raise unpack(reply.payload)
        return unpack(reply.payload)

    def _time_out(self, cls: DurableClass[Any], visit: Visit) -> None:
        label, trouble = (
            f"{cls.name}({visit.envelope.key!r}).{visit.method}",
            getattr(self._member.access.store, "trouble", None),
        )
        why = trouble or "it is busy, it is part of a circle of calls, or no node has its class"
        late = f"{label} did not answer within {visit.envelope.timeout:g} s, and may still take effect: {why}"
        visit.answer(failure(TaskTimeoutError(late)))

    def _resident(self, cls: DurableClass[Any], key: str) -> Resident:
        if not (resident := self.residents.get((cls.name, key))):
            resident = self.residents[cls.name, key] = Resident(self, cls, key)
        elif resident.cls is not cls and not resident.task:  # The class was defined again, as in a notebook.
            resident.cls, resident.instance = cls, None
        self._resting.pop(resident, None)
        return resident

    def rested(self, resident: Resident) -> None:
        self._resting[resident] = None
        if len(self._resting) > MAX_IDLE:
            self._drop(next(iter(self._resting)))

    def _drop(self, resident: Resident) -> None:
        del self._resting[resident], self.residents[resident.cls.name, resident.key]
        if resident.epoch is not None:
            self.store.send(actors.release, (resident.cls.name, resident.key, resident.epoch))

    def _disown(self) -> None:
        for resident in list(self._resting):
            self._drop(resident)

    def post(self, cls: DurableClass[Any], visit: Visit) -> None:
        """Put a call in the store's inbox, and wait there for its reply."""
        envelope = visit.envelope
        try:
            contents = (visit.method, envelope._replace(stored=None), visit.args, visit.kwargs)
            request = encode(contents, f"an argument of {cls.name}.{visit.method}")
        except Exception as error:
            return visit.answer(failure(error))
        call_key = envelope.call_key or actors.MADE_UP + os.urandom(12).hex()
        posting = (cls.name, envelope.key, call_key, request, envelope.delay)
        self.store.send(actors.post, posting, functools.partial(self._posted, visit))
        return None

    def _posted(self, visit: Visit, outcome: int | Exception) -> None:
        if isinstance(outcome, Exception):
            return visit.answer(failure(outcome))
        if visit.envelope.stored:
            visit.envelope.stored._settle(NONE)
        self._awaited.setdefault(outcome, []).append(visit)
        return self._replies.ring()

    async def _collect_replies(self) -> None:
        with closing(self._replies) as pulse:
            while True:
                await pulse.wait()
                began = time.monotonic()
                self._awaited = {id: visits for id, visits in self._awaited.items() if _any_waits(visits)}
                with suppress(StoreError):
                    self._deliver(await self.store.read(actors.replies, list(self._awaited)) if self._awaited else {})
                if len(self._awaited) > 200:
                    await asyncio.sleep(min(2 * (time.monotonic() - began), 1))

    def _deliver(self, replies: dict[int, Reply]) -> None:
        for number, reply in replies.items():
            for visit in self._awaited.pop(number, ()):
                visit.answer(reply)
        if replies:
            self.store.send(actors.drop_replies, (list(replies),))

    async def _sweep(self) -> None:
        tidy_at = time.monotonic() + _TIDY_PERIOD
        with closing(self._member.access.pulse(Topic.CALLS)) as pulse:
            while True:
                while self._resting and time.monotonic() - (oldest := next(iter(self._resting))).used_at > IDLE_LIFE:
                    self._drop(oldest)
                if time.monotonic() > tidy_at:
                    tidy_at += _TIDY_PERIOD
                    self.store.send(actors.drop_unread_replies, ())
                with suppress(StoreError):
                    await self._take_due()
                self.sweeps += 1
                await pulse.wait(POLL if self.next_due is None else self.next_due - self.store.now())

    def known(self) -> dict[str, DurableClass[Any]]:
        settings = self.node.settings
        return {} if settings.client else {**(classes.defined if settings.adopt else {}), **self._classes}

    def work(self) -> list[tuple[object, str]]:
        return [(item.task, f"{kind}({key!r})") for (kind, key), item in self.residents.items() if item.task]

    async def _take_due(self) -> None:
        if known := self.known():
            waiting, self.next_due = await self.store.read(actors.due, list(known), self.node.node_id)
            for found in waiting:
                self._resident(known[found.kind], found.key).take(Visit.of(found))

    async def stop(self, grace: float) -> None:
        """Let the calls in hand finish. The actors are handed back when the node leaves the store."""
        deadline = time.monotonic() + max(grace, 1)
        while any(resident.task for resident in self.residents.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.stopping = True
        for task in (*self._tasks, *(resident.task for resident in self.residents.values() if resident.task)):
            task.cancel()


def _any_waits(visits: list[Visit]) -> bool:
    return any(visit.future and not visit.future.done() for visit in visits)

"""Calls that go through the store: to an actor that another node has, or for later."""

from __future__ import annotations

import asyncio
import functools
import heapq
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from actorflow._cluster.access import POLL, Access
from actorflow._core.calls import Call
from actorflow._core.objects import NONE, Failure, ObjectRef, Outcome
from actorflow._durable.visits import Desk, Terms, Visit
from actorflow._store import actors
from actorflow._store.actors import Posted, Posting, Reply, Waiting
from actorflow._store.records import MADE_UP_KEY, Topic, new_key
from actorflow._store.store import Store
from actorflow.exceptions import NodeDiedError, StoreError
from actorflow.workflow._stored import as_payload, decode, encode, freeze, stored_error

if TYPE_CHECKING:
    from actorflow._durable.classes import DurableClass


def visit_of(cls: DurableClass[Any], found: Waiting) -> Visit:
    method, delay, timeout, chain, args = decode(found.request)
    call = Call(cls._plan(method)[0], as_payload(args), ObjectRef())
    visit = Visit(cls, found.key, method, Terms(found.call_key, delay, timeout), call)
    visit.found, visit.row, visit.tries, visit.chain = True, found.id, found.tries, chain
    return visit


def reply_of(outcome: Outcome) -> Reply:
    if isinstance(outcome, Failure):
        return Reply(1, stored_error(Failure(outcome.payload, outcome.kind, None))[1])
    return Reply(0, freeze(outcome, "the result of a durable actor's method"))


class Inbox:
    def __init__(self, access: Access, store: Store, desk: Desk) -> None:
        self._store, self._desk = store, desk
        self._pulse = access.pulse(Topic.REPLIES)
        self._awaited: dict[int, list[Visit]] = {}
        self._later: list[tuple[float, int, Visit]] = []  # A heap of those that are not due yet.
        self._last_at = 0.0
        self._collecting = access.node.spawn(self._collect())

    def now(self) -> float:
        """Calls are served in the order of their times, so these must not follow the clock when it is set back."""
        self._last_at = max(self._last_at, self._store.now())
        return self._last_at

    def posting(self, visit: Visit) -> Posting:
        terms, what = visit.terms, visit.call.plan.an_argument
        request = encode((visit.method, terms.delay, terms.timeout, visit.waiting(), freeze(visit.args, what)), what)
        call_key = terms.call_key or MADE_UP_KEY + os.urandom(12).hex()
        visit.sent, visit.args, visit.call.args, visit.outer = True, b"", b"", None
        return Posting(new_key(), visit.cls.name, visit.key, call_key, request, self.now() + (terms.delay or 0))

    def post(self, visit: Visit) -> None:
        operation = actors.post_step if visit.owner else actors.post
        self._store.send(operation, (self.posting(visit), *visit.owner), functools.partial(self.posted, visit))

    def posted(self, visit: Visit, outcome: Posted | Exception) -> None:
        if isinstance(outcome, Exception):
            return self._desk.fail(visit, outcome)
        visit.row = outcome.id
        if visit.stored:
            visit.stored._settle(NONE)
        if visit.terms.delay is None:
            self._awaited.setdefault(outcome.id, []).append(visit)
        else:
            self._desk.deadlines.pop(visit, None)
            heapq.heappush(self._later, (outcome.due_at or 0, id(visit), visit))
            visit.call.on_stopped = functools.partial(self._store.send, actors.withdraw, (outcome.id,))
            if visit.call.settled:
                visit.call.on_stopped()
        return self._pulse.ring() if (outcome.due_at or 0) <= self._store.now() + POLL else None

    def work(self) -> Iterator[Visit]:
        yield from (visit for visits in self._awaited.values() for visit in visits)
        yield from (visit for due_at, _, visit in self._later[:1] if due_at <= self._store.now())

    async def _collect(self) -> None:
        with closing(self._pulse):
            while True:
                await self._pulse.wait(self._later[0][0] - self._store.now() if self._later else POLL)
                began = time.monotonic()
                self._note_due()
                if self._awaited:
                    with suppress(StoreError):
                        self._deliver(await self._store.read(actors.replies, list(self._awaited)))
                if len(self._awaited) > 200:  # Looking at many must leave most of the time to the work itself.
                    await asyncio.sleep(min(2 * (time.monotonic() - began), 1))

    def _note_due(self) -> None:
        while self._later and self._later[0][0] <= self._store.now():
            visit = heapq.heappop(self._later)[2]
            self._awaited.setdefault(visit.row, []).append(visit)
            if not visit.call.settled:
                self._desk.watch(visit, float("inf") if visit.terms.is_step else visit.terms.timeout)
        for row in [row for row, visits in self._awaited.items() if all(visit.call.settled for visit in visits)]:
            for visit in self._awaited.pop(row):
                self._desk.deadlines.pop(visit, None)

    def _deliver(self, replies: dict[int, Reply]) -> None:
        for row, (failed, stored) in replies.items():
            payload = as_payload(stored)
            for visit in self._awaited.pop(row, ()):
                # A delayed call's error is logged where it ran.
                label = str(visit) if visit.terms.delay is None else None
                self._desk.answer(visit, Failure(payload, Failure.FINAL, label) if failed else payload)
        if replies:
            self._store.send(actors.drop_replies, (list(replies),))

    def stop(self) -> None:
        self._collecting.cancel()
        stopped = Failure.of(NodeDiedError("this node stopped while it waited for a delayed call, which stays stored"))
        for _, _, visit in self._later:
            self._desk.answer(visit, stopped)

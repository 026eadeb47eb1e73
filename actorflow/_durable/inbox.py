"""Calls that go through the store: to an actor that another node has, or for later."""

from __future__ import annotations

import asyncio
import functools
import heapq
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from actorflow._durable import requests
from actorflow._durable.invocations import CallOptions, Desk, Visit
from actorflow._durable.requests import Request
from actorflow._model.calls import Call
from actorflow._model.objects import NONE, Failure, ObjectRef, Outcome
from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.driver.store import Store
from actorflow._store.queries import actors
from actorflow._store.queries.actors import Address, Posted, Posting, Reply, Waiting
from actorflow._store.records import GIVEN_KEY, MADE_UP_KEY, Topic, new_key
from actorflow.exceptions import NodeDiedError, StoreError, TaskCancelledError
from actorflow.workflow._stored import as_payload, freeze, stored_error

if TYPE_CHECKING:
    from actorflow._durable.classes import DurableClass

log = logging.getLogger("actorflow")


def visit_of(cls: DurableClass[Any], found: Waiting) -> Visit:
    request = requests.read_request(found.request, found.call_key)
    call = Call(cls._plan(request.method)[0], as_payload(request.args), ObjectRef())
    visit = Visit(cls, found.key, request.method, CallOptions(found.call_key, request.delay, request.timeout), call)
    visit.found, visit.row, visit.tries, visit.chain = True, found.id, found.tries, request.chain
    visit.origin, visit.is_of_step = request.origin, request.maker is not None
    return visit


def reply_of(outcome: Outcome) -> Reply:
    if isinstance(outcome, Failure):
        return Reply(1, stored_error(Failure(outcome.payload, outcome.kind, None))[1])
    return Reply(0, freeze(outcome, "the result of a durable actor's method"))


class Inbox:
    def __init__(self, node: LocalNode, store: Store, desk: Desk) -> None:
        self._node, self._store, self._desk = node, store, desk
        self._subscription = node.storage.subscribe(Topic.REPLIES)
        self._awaited: dict[int, list[Visit]] = {}
        self._later: list[tuple[float, int, Visit]] = []  # A heap of those that are not due yet.
        self._withdrawing: dict[Address, ObjectRef[None]] = {}  # Each is done once its withdrawal is on disk.
        self._last_at = 0.0
        self._collecting = node.spawn(self._collect())

    def now(self) -> float:
        """Calls are served in the order of their times, so these must not follow the clock when it is set back."""
        self._last_at = max(self._last_at, self._store.now())
        return self._last_at

    def _prepare(self, visit: Visit, due_at: float | None = None) -> tuple[Posting, Request]:
        terms, args = visit.terms, freeze(visit.args, visit.call.spec.an_argument)
        request = Request(visit.method, terms.delay, terms.timeout, visit.waiting(), args, visit.origin)
        call_key = terms.call_key or MADE_UP_KEY + os.urandom(12).hex()
        visit.sent, visit.outer = True, None
        if not (visit.step and terms.delay is not None):  # That may have to be posted again.
            visit.args = visit.call.args = b""
        due_at = due_at or self.now() + (terms.delay or 0)
        posting = Posting(new_key(), visit.cls.name, visit.key, call_key, b"", due_at)
        # A step is also stopped when its run leaves this node, and its call must outlive that.
        if terms.delay is not None and not visit.step:
            visit.call.on_stopped = functools.partial(self._withdraw, visit, posting.address())
        return posting, request

    def posting(self, visit: Visit) -> Posting:
        posting, request = self._prepare(visit)
        return posting._replace(request=request.encoded())

    def post(self, visit: Visit, due_at: float | None = None) -> None:
        """Put a call in the inbox, unless it has been cancelled."""
        if (visit.terms.call_key or "").startswith(GIVEN_KEY):
            self._node.catch_up()  # An `af.cancel` that came before it may free its key.
        if visit.call.settled:
            return self._desk.answer(visit, NONE)
        posted = functools.partial(self.posted, visit)
        if visit.step:
            self._store.send(requests.post_step, (*self._prepare(visit, due_at), *visit.step), posted)
        else:
            self._store.send(requests.post if visit.terms.call_key else actors.post, (self.posting(visit),), posted)
        return None

    def _withdraw(self, visit: Visit, address: Address) -> None:
        """Remove a cancelled call. The write is sent at once, and so precedes that of any later call with its key."""
        done = self._withdrawing[address] = ObjectRef()

        def written(outcome: object) -> None:
            if self._withdrawing.get(address) is done:
                del self._withdrawing[address]
            if isinstance(outcome, Exception):
                log.error("%s was cancelled, but stays stored: %s", visit, outcome)
            done._settle(NONE)

        if visit.row:
            self._store.send(actors.withdraw, (visit.row,), written)
        else:  # Its posting is on its way, and may turn out to share the row of another call.
            self._store.send(requests.withdraw_by_key, (address,), written)

    async def await_withdrawals(self, visits: Sequence[Visit]) -> None:
        """Wait until the keys of these calls are free of cancelled ones. An actor's commit overtakes other writes."""
        self._node.catch_up()
        for visit in visits:
            while done := self._withdrawing.get(Address(visit.cls.name, visit.key, visit.terms.call_key or "")):
                await done._done()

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
        return self._subscription.wake() if (outcome.due_at or 0) <= self._store.now() + POLL else None

    def work(self) -> Iterator[Visit]:
        yield from (visit for visits in self._awaited.values() for visit in visits)
        yield from (visit for due_at, _, visit in self._later[:1] if due_at <= self._store.now())

    async def _collect(self) -> None:
        with closing(self._subscription):
            while True:
                await self._subscription.wait(self._later[0][0] - self._store.now() if self._later else POLL)
                began = time.monotonic()
                self._note_due()
                if self._awaited:
                    with suppress(StoreError):
                        self._deliver(await self._store.read(actors.replies, list(self._awaited)))
                        await self._note_withdrawn()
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

    async def _note_withdrawn(self) -> None:
        """See to the delayed calls that were withdrawn, or postponed until their steps post them again."""
        delayed = [row for row, visits in self._awaited.items() if any(v.terms.delay is not None for v in visits)]
        times = await self._store.read(actors.due_times, delayed) if delayed else {}
        for row in delayed:
            if row in times and (times[row] or 0) <= self._store.now():
                continue
            for visit in self._awaited.pop(row, ()):
                if visit.step and visit.terms.delay is not None and not visit.call.settled:
                    self.post(visit, self.now())  # The store refuses it unless its run really goes on here.
                elif row in times:
                    self._awaited.setdefault(row, []).append(visit)
                else:
                    self._desk.answer(visit, Failure.of(TaskCancelledError(f"{visit} was withdrawn")))

    def stop(self) -> None:
        self._collecting.cancel()
        stopped = Failure.of(NodeDiedError("this node stopped while it waited for a delayed call, which stays stored"))
        for _, _, visit in self._later:
            self._desk.answer(visit, stopped)

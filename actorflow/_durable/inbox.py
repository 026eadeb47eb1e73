"""Sending calls through the store, to an actor that another node has or for later, and collecting their replies."""

from __future__ import annotations

import asyncio
import functools
import heapq
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from actorflow._durable import stored_calls
from actorflow._durable.invocations import CallOptions, Invocation
from actorflow._durable.pending import PendingCalls
from actorflow._durable.registry import ActorType
from actorflow._durable.stored_calls import StoredCall
from actorflow._model.call_state import Call
from actorflow._model.objects import NONE, Failure, ObjectRef, Outcome
from actorflow._node.node import LocalNode
from actorflow._store.connection import POLL
from actorflow._store.driver.store import Store
from actorflow._store.queries import actors
from actorflow._store.queries.actors import Address, Posted, Posting, Reply, Waiting
from actorflow._store.records import GIVEN_KEY, MADE_UP_KEY, Topic, new_key
from actorflow.exceptions import NodeDiedError, StoreError, TaskCancelledError
from actorflow.workflow._stored import as_payload, freeze, stored_error

_MANY_AWAITED = 200
log = logging.getLogger("actorflow")


def invocation_of(cls: ActorType, row: Waiting) -> Invocation:
    """The call in a row of the inbox."""
    stored = stored_calls.read_stored_call(row.request, row.call_key)
    call = Call(cls._spec_of(stored.method), as_payload(stored.args), ObjectRef())
    invocation = Invocation(cls, row.key, stored.method, CallOptions(row.call_key, stored.delay, stored.timeout), call)
    invocation.from_inbox = True
    invocation.row = row.id
    invocation.tries = row.tries
    invocation.remote_waiters = stored.waiters
    invocation.outer_call = stored.outer_call
    invocation.delayed_by_step = stored.step is not None
    return invocation


def reply_of(outcome: Outcome) -> Reply:
    """An outcome as the store keeps it."""
    if isinstance(outcome, Failure):
        _, stored = stored_error(Failure(outcome.payload, outcome.kind, None))
        return Reply(1, stored)
    return Reply(0, freeze(outcome, "the result of a durable actor's method"))


class _Scheduled(NamedTuple):
    due_at: float
    tie_breaker: int
    invocation: Invocation


class Inbox:
    """The sending side of the store's inbox. `ActivationTable` is the receiving side."""

    def __init__(self, node: LocalNode, store: Store, pending: PendingCalls) -> None:
        self._node = node
        self._store = store
        self._pending = pending
        self._subscription = node.storage.subscribe(Topic.REPLIES)
        self._awaited: dict[int, list[Invocation]] = {}  # The due calls, by row. Calls with one key share a row.
        self._not_due: list[_Scheduled] = []  # A heap.
        self._withdrawals: dict[Address, ObjectRef[None]] = {}  # Each is done once it is on disk.
        self._last_at = 0.0
        self._collecting = node.tasks.supervise("collecting durable actors' replies", self._collect_replies)

    def now(self) -> float:
        """The store's time, but never earlier than before, since calls are served in the order of their times."""
        self._last_at = max(self._last_at, self._store.now())
        return self._last_at

    def _prepare(self, invocation: Invocation, due_at: float | None = None) -> tuple[Posting, StoredCall]:
        """Give a call over to the store. Returns its row and, apart, the request that is to be encoded into that."""
        options = invocation.options
        args = freeze(invocation.args, invocation.call.spec.an_argument)
        waiters = invocation.waiters()
        request = StoredCall(invocation.method, options.delay, options.timeout, waiters, args, invocation.outer_call)
        call_key = options.call_key or MADE_UP_KEY + os.urandom(12).hex()
        invocation.mark_sent()
        invocation.outer = None
        if not (invocation.step and options.delay is not None):  # A step's delayed call may have to be posted again.
            invocation.args = invocation.call.args = b""
        due_at = due_at or self.now() + (options.delay or 0)
        posting = Posting(new_key(), invocation.cls.name, invocation.key, call_key, b"", due_at)
        # A step is also stopped when its run leaves this node, and its call must outlive that.
        if options.delay is not None and not invocation.step:
            invocation.call.on_stopped = functools.partial(self._withdraw, invocation, posting.address())
        return posting, request

    def posting(self, invocation: Invocation) -> Posting:
        """The row for a call, which the caller must write."""
        posting, request = self._prepare(invocation)
        return posting._replace(request=request.encoded())

    def post(self, invocation: Invocation, due_at: float | None = None) -> None:
        """Put a call in the inbox, unless it has been cancelled."""
        if (invocation.options.call_key or "").startswith(GIVEN_KEY):
            self._node.catch_up()  # An `af.cancel` that came before it may free its key.
        if invocation.call.settled:
            return self._pending.answer(invocation, NONE)
        posted = functools.partial(self.on_posted, invocation)
        if invocation.step:
            self._store.send(stored_calls.post_step, (*self._prepare(invocation, due_at), *invocation.step), posted)
        else:
            self._store.send(
                stored_calls.post if invocation.options.call_key else actors.post, (self.posting(invocation),), posted
            )
        return None

    def _withdraw(self, invocation: Invocation, address: Address) -> None:
        """Remove a cancelled call. The write is sent at once, and so precedes that of any later call with its key."""
        done = self._withdrawals[address] = ObjectRef()

        def written(outcome: object) -> None:
            if self._withdrawals.get(address) is done:
                del self._withdrawals[address]
            if isinstance(outcome, Exception):
                log.error("%s was cancelled, but stays stored: %s", invocation, outcome)
            done._settle(NONE)

        if invocation.row:
            self._store.send(actors.withdraw, (invocation.row,), written)
        else:  # Its posting is on its way, and may turn out to share the row of another call.
            self._store.send(stored_calls.withdraw_by_key, (address,), written)

    async def await_withdrawals(self, invocations: Sequence[Invocation]) -> None:
        """Wait until the keys of these calls are free of cancelled ones. An actor's commit overtakes other writes."""
        self._node.catch_up()
        for invocation in invocations:
            while done := self._withdrawals.get(
                Address(invocation.cls.name, invocation.key, invocation.options.call_key or "")
            ):
                await done._done()

    def on_posted(self, invocation: Invocation, outcome: Posted | Exception) -> None:
        """Start waiting for the reply to a call that is now on disk."""
        if isinstance(outcome, Exception):
            return self._pending.fail(invocation, outcome)
        invocation.row = outcome.id
        if invocation.stored:
            invocation.stored._settle(NONE)
        if invocation.options.delay is None:
            self._awaited.setdefault(outcome.id, []).append(invocation)
        else:
            self._pending.deadlines.pop(invocation, None)
            heapq.heappush(self._not_due, _Scheduled(outcome.due_at or 0, id(invocation), invocation))
        if (outcome.due_at or 0) <= self._store.now() + POLL:
            self._subscription.wake()
        return None

    def work(self) -> Iterator[Invocation]:
        """The calls that are due and have no reply yet."""
        for invocations in self._awaited.values():
            yield from invocations
        if self._not_due and self._not_due[0].due_at <= self._store.now():
            yield self._not_due[0].invocation

    async def _collect_replies(self) -> None:
        while True:
            await self._subscription.wait(self._not_due[0].due_at - self._store.now() if self._not_due else POLL)
            began = time.monotonic()
            self._note_due()
            if self._awaited:
                with suppress(StoreError):
                    self._deliver(await self._store.read(actors.replies, list(self._awaited)))
                    await self._note_withdrawn()
            if len(self._awaited) > _MANY_AWAITED:  # Leave most of the time to the work itself.
                await asyncio.sleep(min(2 * (time.monotonic() - began), 1))

    def _note_due(self) -> None:
        """Start awaiting the delayed calls that have fallen due, and stop awaiting those whose callers gave up."""
        while self._not_due and self._not_due[0].due_at <= self._store.now():
            invocation = heapq.heappop(self._not_due).invocation
            self._awaited.setdefault(invocation.row, []).append(invocation)
            if not invocation.call.settled:
                self._pending.set_timeout(
                    invocation, math.inf if invocation.options.is_step else invocation.options.timeout
                )
        abandoned = [row for row, waiting in self._awaited.items() if all(one.call.settled for one in waiting)]
        for row in abandoned:
            for invocation in self._awaited.pop(row):
                self._pending.deadlines.pop(invocation, None)

    def _deliver(self, replies: dict[int, Reply]) -> None:
        for row, (failed, stored) in replies.items():
            payload = as_payload(stored)
            for invocation in self._awaited.pop(row, ()):
                # A delayed call's error is logged where it ran.
                label = str(invocation) if invocation.options.delay is None else None
                self._pending.answer(invocation, Failure(payload, Failure.FINAL, label) if failed else payload)
        if replies:
            self._store.send(actors.drop_replies, (list(replies),))

    async def _note_withdrawn(self) -> None:
        """Fail the delayed calls whose rows have gone, and post again those of steps that were held back."""
        delayed = [
            row for row, waiting in self._awaited.items() if any(one.options.delay is not None for one in waiting)
        ]
        times = await self._store.read(actors.due_times, delayed) if delayed else {}
        for row in delayed:
            if row in times and (times[row] or 0) <= self._store.now():
                continue
            for invocation in self._awaited.pop(row, ()):
                if invocation.step and invocation.options.delay is not None and not invocation.call.settled:
                    self.post(invocation, self.now())  # The store refuses it unless its run really goes on here.
                elif row in times:
                    self._awaited.setdefault(row, []).append(invocation)
                else:
                    self._pending.answer(invocation, Failure.of(TaskCancelledError(f"{invocation} was withdrawn")))

    def stop(self) -> None:
        self._collecting.cancel()
        self._subscription.close()
        stopped = Failure.of(NodeDiedError("this node stopped while it waited for a delayed call, which stays stored"))
        for scheduled in self._not_due:
            self._pending.answer(scheduled.invocation, stopped)

"""One durable actor on this node: its instance, and the calls that wait for it here."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import TYPE_CHECKING

from actorflow._durable import call_records, requests, review
from actorflow._durable.inbox import reply_of, visit_of
from actorflow._durable.inner_calls import InnerCalls, Trail
from actorflow._durable.invocations import DELETE, Visit, serving
from actorflow._durable.state import Loaded
from actorflow._format.errors import describe, printable
from actorflow._model import runtime
from actorflow._model.calls import Call
from actorflow._model.objects import NONE, Failure, Outcome, pack, unpack
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import actors
from actorflow._store.queries.actors import Address, Commit, Known, Posted
from actorflow._store.records import GIVEN_KEY, waits_for_store
from actorflow._system import decimals
from actorflow.exceptions import ActorDiedError, CallCycleError, NodeDiedError, StoreError, TaskCancelledError
from actorflow.workflow._stored import as_payload, frozen

if TYPE_CHECKING:
    from actorflow._durable.activations import ActivationTable

MAX_TRIES = 5
_FIRST_LOOK = 0.005  # By then a caller that means to await its call is doing so.
_UNKNOWN = Known()
Writes = Sequence[Callable[[Tx], object]]
log = logging.getLogger("actorflow")


class Resident:
    epoch: int | None = None  # While this node has the actor.
    _state: bytes | None = None  # As committed.
    _loaded: Loaded | None = None
    _current: Visit | None = None  # From its beginning until its commit.
    _task: asyncio.Task[None] | None = None
    _wake: asyncio.Future[None] | None = None
    _elsewhere_until = 0.0
    _closed = False

    def __init__(self, keeper: ActivationTable, kind: str, key: str) -> None:
        self.keeper, self.kind, self.key = keeper, kind, key
        self._desk, self._store, self._loop = keeper.desk, keeper.store, keeper.node.loop
        self._visits: deque[Visit] = deque()

    def next_up(self) -> Visit | None:
        return self._current or next(iter(self._visits), None)

    def take(self, visit: Visit) -> None:
        self._visits.append(visit)
        if visit.found:
            self._elsewhere_until = 0
        if not self._current:
            self._go_on()
        elif visit.outer or visit.chain:
            self.mind(visit)

    def _go_on(self) -> None:
        if self._wake:
            wake, self._wake = self._wake, None
            if not wake.done():
                wake.set_result(None)
        elif not self._task and not self._closed:
            self._task = self.keeper.node.spawn(self._live())

    def close(self) -> None:
        self._closed = True
        if self._task:
            self._task.cancel()

    async def _live(self) -> None:
        """One task serves all its calls, since making one costs as much as the rest of a call."""
        waits_for_store.set(True)
        try:
            while not self._closed:
                if self._current or not self._visits:
                    self._wake = self._loop.create_future()
                    await self._wake
                elif self.epoch is None:
                    await self._claim()
                else:
                    visit = self._current = self._visits.popleft()
                    await self._receive(visit)
        finally:
            self._task = self._wake = None

    def _finish(self, visit: Visit, outcome: Outcome) -> None:
        self._current = visit.inner = None
        if visit.found:
            self.keeper.in_hand.discard(visit.row)
        self._desk.answer(visit, outcome)
        if self._visits:
            self._go_on()
        elif not self._closed:
            self.keeper.rested(self)

    async def _claim(self) -> None:
        keeper, claimed, refusal = self.keeper, None, None
        if not (keeper.node.settings.kind.only_starts or time.monotonic() < self._elsewhere_until):
            try:
                claimed = await self._store.write(
                    actors.claim, self.kind, self.key, keeper.node.node_id, keeper.inbox.now()
                )
            except StoreError as error:
                refusal = error
            self._elsewhere_until = 0 if claimed else time.monotonic() + 1
        if not claimed and any(visit.outer for visit in self._visits):
            await asyncio.sleep(_FIRST_LOOK / 5)  # The other node must know who waits for them.
        cls, own = self._visits[-1].cls, [visit for visit in self._visits if not visit.found]
        keeper.in_hand.difference_update(visit.row for visit in self._visits if visit.found)
        self._visits.clear()
        if claimed:  # What is in the inbox was sent before the calls that wait here.
            (self.epoch, self._state, waiting), self._loaded = claimed, None
            keeper.in_hand.update(found.id for found in waiting)
            self._visits.extend([*(visit_of(cls, found) for found in waiting), *own])
        for visit in () if claimed else own:
            if refusal:
                self._desk.fail(visit, refusal)
            else:
                keeper.inbox.post(visit)
        if not self._visits:
            keeper.rested(self)

    async def _receive(self, visit: Visit) -> None:
        known, call_key = _UNKNOWN, visit.terms.call_key
        if call_key:
            try:
                known, outcome = await self._recall(visit, Address(self.kind, self.key, call_key))
            except StoreError as error:
                return self._finish(visit, Failure.of(error))
            if outcome is not None:
                return self._finish(visit, outcome)
            if self.epoch is None:
                return self._try_again(visit)
        if visit.call.settled:  # Its caller has given up.
            return self._finish(visit, NONE)
        try:
            saved, outcome, also = await self._run(visit)
        except BaseException as error:
            self._loaded = None  # It is made again from what was committed.
            refusal = visit.inner and visit.inner.refusal
            if self._closed or (self._task and self._task.cancelling() and not (visit.call.settled or refusal)):
                self._finish(visit, Failure.of(NodeDiedError(f"the node stopped during {visit}, which had no effect")))
                raise
            saved, outcome = self._state, self._undo(visit, refusal or error)
            also = self._records_of_failure(visit, error, outcome)
            # An error is stored only over a row of this key, which could otherwise take effect after all.
            call_key = call_key if known.row else None
        later, deletes = visit.later or (), visit.method == DELETE and type(outcome) is not Failure
        # On SQLite nobody can take an actor from a live node, so a call that changed nothing has nothing to write.
        if not (saved != self._state or call_key or later or self._store.database.leases or deletes or also):
            return self._finish(visit, outcome)
        assert self.epoch is not None
        postings = [self.keeper.inbox.posting(item) for item in later] if later else ()
        for posting in postings:
            if posting.call_key.startswith(GIVEN_KEY):
                also = (*also, functools.partial(requests.withdraw_if_unwanted, address=posting.address()))
        reply = reply_of(outcome) if call_key else None
        commit = Commit(self.kind, self.key, self.epoch, saved, call_key, reply, postings, deletes, also)
        visit.sent = True
        self._store.send(actors.commit, commit, functools.partial(self._committed, visit, saved, outcome))
        return None

    async def _recall(self, visit: Visit, address: Address) -> tuple[Known, Outcome | None]:
        """What the store has of a keyed call, and its outcome if the method is not to run."""
        known = await self._store.read(actors.look_up, address, records := call_records.records_of(address))
        if visit.found and (known.reply or known.row != visit.row or self.keeper.stopping):
            return known, NONE
        if known.reply and not known.reply.failed:
            return known, as_payload(known.reply.payload)
        if visit.is_of_step and await self._store.write(requests.hold_back, address):
            return known, NONE
        if (origin := visit.origin) and origin.lease and not await self._store.write(review.admit_late, origin):
            # The next attempt makes this call itself, unless it is clean-up.
            origin = visit.origin = None if origin.record.in_handler else origin._replace(read_only=True)
        visit.inner = InnerCalls(self._store, str(visit), records, address, bool(origin and origin.read_only))
        if known.has_records:
            assert self.epoch is not None
            past = await self._store.write(review.review, address, self.epoch, str(visit))
            if past is None:
                self.epoch = self._loaded = None
            else:
                visit.inner.past = past
        return known, None

    def _load(self, visit: Visit) -> tuple[Loaded, bytes | None]:
        """The instance and, for an inner call, its state. A new instance may not give the bytes that it came from."""
        if self._loaded and self._loaded.cls is visit.cls:  # A notebook or a script's later run may define it again.
            return self._loaded, self._state
        self._loaded = Loaded(visit.cls, self.key, self._state)
        return self._loaded, self._loaded.save() if visit.origin else None

    async def _run(self, visit: Visit) -> tuple[bytes | None, Outcome, Writes]:
        """The state after a call, its result, and what else to write with them."""
        call, origin, inner = visit.call, visit.origin, visit.inner
        if visit.tries > MAX_TRIES:
            raise ActorDiedError(f"{visit} was begun {MAX_TRIES} times, and each time its process died")
        if inner and inner.past.refusal:
            raise call_records.refusal(inner.past.refusal)
        if visit.method == DELETE:
            self._loaded, forget = None, functools.partial(review.forget_all, kind=self.kind, key=self.key)
            return None, NONE, [forget, origin.commit(None, None, 0)] if origin else [forget]
        if visit.found or visit.terms.is_step:
            self._desk.watch(visit, visit.terms.timeout)
        decimals.reset()
        token, visit.running, call.backend = serving.set(visit), True, self
        if inner:
            inner.stop = functools.partial(self.interrupt, call, True)
            runtime.scope.set(Trail(inner))
        try:
            loaded, before = self._load(visit)
            args, kwargs = unpack(visit.args)
            value = getattr(loaded.instance, visit.method)(*args, **kwargs)
            if type(value) is CoroutineType:
                value = await value
            result = NONE if value is None else pack(value, f"the result of {call.spec.name}")
            if type(result) is not bytes:
                result = as_payload(await frozen(result, f"the result of {visit}"))
            for item in visit.later or ():
                await item.gather_arguments()
        finally:
            visit.running, call.backend = False, None
            serving.reset(token)
            if inner:
                inner.stop = None
                runtime.scope.set(None)
        if visit.later:
            await self.keeper.inbox.await_withdrawals(visit.later)
        if call.settled:  # It was told to stop, and went on.
            raise asyncio.CancelledError
        if inner:
            inner.require_complete()
        if visit.found or visit.terms.is_step:
            self._desk.watch(visit, float("inf"))
        if visit.later:
            visit.later = [item for item in visit.later if not item.call.settled]
        saved = loaded.save()
        if not inner:
            return saved, result, ()
        inner.is_done = True
        return saved, result, [origin.commit(None if visit.later else before, saved, inner.recorded)] if origin else ()

    def _records_of_failure(self, visit: Visit, error: BaseException, failure: Failure) -> Writes:
        if not visit.inner:
            return ()
        interrupted = visit.terms.is_step and visit.call.settled and isinstance(failure.error(), TaskCancelledError)
        writes = visit.inner.commit_failure(error, interrupted)
        if visit.origin:
            writes.append(visit.origin.commit_failure(reply_of(failure).payload, visit.inner.recorded))
        return writes

    def _undo(self, visit: Visit, error: BaseException) -> Failure:
        while self._task and self._task.cancelling():
            self._task.uncancel()
        if isinstance(error, asyncio.CancelledError):
            error = TaskCancelledError(f"{visit} was cancelled")
        self._drop_later(visit)
        verdict = visit.call.ref._outcome
        logged = not (visit.found or visit.call.settled)
        failure = verdict if type(verdict) is Failure else Failure.of(error, label=str(visit) if logged else None)
        if visit.terms.delay is not None:
            log.error("the delayed call %s failed:\n%s", visit, printable(describe(failure.error())).rstrip())
        return failure

    def _drop_later(self, visit: Visit) -> None:
        for item in visit.later or ():
            self._desk.answer(item, Failure.of(TaskCancelledError(f"{item} was not stored, since {visit} failed")))
        visit.later = None

    def _committed(
        self, visit: Visit, saved: bytes | None, outcome: Outcome, posted: Sequence[Posted] | Exception | None
    ) -> None:
        if posted is not None and not isinstance(posted, Exception):
            self._state = saved
            for item, place in zip(visit.later, posted, strict=True) if visit.later else ():
                self.keeper.inbox.posted(item, place)
            return self._finish(visit, outcome)
        self.epoch = self._loaded = None
        self._drop_later(visit)
        if type(outcome) is Failure:
            outcome.seen()
        if posted is None and visit.terms.call_key:
            return self._try_again(visit)
        lost = ActorDiedError(f"the actor went to another node during {visit}, which may not have taken effect")
        return self._finish(visit, Failure.of(posted or lost, label=str(visit)))

    def _try_again(self, visit: Visit) -> None:
        """The actor has gone to another node. The call's key makes it safe to follow."""
        self._current = None
        self._visits.appendleft(visit)
        self._go_on()

    def interrupt(self, call: Call, force: bool) -> None:
        """As a call's host, it is told by `af.cancel` and by a timeout to stop the running method."""
        if self._task:
            self._task.cancel()

    def mind(self, visit: Visit, pause: float = _FIRST_LOOK) -> None:
        """See whether the running call comes to wait for one that cannot begin before it ends."""
        assert self._current
        look = functools.partial(self._loop.call_later, pause, self._look, visit, self._current, pause)
        self.keeper.node.post(look)

    def _look(self, visit: Visit, current: Visit, pause: float) -> None:
        if not current.running or visit.call.settled:
            return None
        if current.link() not in (chain := visit.waiting()):
            return None if visit.found else self.mind(visit, min(pause * 2, 1))
        if visit in (current.later or ()):
            error = CallCycleError(f"{current} cannot await {visit}: a delayed call is stored when its maker returns")
            return self._desk.fail(visit, error)
        links = (*chain[chain.index(current.link()) :], current.link())
        circle = " -> ".join(f"{kind}({key!r})" for kind, key, _ in links)
        failure = Failure.of(CallCycleError(f"these durable actors would wait for one another for ever: {circle}"))
        if visit.found:
            self._store.send(actors.answer, (self.kind, self.key, visit.terms.call_key, reply_of(failure)))
        return self._desk.answer(visit, failure)

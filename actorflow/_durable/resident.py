"""One durable actor on this node: its instance, and the calls that wait for it here."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from actorflow._core.objects import NONE, Failure, unpack
from actorflow._durable.classes import DELETE, DurableClass, Envelope, Serving, serving
from actorflow._store import actors
from actorflow._store.actors import Commit, Reply, Waiting
from actorflow._store.records import patient
from actorflow.exceptions import ActorDiedError, StoreError, TaskTimeoutError
from actorflow.workflow._stored import encode, stored_error

if TYPE_CHECKING:
    from actorflow._durable.keeper import Keeper

MAX_TRIES = 5


class Visit:
    """A call, made here or found in the inbox."""

    __slots__ = ("args", "envelope", "found", "future", "kwargs", "method")

    def __init__(
        self, method: str, envelope: Envelope, args: Any, kwargs: Any, future: asyncio.Future[Reply] | None
    ) -> None:
        self.method, self.envelope, self.args, self.kwargs, self.future = method, envelope, args, kwargs, future
        self.found: Waiting | None = None

    @classmethod
    def of(cls, found: Waiting) -> Visit:
        visit = cls("", Envelope(found.key, found.call_key, 0, 0, ()), (), {}, None)
        visit.found = found
        return visit

    def answer(self, reply: Reply) -> None:
        if self.future and not self.future.done():
            self.future.set_result(reply)


def failure(error: BaseException) -> Reply:
    return Reply(1, stored_error(Failure.of(error))[1])


class Resident:
    epoch: int | None = None  # While this node has the actor.
    state: bytes | None = None  # As committed.
    instance: Any = None
    task: asyncio.Task[None] | None = None
    elsewhere_until = 0.0
    used_at = 0.0

    def __init__(self, keeper: Keeper, cls: DurableClass[Any], key: str) -> None:
        self.keeper, self.cls, self.key = keeper, cls, key
        self.visits: deque[Visit] = deque()
        self.in_hand: set[int] = set()  # The inbox's calls among them.

    def take(self, visit: Visit) -> None:
        if visit.found:
            if visit.found.id in self.in_hand:
                return
            self.in_hand.add(visit.found.id)
            self.elsewhere_until = 0
        self.visits.append(visit)
        if not self.task:
            self.task = self.keeper.node.spawn(self._serve())

    async def _serve(self) -> None:
        patient.set(True)
        try:
            while self.visits and not self.keeper.stopping:
                if self.epoch is None and not await self._claim():
                    self._pass_on()
                    continue
                visit = self.visits.popleft()
                try:
                    await self._receive(visit)
                except StoreError as error:
                    self.epoch = self.instance = None
                    visit.answer(failure(error))
                if visit.found:
                    self.in_hand.discard(visit.found.id)
        except StoreError as error:
            self.turn_away(error)
        finally:
            self.task, self.used_at = None, time.monotonic()
            self.keeper.rested(self)

    def turn_away(self, error: Exception) -> None:
        while self.visits:
            self.visits.popleft().answer(failure(error))
        self.in_hand.clear()

    async def _claim(self) -> bool:
        store = await self.keeper.ready()
        if self.keeper.node.settings.client or time.monotonic() < self.elsewhere_until:
            return False
        if not (claimed := await store.write(actors.claim, self.cls.name, self.key, self.keeper.node.node_id)):
            self.elsewhere_until = time.monotonic() + 1
            return False
        self.epoch, self.state, waiting = claimed
        self.instance, self.in_hand = None, {found.id for found in waiting}
        self.visits = deque([*map(Visit.of, waiting), *(visit for visit in self.visits if not visit.found)])
        return bool(self.visits)

    def _pass_on(self) -> None:
        """Another node has the actor, and gets these calls through the store."""
        while self.visits:
            if not (visit := self.visits.popleft()).found:
                self.keeper.post(self.cls, visit)
        self.in_hand.clear()

    async def _receive(self, visit: Visit) -> None:
        store, kind, call_key = self.keeper.store, self.cls.name, visit.envelope.call_key
        if visit.future and visit.future.done():
            return None  # Its caller has given up, and it has not begun.
        if call_key:
            known, reply = await store.read(actors.look_up, kind, self.key, call_key)
            if visit.found and (reply or not known):
                return None
            if reply and not reply.failed:
                return visit.answer(reply)
        state, reply = await self._run(visit)
        assert self.epoch is not None
        # On SQLite nobody can take an actor from a live node, so a call that changed nothing has nothing to write.
        must_write = state != self.state or call_key or store.database.leases or visit.method == DELETE
        commit = Commit(kind, self.key, self.epoch, state, call_key, reply)
        if must_write and not await store.write_one(actors.commit, commit):
            self.epoch = self.instance = None
            if call_key:
                return self.visits.appendleft(visit)
            lost = f"{kind}({self.key!r}) went to another node during this call, which may not have taken effect"
            reply = failure(ActorDiedError(lost))
        self.state = state
        return visit.answer(reply)

    async def _run(self, visit: Visit) -> tuple[bytes | None, Reply]:
        """The state after a call, and its reply."""
        label = f"{self.cls.name}({self.key!r})"
        try:
            if found := visit.found:
                if found.tries >= MAX_TRIES:
                    raise ActorDiedError(f"the process of {label} died {found.tries} times during this call")
                visit.method, envelope, visit.args, visit.kwargs = unpack(found.request)
                visit.envelope = envelope._replace(call_key=found.call_key)
            if visit.method == DELETE:
                self.instance = None
                return None, Reply(0, NONE)
            value = await self._call(visit, label)
            reply = Reply(0, encode(value, f"the result of {self.cls.name}.{visit.method}"))
            return encode(self.instance.__getstate__(), f"the state of {label}"), reply
        except BaseException as error:
            self.instance = None  # It is made again from what was committed.
            if isinstance(error, GeneratorExit) or (self.task and self.task.cancelling()):
                raise
            return self.state, failure(error)

    async def _call(self, visit: Visit, label: str) -> Any:
        envelope = visit.envelope
        within = Serving((*envelope.chain, (self.cls.name, self.key)), envelope.call_key)
        token, limit = serving.set(within), asyncio.timeout(envelope.timeout)
        try:
            if self.instance is None:
                self.instance = self._make()
            value = getattr(self.instance, visit.method)(*visit.args, **visit.kwargs)
            if inspect.iscoroutine(value):
                async with limit:
                    value = await value
        except TimeoutError:
            if limit.expired():
                late = f"{label}.{visit.method} did not finish within its timeout of {envelope.timeout:g} s"
                raise TaskTimeoutError(late) from None
            raise
        finally:
            serving.reset(token)
        for stored in within.delayed:  # So that the state never counts on a later call that was lost.
            await stored._done()
        return value

    def _make(self) -> Any:
        """The constructor runs each time, so that attributes added to the class since get their first values."""
        instance = self.cls.__wrapped__(**{"key": self.key} if self.cls._takes_key else {})
        state = None if self.state is None else unpack(self.state)
        if state is not None and hasattr(instance, "__setstate__"):
            instance.__setstate__(state)
        elif state is not None:
            for attributes in filter(None, state if isinstance(state, tuple) else [state]):
                for name, value in attributes.items():
                    object.__setattr__(instance, name, value)
        return instance

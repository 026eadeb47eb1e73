"""A call to a durable actor on its way, and the desk that keeps such calls in order and on time.

Nothing here imports the store, which is loaded off the loop while the first calls wait.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import time
from collections import deque
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._model.calls import Call
from actorflow._model.objects import NONE, Failure, ObjectRef, Outcome, pack, unpack, value_of
from actorflow._node.node import LocalNode
from actorflow._store.records import RUN_DIGITS, STEP_KEY
from actorflow.exceptions import NodeDiedError, TaskTimeoutError
from actorflow.workflow._bridge import load_part
from actorflow.workflow._stored import as_payload, await_values, frozen

if TYPE_CHECKING:
    from actorflow._durable.activations import ActivationTable
    from actorflow._durable.call_records import Origin
    from actorflow._durable.classes import DurableClass
    from actorflow._durable.inner_calls import InnerCalls, Trail

TIMEOUT = 60.0
DELETE = "delete"
_serials = itertools.count()

# An actor's class and key, and which of its calls is running.
Link = tuple[str, str, str]


def key_of_step(run: int, step_key: str) -> str:
    return f"{STEP_KEY}{run:0{RUN_DIGITS}}{step_key}"


class CallOptions(NamedTuple):
    call_key: str | None = None
    delay: float | None = None
    timeout: float = TIMEOUT
    is_step: bool = False
    until_stored: bool = False  # A worker's caller is answered, with a ref, once the call is on disk.
    in_handler: bool = False  # It has a key, and is made while an error is being handled.

    def _fingerprint(self) -> object:
        return self.call_key


# Its first name is hashed into the stored fingerprint of every durable step.
CallOptions._v1_name = "Terms"  # type: ignore[attr-defined]


class Visit:
    """A call, made here or found in the inbox. The defaults are on the class, so that the common one is cheap."""

    outer: Visit | None = None  # The call that made this one, on this node.
    chain: tuple[Link, ...] = ()  # The calls on other nodes that wait for it.
    stored: ObjectRef[Any] | None = None  # Done once a delayed call is on disk.
    step: tuple[int, int, str] | None = None  # Its run, the epoch under which this node has that, and its step key.
    is_of_step = False  # Found in the inbox, where a step delayed it.
    row = 0  # Its id in the inbox.
    found = False
    tries = 0
    sent = False  # It may take effect, whatever its caller is told.
    # If a keyed call made it.
    maker: InnerCalls | None = None
    trail: Trail | None = None  # If that was by way of a task or an actor.
    number = 0
    origin: Origin | None = None
    # While its method runs.
    running = False
    inner: InnerCalls | None = None  # If it has a key.
    later: list[Visit] | None = None  # The delayed calls that it made, which are stored with its state.
    _serial = ""

    def __init__(self, cls: DurableClass[Any], key: str, method: str, terms: CallOptions, call: Call) -> None:
        self.cls, self.key, self.method, self.terms, self.call, self.args = cls, key, method, terms, call, call.args
        call.ref._state = call  # For `af.cancel`.
        if terms.delay:
            call.is_delayed = True

    def __str__(self) -> str:
        return f"{self.cls.name}({self.key!r}).{self.method}"

    def hold_until_stored(self, node: LocalNode) -> None:
        """Keep the node from stopping before this delayed call is on disk."""
        self.stored = ObjectRef()
        node.finish_first(self.stored)

    async def on_disk(self) -> None:
        """Wait until this delayed call is stored. Raises the error that kept it from that."""
        assert self.stored
        try:
            async with asyncio.timeout(self.terms.timeout):
                await self.stored._done()
        except TimeoutError:
            raise TaskTimeoutError(f"{self} was not stored within {self.terms.timeout:g} s, and may yet be") from None
        if not self.row:
            value_of(self.call.ref._outcome)

    def link(self) -> Link:
        self._serial = self._serial or f"{os.getpid()}-{time.time_ns()}-{next(_serials)}"
        return self.cls.name, self.key, self._serial

    def waiting(self) -> tuple[Link, ...]:
        """The running calls that wait for this one, outermost first."""
        outer = self.outer
        if outer and outer.running and self.call.ref._waiters:
            return (*outer.waiting(), outer.link())
        return self.chain

    async def gather_arguments(self) -> None:
        """Put values in place of refs, since the call may go through the store."""
        what, call = f"an argument of {self}", self.call
        if deps := call.deps:
            await await_values(ref for _, ref in deps)
            args, kwargs = unpack(self.args)
            args = list(args)
            for place, ref in deps:
                holder: Any = args if isinstance(place, int) else kwargs
                holder[place] = value_of(ref._outcome)
            self.args = pack((args, kwargs), what)
        self.args = as_payload(await frozen(self.args, what))


serving: ContextVar[Visit | None] = ContextVar("actorflow_serving", default=None)


class Desk:
    keeper: ActivationTable | None = None

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self.deadlines: dict[Visit, float] = {}  # Of the calls that have no answer yet.
        # Calls that wait for their arguments or for the keeper, each with the later calls of its caller to its actor.
        self.lines: dict[tuple[str, str, object], deque[Visit]] = {}
        self._gathering: dict[Call, asyncio.Future[None]] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._stopped = False

    def take(self, visit: Visit, caller: object) -> None:
        terms = visit.terms
        if self._stopped:
            return self.fail(visit, NodeDiedError(f"the node was shut down before {visit} was called"))
        # A step waits as long as it takes, so that its run never records a failure for a call that still takes effect.
        self.watch(visit, math.inf if terms.is_step or terms.delay is not None else terms.timeout)
        place = (visit.cls.name, visit.key, caller)
        if self.lines and place in self.lines:
            return self.lines[place].append(visit)
        if self.keeper and type(visit.args) is bytes and not visit.call.deps:
            return self.keeper.take(visit)
        self.lines[place] = deque([visit])
        self._node.spawn(self._let_in(place))
        return None

    async def _let_in(self, place: tuple[str, str, object]) -> None:
        line = self.lines[place]
        while line:
            try:
                keeper = await load_part(self._node, "actorflow._durable.activations", "ActivationTable")
                await keeper.ready()
                await self._gather(line[0])
                if not self._stopped:
                    keeper.take(line[0])
            except Exception as error:
                self.fail(line[0], error)
            line.popleft()
        del self.lines[place]

    async def _gather(self, visit: Visit) -> None:
        """A call that is given up stops waiting for its arguments, and lets those behind it go on."""
        call = visit.call
        if (call.deps or type(visit.args) is not bytes) and not call.settled:
            gathering = self._gathering[call] = asyncio.ensure_future(visit.gather_arguments())
            call.backend = self
            try:
                await asyncio.wait([gathering])
            finally:
                call.backend = None
                self._gathering.pop(call).cancel()
            if not gathering.cancelled():
                gathering.result()

    def interrupt(self, call: Call, force: bool) -> None:
        self._gathering[call].cancel()

    def answer(self, visit: Visit, outcome: Outcome) -> None:
        self.deadlines.pop(visit, None)
        visit.outer = visit.call.on_stopped = None
        if visit.maker:
            visit.maker.answered(visit, outcome)
            visit.maker = None
        if not visit.call.settled:
            visit.call.settle(outcome)
        elif type(outcome) is Failure:
            outcome.seen()
        if visit.stored:
            visit.stored._settle(NONE)

    def fail(self, visit: Visit, error: BaseException) -> None:
        self.answer(visit, Failure.of(error, label=None if visit.found else str(visit)))

    def watch(self, visit: Visit, timeout: float) -> None:
        """One timer serves all calls: a timer for each would cost as much as the rest of the call."""
        at = self.deadlines[visit] = time.monotonic() + timeout
        if at < self._alarm_at:
            self._set_alarm(at)

    def _set_alarm(self, at: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = at
        if at < math.inf:
            self._alarm = self._node.loop.call_later(max(at - time.monotonic(), 0.01), self._ring)

    def _ring(self) -> None:
        now = time.monotonic()
        for visit in [visit for visit, at in self.deadlines.items() if at <= now]:
            self._time_out(visit)
        self._set_alarm(min(self.deadlines.values(), default=math.inf))

    def _time_out(self, visit: Visit) -> None:
        trouble = self.keeper and self.keeper.store.trouble
        if visit.running:
            why = "so it was stopped, and changed nothing"
        elif visit.sent:
            why = f"and may still take effect: {trouble or 'the actor is busy, or no node has its class'}"
        else:
            why = f"and never began: {trouble or 'the actor is busy, perhaps waiting for this very caller'}"
        self.fail(visit, TaskTimeoutError(f"{visit} did not answer within {visit.terms.timeout:g} s, {why}"))
        if visit.call.backend:
            visit.call.backend.interrupt(visit.call, True)

    async def stop(self, grace: float) -> None:
        self._stopped = True
        self._set_alarm(math.inf)
        for visit in list(self.deadlines):
            effect = "may still take effect" if visit.sent else "had no effect"
            self.answer(visit, Failure.of(NodeDiedError(f"the node stopped before {visit} answered; it {effect}")))

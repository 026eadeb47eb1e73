"""One call to a durable actor: its options, and how far it has got."""

from __future__ import annotations

import asyncio
import enum
import itertools
import os
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from actorflow._durable.registry import ActorType
from actorflow._model.call_state import Call
from actorflow._model.objects import Failure, ObjectRef, Outcome, pack, unpack, value_of
from actorflow._node.node import LocalNode
from actorflow._store.records import RUN_DIGITS, STEP_KEY
from actorflow.exceptions import TaskTimeoutError
from actorflow.workflow._stored import as_payload, await_values, frozen

if TYPE_CHECKING:  # That module loads the store's queries.
    from actorflow._durable.call_records import Branch, OuterCall

TIMEOUT = 60.0
DELETE = "delete"
_serials = itertools.count()


def key_of_step(run: int, step_key: str) -> str:
    """The idempotency key of the call that a workflow's step makes."""
    return f"{STEP_KEY}{run:0{RUN_DIGITS}}{step_key}"


class CallOptions(NamedTuple):
    """How a call is made. Pickles in stores hold these fields' names."""

    call_key: str | None = None  # The idempotency key, with a prefix that says how long its reply is kept.
    delay: float | None = None
    timeout: float = TIMEOUT
    is_step: bool = False
    until_stored: bool = False  # A caller in a worker is answered, with a ref, once the call is on disk.
    in_handler: bool = False  # It has a key, and is made while an error is being handled.

    def _fingerprint(self) -> object:
        return self.call_key


class RunningCall(NamedTuple):
    """Names a call whose method is running, in a way that means the same on every node. Stored by position."""

    kind: str
    key: str
    serial: str


class CallingStep(NamedTuple):
    """The workflow step that makes a call."""

    run: int
    epoch: int  # Under which this node owns the run.
    step_key: str


class Runner(Protocol):
    """The activation on which a method is running."""

    def interrupt(self, call: Call, force: bool) -> None:
        """Cancel the method."""

    def watch_for_cycle(self, blocked: Invocation) -> None:
        """Fail a call that cannot begin before the method ends, if the method comes to wait for it."""


class Recorder(Protocol):
    """Keeps track of the calls that a keyed call makes to other actors. See `inner_calls.InnerCalls`."""

    refusal: Exception | None  # Why the keyed call must not go on.

    def join(self, invocation: Invocation) -> None:
        """Number a call as it is made."""

    def admit(self, invocation: Invocation) -> Failure | None:
        """Check a call that has its arguments. Gives its error if it must not run."""

    def answered(self, invocation: Invocation, outcome: Outcome) -> None:
        """Note a call's outcome, before its caller gets that."""


class InvocationState(enum.Enum):
    """Whether a call's method is running, and whether the call may take effect whatever its caller is told.

    UNSENT  --begin-->  RUNNING    --end-->  UNSENT
    UNSENT  --mark_sent-->  SENT
    SENT    --begin-->  RERUNNING  --end-->  SENT
    """

    UNSENT = enum.auto()  # Nothing of it has gone to the store, so it has had no effect.
    RUNNING = enum.auto()
    SENT = enum.auto()  # Its commit, or its row for the inbox, has gone to the store.
    RERUNNING = enum.auto()  # Its commit found the actor taken by another node, and this one has claimed it back.


_UNSENT, _RUNNING, _SENT, _RERUNNING = InvocationState  # A look-up on an enum is slow for the path of every call.


class Invocation:
    """A call that was made on this node or read from the inbox.

    The defaults are on the class, so that the commonest call is cheap to make.
    """

    state = _UNSENT
    outer: Invocation | None = None  # The durable call, on this node, whose method made this one.
    remote_waiters: tuple[RunningCall, ...] = ()  # The calls on other nodes that wait for it, outermost first.
    stored: ObjectRef[None] | None = None  # For a delayed call: done once that is on disk, or has failed.
    step: CallingStep | None = None
    # In the inbox:
    row = 0
    from_inbox = False  # It was read from there, so its caller may be anywhere, or gone.
    delayed_by_step = False
    tries = 0  # How often a node has begun it.
    # If a keyed call made it:
    recorder: Recorder | None = None
    branch: Branch | None = None  # The task or plain actor through which it did so.
    number = 0
    outer_call: OuterCall | None = None
    # While its own method runs:
    runner: Runner | None = None
    inner_calls: Recorder | None = None  # If it has a key.
    delayed_calls: list[Invocation] | None = None  # Those that the method made. They are committed with its state.
    _serial = ""

    def __init__(self, cls: ActorType, key: str, method: str, options: CallOptions, call: Call) -> None:
        self.cls = cls
        self.key = key
        self.method = method
        self.options = options
        self.call = call
        self.args = call.args
        call.ref._state = call  # For `af.cancel`.
        if options.delay:
            call.is_delayed = True

    def __str__(self) -> str:
        return f"{self.cls.name}({self.key!r}).{self.method}"

    def begin(self, runner: Runner) -> None:
        """Note that its method starts. `af.cancel` and a timeout then reach the runner."""
        self.state = _RUNNING if self.state is _UNSENT else _RERUNNING
        self.runner = self.call.backend = runner

    def end(self) -> None:
        """Note that its method has returned or raised."""
        self.state = _UNSENT if self.state is _RUNNING else _SENT
        self.runner = self.call.backend = None

    def mark_sent(self) -> None:
        self.state = _SENT

    @property
    def is_running(self) -> bool:
        return self.state is _RUNNING or self.state is _RERUNNING

    @property
    def may_take_effect(self) -> bool:
        return self.state is _SENT or self.state is _RERUNNING

    def hold_until_stored(self, node: LocalNode) -> None:
        """Keep the node from stopping before this delayed call is on disk."""
        self.stored = ObjectRef()
        node.finish_first(self.stored)

    async def on_disk(self) -> None:
        """Wait until this delayed call is stored. Raises the error that kept it from that."""
        assert self.stored
        try:
            async with asyncio.timeout(self.options.timeout):
                await self.stored._done()
        except TimeoutError:
            raise TaskTimeoutError(f"{self} was not stored within {self.options.timeout:g} s, and may yet be") from None
        if not self.row:
            value_of(self.call.ref._outcome)

    def as_running_call(self) -> RunningCall:
        self._serial = self._serial or f"{os.getpid()}-{time.time_ns()}-{next(_serials)}"
        return RunningCall(self.cls.name, self.key, self._serial)

    def waiters(self) -> tuple[RunningCall, ...]:
        """The running calls that wait for this one, outermost first."""
        outer = self.outer
        if outer and outer.is_running and self.call.ref._waiters:
            return (*outer.waiters(), outer.as_running_call())
        return self.remote_waiters

    async def resolve_arguments(self) -> None:
        """Wait for the refs among its arguments and put their values in, since the call may go through the store."""
        what = f"an argument of {self}"
        if deps := self.call.deps:
            await await_values(ref for _, ref in deps)
            args, kwargs = unpack(self.args)
            args = list(args)
            for place, ref in deps:
                holder: Any = args if isinstance(place, int) else kwargs
                holder[place] = value_of(ref._outcome)
            self.args = pack((args, kwargs), what)
        self.args = as_payload(await frozen(self.args, what))


# The call whose method the current code is part of. A task that the method started keeps it after the method ends.
serving: ContextVar[Invocation | None] = ContextVar("actorflow_serving", default=None)

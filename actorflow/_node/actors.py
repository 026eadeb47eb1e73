"""An actor, as the node that owns it sees it: its mailbox, its host, its restarts and its end.

Handles share one ref, the token. The actor ends when that is collected; each waiting call holds it too.
"""

from __future__ import annotations

import bisect
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from actorflow._execution.backends import LoopBackend, ThreadBackend
from actorflow._execution.runner import Result
from actorflow._execution.worker import MAX_PIPELINE, Setup, Worker
from actorflow._format.errors import message_of
from actorflow._model.calls import Backend, Call
from actorflow._model.objects import NONE, Failure, Finalizer, ObjectRef
from actorflow._scheduling.scheduler import Allocation
from actorflow._system.tasks import back_off
from actorflow.exceptions import ActorDiedError, PendingCallsLimitExceeded

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

EXIT_GRACE = 5.0
_SLICE = 64


class PendingActor:
    """The state of a token whose actor is still being looked for, or turned out to have another token."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._waiting: list[Call] = []
        self._target: ObjectRef[Any] | None = None

    def take(self, call: Call) -> None:
        if self._target is None:
            call.ref._state = call  # So that it can be cancelled.
            self._waiting.append(call)
        else:
            call.about = self._target
            self._node.calls.accept(call)

    def end(self, target: ObjectRef[Any] | None = None) -> None:
        """Send the waiting calls on: to `target`, or to the token again, which by now has another state."""
        self._target = target
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            if not call.settled:
                call.about, call.ref._state = target or call.about, None
                self._node.calls.accept(call)


class RemoteBackend(Backend, Protocol):
    """A host on another node, which also times the calls."""

    def start(self, calls: Sequence[Call]) -> None: ...

    def close(self, grace: float, done: Callable[[], object]) -> None: ...


class Actor:
    backend: LoopBackend | ThreadBackend | Worker | RemoteBackend | None = None
    allocation: Allocation | None = None
    creation: Call | None = None  # While the constructor is waiting or running.
    death: Failure | None = None
    restarts = 0
    pending = 0
    _streak = 0  # Restarts since it last answered a call.
    _due = False
    _ranked = False  # A call has come with a priority.
    _offspring: weakref.WeakSet[Actor] | None = None
    on_death: Callable[[], object] | None = None

    def __init__(self, node: LocalNode, request: Call) -> None:
        self.node, self.spec, self.options = node, request.spec, request.spec.options
        self.label, self.runtime_env, self.depth = self.spec.name, self.options.runtime_env, request.depth
        self._args, self._deps = request.args, request.deps
        self._mailbox: deque[Call] = deque()
        self.running: dict[Call, None] = {}
        # Calls that wait for an argument, and behind them the later calls of the same caller.
        self._held: dict[object, deque[Call]] = {}
        serial_worker = self.options.mode == "process" and self.options.max_concurrency == 1
        self._limit = MAX_PIPELINE if serial_worker and not self.options.is_async else self.options.max_concurrency
        token = request.ref
        token._state, self.token = self, weakref.ref(token)
        token._keep = Finalizer(node.post, functools.partial(self.end, "has no handle left", EXIT_GRACE))
        self._pin: ObjectRef[Any] | None = token
        if isinstance(creator := request.caller, Actor) and self.options.lifetime != "detached":
            creator._offspring = creator._offspring or weakref.WeakSet()
            creator._offspring.add(self)
        node.actors.add(self)
        token._settle(NONE)
        self._create()

    @functools.cached_property
    def id(self) -> str:
        return os.urandom(15).hex()

    @property
    def state(self) -> str:
        return "DEAD" if self.death else "ALIVE" if self._is_up() else "RESTARTING" if self.restarts else "PENDING"

    def _is_up(self) -> bool:
        return self.backend is not None and self.creation is None

    def _create(self) -> None:
        if not self.death:
            call = self.creation = Call(self.spec, self._args, ObjectRef())
            call.actor, call.deps, call.depth = self, self._deps, self.depth
            self.node.calls.admit(call)

    def launch(self, allocation: Allocation | None) -> None:
        """Run the constructor, now that its resources are set aside."""
        call, self.allocation = self.creation, allocation
        assert call
        if allocation and self.spec.needs.in_worker:
            try:
                worker = self.backend = Worker(self.node, Setup.of(call, allocation), self)
            except OSError as error:
                return self.end(f"could not get a worker: {error}", 0)
            worker.actor, worker.serial = self, self._limit != self.options.max_concurrency
        elif self.options.mode == "loop":
            self.backend = LoopBackend(self.call_ended)
        else:
            self.backend = ThreadBackend(self.call_ended, self.node.post)
        return self._start((call,))

    def launch_on(self, backend: RemoteBackend) -> None:
        assert self.creation
        self.backend = backend
        self._start((self.creation,))

    def place_again(self) -> None:
        """The node that it was sent to had no room after all."""
        assert self.creation
        self.backend, self.running = None, {}
        self.node.place(self.creation)

    def _start(self, calls: Sequence[Call]) -> None:
        backend = self.backend
        assert backend
        for call in calls:
            self.running[call] = None
            call.backend, call.lends = backend, self.spec.lends
            if call.spec.timeout is not None and isinstance(backend, LoopBackend | ThreadBackend):
                self.node.calls.started(call)
        backend.start(calls)

    def take(self, call: Call) -> None:
        if self.death:
            return self.node.calls.finish(call, self.death)
        if self.options.max_pending_calls > 0 and (full := self.overflow()):
            return self.node.calls.finish(call, Failure.of(full, label=call.spec.label))
        self.pending += 1
        call.actor, call.depth = self, self.depth
        if call.deps or (self._held and call.caller in self._held):
            self._held.setdefault(call.caller, deque()).append(call)
        return self.node.calls.admit(call)

    def overflow(self) -> Exception | None:
        if self.pending >= self.options.max_pending_calls:
            return PendingCallsLimitExceeded(f"{self.label} already has {self.pending} calls, its max_pending_calls")
        return None

    def enqueue(self, call: Call) -> None:
        if self._held and call.caller in self._held and call.attempt == 1:
            self._release_held(call.caller)
        else:
            self._deliver(call)
        if not self._due:
            self._wake()

    def _deliver(self, call: Call) -> None:
        """By priority, and then in the order sent."""
        self._ranked = self._ranked or bool(call.spec.options.priority)
        if not self._ranked:
            return self._mailbox.append(call)
        if isinstance(self.backend, Worker) and not self.backend.exited.done():
            self.backend.take_back()
        return bisect.insort(self._mailbox, call, key=lambda call: -call.spec.options.priority)

    def _release_held(self, caller: object) -> None:
        held = self._held[caller]
        while held and (held[0].settled or not held[0].unready):
            self._deliver(held.popleft())
        if not held:
            del self._held[caller]

    def forget(self, call: Call) -> None:
        """A call of this actor has finished, in whatever way."""
        if call is self.creation:
            return self._created(call)
        self.pending -= 1
        if self._held and call.caller in self._held:
            self._release_held(call.caller)
        if self._mailbox and not self._due:
            self._wake()
        return None

    def _created(self, call: Call) -> None:
        self.creation = None
        if self.options.lifetime != "detached":
            self._pin = None
        if not self.options.max_restarts:
            self._args, self._deps = b"", ()
        if isinstance(failure := call.ref._outcome, Failure):
            if failure.kind == Failure.QUIT:
                return self.end("called exit_actor()", 0)
            cause = failure.error()
            return self.end(f"failed to start: {type(cause).__name__}: {message_of(cause)}", 0, cause, expected=False)
        return self._wake() if self._mailbox else None

    def _wake(self) -> None:
        self._due = True
        self.node.later(self._pump)

    def _pump(self) -> None:
        self._due = False
        room = self._limit - len(self.running)
        if self._is_up() and self._mailbox and (room * 2 >= self._limit or self._limit == self.options.max_concurrency):
            mailbox = self._mailbox
            calls: list[Call] = []
            if room > _SLICE and len(mailbox) > _SLICE and type(self.backend) is LoopBackend:
                room = _SLICE  # Those that do not wait then end young, which spares the garbage collector.
                self.node.loop.call_soon(self._wake)
            while mailbox and len(calls) < room:
                if not (call := mailbox.popleft()).settled:
                    calls.append(call)
            if calls and getattr(self.backend, "retired", False):
                mailbox.extendleft(reversed(calls))  # It is dying, and they can still go to its successor.
            elif calls:
                self._start(calls)

    def call_ended(self, call: Call, result: Result) -> None:
        if self.running.pop(call, False) is False:
            return _ignore(call, result)  # It was answered when its host was given up.
        if type(result) is Failure and call is not self.creation and result.kind in (Failure.EXIT, Failure.QUIT):
            self.running[call] = None
            if result.kind == Failure.QUIT:
                return self.end("called exit_actor()", EXIT_GRACE)
            return self.crash(f"ended: {result.error()}", EXIT_GRACE)
        self._streak = 0 if call is not self.creation else self._streak
        if type(result) is Failure and self._mailbox and not self._due:
            self._wake()  # It may be retried later, and the mailbox should move meanwhile.
        return self.node.calls.ended(call, result)

    def calls_returned(self, calls: list[Call]) -> None:
        mailbox = self._mailbox
        for call in reversed(calls):
            if self.running.pop(call, False) is False:
                continue
            if call.verdict:
                self.node.calls.ended(call, call.verdict)
            else:
                mailbox.appendleft(call)

    def worker_progressed(self, worker: Worker, results: int) -> None:
        if self._mailbox and not self._due:
            self._wake()

    def can_spare(self, worker: Worker) -> bool:
        return worker is self.backend and not self.pending

    def call_joined(self, worker: Worker, call: Call) -> None:
        self.pending += 1
        call.actor, call.depth, self.running[call] = self, self.depth, None

    def worker_died(self, worker: Worker, how: str, interrupted: list[Call]) -> None:
        if worker is self.backend:
            self.crash(f"died: its process {how}", 0)

    def _error(self, why: str, kind: int, cause: Exception | None = None, expected: bool = True) -> Failure:
        error = ActorDiedError(f"the actor {self.label} {why}")
        error.__cause__ = cause
        return Failure.of(error, kind, None if expected else self.label)

    def _give_up_host(self, grace: float, then: Callable[[], object]) -> list[Call]:
        """Close the host, and give the calls that it had started."""
        backend, allocation, self.backend, self.allocation = self.backend, self.allocation, None, None

        def closed() -> None:
            if isinstance(backend, LoopBackend):
                self.node.abandon_tasks_of(self)
            self.node.dispatcher.release(allocation)
            then()

        if backend:
            if isinstance(backend, LoopBackend | ThreadBackend):
                backend.on_end = _ignore  # What it cannot stop must not answer for a retry on the next host.
            backend.close(grace, functools.partial(self.node.later, closed))
        else:
            closed()
        interrupted, self.running = list(self.running), {}
        for call in interrupted:
            call.backend = None
        return interrupted

    def crash(self, why: str, grace: float, *, expected: bool = False) -> None:
        """Restart it if it may, or else end it."""
        if self.death or (self.backend is None and self.restarts):
            return None
        if 0 <= self.options.max_restarts <= self.restarts or self.backend is None:
            spent = f", and its {self.restarts} restarts are used up" if self.restarts else ""
            return self.end(why + spent, grace, expected=expected)
        self.restarts += 1
        self._streak += 1
        delay = back_off(0.05, 10, self._streak)
        interrupted = self._give_up_host(grace, lambda: self.node.loop.call_later(delay, self._create))
        self._end_offspring()
        creation, self.creation = self.creation, None
        failure = self._error(f"{why}. It is being restarted, and this call may or may not have run", Failure.CRASH)
        waiting, self._mailbox = self._mailbox, deque()
        for call in interrupted:
            if call is creation:
                self.node.calls.live.discard(call)
            else:
                self.node.calls.ended(call, failure)
        self._mailbox.extend(waiting)  # Behind the calls that are tried again.
        return None

    def end(self, why: str, grace: float, cause: Exception | None = None, *, expected: bool = True) -> None:
        """An end that was not `expected` is logged, unless a caller hears of it."""
        if self.death:
            return
        unheard = expected and not self.token()
        death = self.death = _UNREACHABLE if unheard else self._error(why, Failure.FINAL, cause, expected)
        self._pin, self._args, self._deps = None, b"", ()
        calls = self._give_up_host(grace, functools.partial(self.node.actor_gone, self))
        calls += [*self._mailbox, *(call for held in self._held.values() for call in held)]
        self._mailbox.clear()
        self._held.clear()
        if self.pending > len(calls):  # Some wait to be retried.
            calls += [call for call in self.node.calls.live if call.actor is self]
        for call in (*calls, *filter(None, [self.creation])):
            self.node.calls.cancel(call, False, False, death)
        self._end_offspring()
        if self.on_death:
            self.on_death()

    def _end_offspring(self) -> None:
        for child in list(self._offspring or ()):
            child.end(f"ended with its creator, {self.label}", EXIT_GRACE)


def _ignore(call: Call, result: Result) -> None:
    if isinstance(result, Failure):
        result.seen()


# The death of an actor without a handle, which nobody can be told of.
_UNREACHABLE = Failure.of(ActorDiedError("the actor has no handle left"))

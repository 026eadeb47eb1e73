"""The node in this process: one event loop, and the parts that run on it."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from actorflow._execution.backends import scope_of
from actorflow._execution.direct_channel import DirectChannel
from actorflow._execution.worker import Worker
from actorflow._format.errors import describe
from actorflow._model import runtime
from actorflow._model.calls import Call
from actorflow._model.objects import Failure, ObjectRef, Payload, pinned
from actorflow._model.settings import Settings
from actorflow._node.actors import EXIT_GRACE, Actor
from actorflow._node.call_table import CallTable
from actorflow._node.dispatcher import Dispatcher
from actorflow._node.names import Directory, Names
from actorflow._node.placer import Placer
from actorflow._scheduling.scheduler import UNIT, Allocation, Scheduler
from actorflow._store.connection import StoreConnection
from actorflow._system import machine, output
from actorflow._system.janitor import Janitor
from actorflow._system.segments import Segments
from actorflow._system.tasks import TaskSupervisor
from actorflow._system.watchdog import Watchdog
from actorflow.exceptions import NodeDiedError

T = TypeVar("T")
SPARE_SEGMENT_LIFE = 1.0
log = logging.getLogger("actorflow")


class Part(Protocol):
    """Something that a higher layer attaches to a node."""

    def __init__(self, node: LocalNode) -> None: ...

    async def stop(self, grace: float) -> None: ...


PartT = TypeVar("PartT", bound=Part)


class _Turn:
    """Within `with turn:`, what is left for later runs at its end, and so saves a turn of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.is_open = False
        self.line: DirectChannel | None = None
        self._actions: deque[Callable[[], object]] = deque()
        self._context = contextvars.Context()

    def later(self, action: Callable[[], object]) -> None:
        if not self.is_open and not self._actions:
            self._loop.call_soon(self.__exit__, context=self._context)
        self._actions.append(action)

    def __enter__(self) -> None:
        self.is_open = True
        if self.line:
            self.line.close()

    def __exit__(self, *_: object) -> None:
        self.__enter__()
        try:
            while self._actions:
                try:
                    self._actions.popleft()()
                except Exception:
                    log.exception("an internal error in actorflow")
        finally:
            self.is_open = False


class LocalNode(runtime.Runtime):
    """Made on its loop. Only `submit`, `put`, `post` and `run` may be called from other threads."""

    directory: Directory

    def __init__(self, settings: Settings, node_id: str | None = None) -> None:
        self.settings, self.job = settings, settings.job
        self.node_id = node_id or os.urandom(8).hex()
        self.site_id = (settings.joined and settings.manager) or self.node_id
        self.loop, self.thread_id = asyncio.get_running_loop(), threading.get_ident()
        self.turn = _Turn(self.loop)
        self.later = self.turn.later
        self.refusal: Failure | None = None  # Once it is stopping, the outcome of every call.
        self.workers: set[Worker] = set()
        self.actors: set[Actor] = set()
        self.copies: dict[str, str] = {}  # Where the files of a `runtime_env` are, by their path on the driver.
        self.parts: dict[type[Part], Any] = {}
        self.before_stop: list[Callable[[float], Coroutine[Any, Any, None]]] = []
        self._promised: set[ObjectRef[Any]] = set()
        self.printers: list[Callable[[output.Printed], None]] = [output.show] if settings.log_to_driver else []
        self.janitor = Janitor(self.node_id, settings.temp_dir)
        self.segments = Segments(self.janitor.scratch, self.janitor.start, lambda: self.post(self._keep_spares_briefly))
        self.calls = CallTable(self)
        self.names = Names(self)
        self._device_locks = machine.FileClaims(settings.manager)
        self.dispatcher = Dispatcher(self, scheduler := _scheduler_for(settings, self._device_locks))
        self.place: Callable[[Call], None] = self.dispatcher.enqueue
        self.placer = Placer(self)
        self.has_gpus = bool(scheduler.free_gpus)
        self._inbox: deque[Call | Callable[[], object]] = deque()
        self._woken = self._closed = False
        self._context = contextvars.Context()
        self.tasks = TaskSupervisor(self._fail)
        self.spawn = self.tasks.spawn
        self.storage = StoreConnection(settings.storage, settings.store_timeout, managed=settings.kind.is_managed)
        self.stop_cause = "the node was shut down before this call ended"
        self.on_fatal: Callable[[], object] = lambda: None  # Set by whoever opened it, to stop it.
        self._ended_actors: set[Actor] = set()
        self._no_actors = asyncio.Event()
        self._spare_timer: asyncio.TimerHandle | None = None
        self.watchdog = Watchdog(self.thread_id, self.post)

    def on_own_loop(self) -> bool:
        return threading.get_ident() == self.thread_id

    def post(self, item: Call | Callable[[], object]) -> None:
        """Accept a call or run an action on the loop, in order. Safe in a finalizer. A burst wakes the loop once."""
        self._inbox.append(item)
        if not self._woken:
            self._woken = True
            try:
                if self._closed:
                    self._drain_closed()
                elif threading.get_ident() == self.thread_id:
                    self.loop.call_soon(self._drain, context=self._context)
                else:
                    self.loop.call_soon_threadsafe(self._drain, context=self._context)
            except RuntimeError:  # The loop has closed.
                pass
            except BaseException:  # Ctrl-C came first, so the next post has to wake the loop.
                self._woken = False
                raise

    def submit(self, call: Call, /) -> None:
        line = self.turn.line
        if not line or self._inbox or threading.get_ident() == self.thread_id or not line.send(call):
            self.post(call)

    def catch_up(self) -> None:
        if self.on_own_loop() and not self.turn.is_open:
            contextvars.Context().run(self._drain)

    def _drain(self) -> None:
        self._woken = False
        inbox, accept = self._inbox, self.calls.accept
        with self.turn:
            for _ in range(len(inbox)):
                item = inbox.popleft()
                try:
                    accept(item) if isinstance(item, Call) else item()
                except Exception as error:
                    log.exception("an internal error in actorflow")
                    if isinstance(item, Call):
                        self.calls.finish(item, Failure.of(error))

    def _drain_closed(self) -> None:
        self._woken = False
        with suppress(IndexError):
            while True:
                if isinstance(item := self._inbox.popleft(), Call) and self.refusal:
                    item.settle(self.refusal)

    def put(self, payload: Payload) -> ObjectRef[Any]:
        return ObjectRef(payload)

    def _fail(self, cause: str) -> None:
        log.critical("the node is stopping, because %s", cause)
        self.stop_cause = f"the node has stopped, because {cause}"
        self.on_fatal()

    def part(self, kind: type[PartT]) -> PartT:
        """The node's one part of this kind, made when it is first needed. Parts stop in reverse order."""
        if kind not in self.parts:
            if self._closed:
                raise NodeDiedError("the node has stopped")
            self.parts[kind] = kind(self)
        part: PartT = self.parts[kind]
        return part

    def print(self, printed: output.Printed) -> None:
        for printer in self.printers:
            printer(printed)

    def allocation_of(self, request: Call) -> Allocation | None:
        """The resources held by whoever made a request."""
        if isinstance(request.caller, Actor):
            return request.caller.allocation
        return request.parent.allocation if request.parent and request.parent.backend else None

    def abandon_tasks_of(self, actor: Actor) -> None:
        """Cancel what an actor on this loop left running, as the end of a process would."""
        if not self._ended_actors:
            self.loop.call_later(0.01, self._cancel_abandoned)  # One look serves all that end together.
        self._ended_actors.add(actor)

    def _cancel_abandoned(self) -> None:
        actors, self._ended_actors = self._ended_actors, set()
        for task in asyncio.all_tasks() if actors else ():
            call = scope_of(task)
            if isinstance(call, Call) and call.actor in actors and call.actor and not call.actor.backend:
                task.cancel()

    def actor_gone(self, actor: Actor) -> None:
        self.actors.discard(actor)
        if not self.actors:
            self.actors.clear()  # A set gives its table back only then.
        if not self.actors and self.refusal:
            self._no_actors.set()

    def _keep_spares_briefly(self) -> None:
        if not self._spare_timer:
            self._spare_timer = self.loop.call_later(SPARE_SEGMENT_LIFE, self._drop_spares)

    def _drop_spares(self) -> None:
        self._spare_timer = None
        self.segments.drop_spares()

    def finish_first(self, ref: ObjectRef[Any]) -> None:
        """Do not stop before this ref is done. Callable from any thread."""
        self._promised.add(ref)
        ref._when_done(lambda: self._promised.discard(ref))

    def _stoppers(self) -> list[Callable[[float], Coroutine[Any, Any, None]]]:
        return [*self.before_stop, *(part.stop for part in reversed(self.parts.values())), self.storage.close]

    async def stop(self, grace: float) -> None:
        self._drain()
        if promised := [ref._done() for ref in list(self._promised)]:
            await asyncio.wait(promised, timeout=max(grace, 5))
        stopped: set[object] = set()
        # A part may be made while others stop.
        while stop := next((s for s in self._stoppers() if s not in stopped), None):
            stopped.add(stop)
            try:
                await stop(grace)
            except Exception as error:
                log.error("the node did not stop cleanly:\n%s", describe(error))
        for actor in list(self.actors):
            busy_plain_process = isinstance(actor.backend, Worker) and actor.backend.serial and actor.backend.calls
            actor.end("ended with its node", 0 if busy_plain_process else EXIT_GRACE)
        self.refusal = Failure.of(NodeDiedError(self.stop_cause))
        for call in list(self.calls.live):
            self.calls.cancel(call, True, False, self.refusal)
        for worker in list(self.workers):
            if not worker.actor:
                worker.close(1 if worker.ready else 0)
        closed = asyncio.Event()
        self.dispatcher.loop_backend.close(1, closed.set)
        self.dispatcher.thread_backend.close(0, lambda: None)
        await closed.wait()
        if self.actors:
            await self._no_actors.wait()
        await asyncio.gather(*(worker.exited for worker in self.workers))
        self._cancel_abandoned()
        await self.tasks.stop()
        self._drain()
        self._closed = True
        self._drain_closed()
        pinned.clear()
        self.dispatcher.stop()
        self.placer.stop()
        self._device_locks.close()
        self.watchdog.stop()
        self.janitor.close()
        await asyncio.sleep(0)  # Transports close on the next turn.


def _scheduler_for(settings: Settings, device_locks: machine.FileClaims) -> Scheduler:
    cpus = machine.count_cpus() if settings.num_cpus is None else settings.num_cpus
    other = {"memory": machine.count_memory(), **dict(settings.resources)}
    return Scheduler(
        round(cpus * UNIT),
        machine.find_gpus(settings.num_gpus) if settings.gpus is None else settings.gpus,
        {name: round(amount * UNIT) for name, amount in other.items()},
        settings.max_workers or max(64, int(4 * cpus)),
        device_locks,
    )

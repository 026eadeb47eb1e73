"""Running many attempts at once in this process: as tasks on its loop, or on threads."""

from __future__ import annotations

import asyncio
import contextvars
import gc
import queue
import threading
import types
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from actorflow._execution.runner import CallRunner, failure_of, run_blocking
from actorflow._model import runtime
from actorflow._model.call_state import Call, Result
from actorflow._model.objects import Failure

OnEnd = Callable[[Call, Result], None]
_ATTEMPT = "actorflow-call"


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class InProcessBackend(CallRunner):
    """The base of the two back ends that run attempts in their owner's own process."""

    on_end: OnEnd

    def accepts_calls(self) -> bool:
        return True


class LoopBackend(InProcessBackend):
    """Runs each attempt as a task on the running loop."""

    def __init__(self, on_end: OnEnd) -> None:
        self.on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Call, asyncio.Task[None]] = {}

    def start(self, calls: Sequence[Call]) -> None:
        for call in calls:
            attempt = self._attempt(call)
            attempt.send(None)  # Into its `try`: a task cancelled before its first step would not report its end.
            # Not by the loop's factory, which may be eager and run the call in the middle of the node's own work.
            self._tasks[call] = asyncio.Task(attempt, loop=self._loop, name=_ATTEMPT, context=runtime.new_context())

    async def _attempt(self, call: Call) -> None:
        try:
            await _pause()
            result = await self.run_async(call)
        except asyncio.CancelledError as error:
            result = failure_of(call, error)
        except GeneratorExit as error:
            if asyncio.current_task(self._loop) is not self._tasks[call]:
                raise  # The user did not raise it: this coroutine is being collected.
            result = failure_of(call, error)
        del self._tasks[call]
        self.on_end(call, result)

    def interrupt(self, call: Call, force: bool) -> None:
        if task := self._tasks.get(call):
            task.cancel()

    def close(self, grace: float, done: Callable[[], object]) -> None:
        """Cancel what still runs, run the actor's `__aexit__`, and then call `done`."""
        if self._tasks or self.entered:
            self._closing = self._loop.create_task(self._close(grace, done), context=runtime.new_context())
        else:
            self.instance = None
            done()

    async def _close(self, grace: float, done: Callable[[], object]) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=grace)
        await asyncio.wait([leaving := asyncio.ensure_future(self.exit_instance())], timeout=grace)
        leaving.cancel()
        done()


def scope_of(task: asyncio.Task[Any]) -> runtime.Scope | None:
    """The call whose code started `task`. `Task.get_context` would do, from Python 3.12."""
    if task.get_name() is _ATTEMPT:
        return None
    context = next((item for item in gc.get_referents(task) if isinstance(item, contextvars.Context)), None)
    return context.get(runtime.scope) if context else None


class ThreadBackend(InProcessBackend):
    """Runs attempts on daemon threads, which cannot be stopped and so must not keep the process from ending.

    Its owner limits how many run at once. Threads are used again, so an actor that takes one call at a time stays on
    one thread.
    """

    def __init__(self, on_end: OnEnd, post: Callable[[Callable[[], None]], None]) -> None:
        self.on_end, self._post = on_end, post
        self._queue: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._idle = 0

    def start(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._queue.put(call)
            with self._lock:
                if self._idle:
                    self._idle -= 1
                    continue
            thread = threading.Thread(target=self._serve, name="actorflow-call", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _serve(self) -> None:
        with closing(asyncio.Runner()) as runner:  # It makes a loop only if a call needs one.
            while self._attempt(self._queue.get(), runner):
                pass

    def _attempt(self, call: Call | None, runner: asyncio.Runner) -> bool:
        if call is None:
            return False
        result = run_blocking(self, call, runner)
        if call.stop_reason and isinstance(result, Failure):
            result.seen()  # The caller has its answer, and the node may be gone.
        with self._lock:
            self._idle += 1
        self._post(lambda: self.on_end(call, result))
        return True

    def interrupt(self, call: Call, force: bool) -> None:
        """A thread cannot be stopped."""

    def close(self, grace: float, done: Callable[[], object]) -> None:
        for _ in list(self._threads):
            self._queue.put(None)
        done()

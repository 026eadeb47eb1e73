"""Running one attempt of a call in this process, and turning whatever happens into its outcome."""

from __future__ import annotations

import asyncio
import contextvars
import gc
import inspect
import logging
import os
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import closing, suppress
from typing import Any, NoReturn, TypeVar

from actorflow._core import observing, runtime, streams
from actorflow._core.calls import CREATE, Call
from actorflow._core.objects import NONE, Failure, Outcome, Payload, pack, unpack, value_of
from actorflow._wire.errors import describe
from actorflow.exceptions import TaskCancelledError

T = TypeVar("T")
Result = Outcome | list[Payload]
OnEnd = Callable[[Call, Result], None]
_ATTEMPT = "actorflow-call"
log = logging.getLogger("actorflow")


class ActorExit(BaseException):
    """Raised by `exit_actor`."""


def failure_of(call: Call, error: BaseException) -> Failure:
    label = call.plan.label
    if isinstance(error, asyncio.CancelledError):
        return Failure.of(TaskCancelledError(f"{label} was cancelled"))
    if isinstance(error, ActorExit):
        return Failure(NONE, Failure.QUIT, None)
    if isinstance(error, SystemExit):
        return Failure.of(error, Failure.EXIT, label)
    return Failure.of(error, Failure.ERROR if isinstance(error, Exception) else Failure.FINAL, label)


def _count_fork() -> None:
    global _forks
    _forks += 1


_forks = 0
os.register_at_fork(after_in_child=_count_fork)


def _end_child(error: BaseException | None) -> NoReturn:
    """The call forked, and this is its child. It ends as a script would, before it can act as a second node."""
    code = error.code if isinstance(error, SystemExit) else None if error is None else describe(error)
    with suppress(Exception):
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 255 if isinstance(code, int) else code is not None)


class Occupant:
    """Runs calls of functions, or of the one actor that its first call creates."""

    instance: Any = None
    entered = False
    pack = staticmethod(pack)

    def _invoke(self, call: Call) -> tuple[Any, Any]:
        """Call the code. Also gives the stream that a generator's items should go to."""
        plan = call.plan
        function = plan.code.load() if plan.code else getattr(self.instance, plan.method or "")
        args, kwargs = unpack(call.args)
        if call.deps:
            args = list(args)
            for place, ref in call.deps:
                holder: Any = args if isinstance(place, int) else kwargs
                holder[place] = value_of(ref._outcome)
        sink = kwargs.pop(streams.SINK)[0] if plan.streams else None
        if call.trace:
            observing.enter(call.trace)
        return function(*args, **kwargs), sink

    def _result(self, call: Call, value: Any) -> Result:
        plan = call.plan
        if plan.kind == CREATE:
            self.instance = value
            return NONE
        if value is None and plan.returns < 2:
            return NONE
        try:
            if plan.returns < 2:
                return self.pack(value, plan.the_result)
            if len(values := list(value)) != plan.returns:
                raise ValueError(f"{plan.label} returned {len(values)} values, but num_returns is {plan.returns}")
            return [self.pack(item, plan.the_result) for item in values]
        except BaseException as error:  # The work is done, and doing it again would end the same way.
            return Failure.of(error, Failure.FINAL, plan.label)

    def run(self, call: Call) -> Result:
        runtime.scope.set(call)
        forks = _forks
        try:
            value, sink = self._invoke(call)
            if sink is not None:
                streams.pour(value, sink)
                value = None
        except BaseException as error:
            return failure_of(call, error) if forks == _forks else _end_child(error)
        return self._result(call, value) if forks == _forks else _end_child(None)

    async def run_async(self, call: Call) -> Result:
        runtime.scope.set(call)
        forks = _forks
        try:
            value, sink = self._invoke(call)
            if sink is not None:
                await streams.pour_async(value, sink)
                value = None
            elif inspect.iscoroutine(value):
                value = await value
            elif call.plan.options.is_context_manager:
                await value.__aenter__()
                self.entered = True
        except GeneratorExit:
            raise
        except BaseException as error:
            return failure_of(call, error) if forks == _forks else _end_child(error)
        return self._result(call, value) if forks == _forks else _end_child(None)

    async def leave(self) -> None:
        instance, self.instance = self.instance, None
        if self.entered:
            self.entered = False
            try:
                await instance.__aexit__(None, None, None)
            except (Exception, SystemExit) as error:
                log.error("%s failed while it was ending:\n%s", type(instance).__name__, describe(error))


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class LoopHost(Occupant):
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
            self._tasks[call] = asyncio.Task(attempt, loop=self._loop, name=_ATTEMPT, context=contextvars.Context())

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
        """Cancel what still runs, let the actor leave, and then call `done`."""
        if self._tasks or self.entered:
            self._closing = self._loop.create_task(self._close(grace, done), context=contextvars.Context())
        else:
            self.instance = None
            done()

    async def _close(self, grace: float, done: Callable[[], object]) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=grace)
        await asyncio.wait([leaving := asyncio.ensure_future(self.leave())], timeout=grace)
        leaving.cancel()
        done()


def scope_of(task: asyncio.Task[Any]) -> runtime.Scope | None:
    """The call whose code started `task`. `Task.get_context` would do, from Python 3.12."""
    if task.get_name() is _ATTEMPT:
        return None
    context = next((item for item in gc.get_referents(task) if isinstance(item, contextvars.Context)), None)
    return context.get(runtime.scope) if context else None


class ThreadHost(Occupant):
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
        if call.verdict and isinstance(result, Failure):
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


def run_blocking(occupant: Occupant, call: Call, runner: asyncio.Runner) -> Result:
    """Run one attempt to its end on this thread, in a context of its own."""
    if call.plan.options.is_async:
        loop = runner.get_loop()
        try:
            return run_to_end(loop, occupant.run_async(call))
        except (GeneratorExit, asyncio.CancelledError) as error:
            return failure_of(call, error)
        finally:
            cancel_leftovers(loop)  # They would go on in the middle of the next call.
    return contextvars.Context().run(occupant.run, call)


def cancel_leftovers(loop: asyncio.AbstractEventLoop) -> None:
    if leftovers := asyncio.all_tasks(loop):
        for task in leftovers:
            task.cancel()
        with suppress(asyncio.CancelledError):
            run_to_end(loop, asyncio.wait(leftovers, timeout=1))


def run_to_end(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    return run_until(loop.create_task(work, context=contextvars.Context()))


def run_until(future: asyncio.Future[T]) -> T:
    loop = future.get_loop()
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        # asyncio lets these two out of any task that raises them. Whoever awaits that task still gets them.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    return future.result()

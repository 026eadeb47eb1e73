"""Tasks behind the standard library's `Executor` interface."""

from __future__ import annotations

import concurrent.futures
import contextvars
import functools
import inspect
import itertools
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from actorflow._api import context, core
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.objects import ObjectRef
from actorflow.exceptions import NodeDiedError
from actorflow.util._common import can_block

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_PER_CPU = 8  # Enough to keep workers busy, and few enough that most of a long backlog can be cancelled.
_LENDING_ROUND = 0.05  # How soon a thread that waits on refs notices a call submitted since.


@core.remote
def _call(work: Callable[[], Any]) -> Any:
    return work()


@core.remote
async def _call_async(work: Callable[[], Any]) -> Any:
    return await work()


def _call_each(fn: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return list(itertools.starmap(fn, chunk))


class Executor(concurrent.futures.Executor):
    """Runs each function as a task with these options. Lambdas, closures and `async def` functions work too.

    At most `max_workers` calls are handed to the node at a time, by default eight for each CPU. The rest wait here,
    and only those can be cancelled.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if "num_returns" in options:
            raise TypeError("'num_returns' is not supported by an Executor, whose futures hold one result")
        _call.options(**options)  # A wrong option is refused here, not at each call.
        self._options = options
        if max_workers is None:
            max_workers = _CALLS_PER_CPU * max(math.ceil(context.cluster_resources().get("CPU", 0)), 1)
        self._max_workers = opts.whole(1)("max_workers", max_workers)
        self._lock = threading.RLock()
        self._backlog: deque[tuple[Future[Any], Callable[[], ObjectRef[Any]]]] = deque()
        self._running: dict[ObjectRef[Any], Future[Any]] = {}
        # A call that has ended, with the future of its value; or None, when the backlog has grown.
        self._events: queue.SimpleQueue[tuple[ObjectRef[Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        task = _call_async if inspect.iscoroutinefunction(fn) else _call
        task = task.options(**{"name": getattr(fn, "__name__", "executor"), **self._options})
        work = core.put(functools.partial(fn, *args, **kwargs))  # Copied now: the caller may change its arguments.
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("this executor has been shut down, and takes no more calls")
            if self._thread is None:
                # In the caller's context, so that the tasks are its children and it can lend them its CPU.
                serve = functools.partial(self._serve, context.get_runtime_context().get_task_id() is not None)
                thread = threading.Thread(
                    target=contextvars.copy_context().run, args=(serve,), name="actorflow-executor"
                )
                thread.start()
                self._thread = thread
            self._backlog.append((future, functools.partial(task.remote, work)))
        self._events.put(None)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Like the built-in `map`. Each task of a plain function takes `chunksize` items."""
        if opts.whole(1)("chunksize", chunksize) == 1 or inspect.iscoroutinefunction(fn):
            return super().map(fn, *iterables, timeout=timeout, **options)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(functools.partial(_call_each, fn), chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed, thread = True, self._thread
            waiting = [future for future, _ in self._backlog]
        for future in waiting if cancel_futures else ():
            future.cancel()
        if wait and thread and can_block():
            thread.join()
        elif wait and (not all(future.done() for future in waiting) or self._running):
            raise RuntimeError("waiting here would block the node's own event loop; await the futures first")

    def _serve(self, in_task: bool) -> None:
        """Start calls and settle their futures until there are none. Callbacks run on this thread, and may block."""
        while True:
            with self._lock:
                if not self._backlog and not self._running:
                    self._thread = None
                    return
            while self._backlog and len(self._running) < self._max_workers:
                self._start(*self._backlog[0])
                with self._lock:
                    self._backlog.popleft()  # Only now, so that `shutdown` always finds it in one place or the other.
            if not self._running:
                continue
            # A task that waits on a future keeps its CPU, which only a wait on the refs lends.
            while in_task and self._events.empty() and runtime.active:
                if core.wait(list(self._running), timeout=_LENDING_ROUND)[0]:
                    break
            if event := self._events.get():
                self._finish(*event)

    def _start(self, future: Future[Any], call: Callable[[], ObjectRef[Any]]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                if not runtime.active:
                    raise NodeDiedError("the node was shut down before this call started")
                ref = call()
            except Exception as error:
                future.set_exception(error)
            else:
                self._running[ref] = future
                ref.future().add_done_callback(lambda value: self._events.put((ref, value)))

    def _finish(self, ref: ObjectRef[Any], value: Future[Any]) -> None:
        future = self._running.pop(ref)
        if (error := value.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(value.result())

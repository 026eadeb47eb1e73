"""The thread on which a client talks to the store, so that any thread or event loop can use that client.

The thread starts with the first call. It is stopped before a `fork`, because a child that inherits an open SQLite file
believes that it holds its parent's locks, and could lose commits. Each process starts another when it needs one.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from actorflow.exceptions import StoreError
from actorflow.workflow._client.options import DEFAULTS, ClientOptions

if TYPE_CHECKING:
    from actorflow.workflow._client.services import Services

T = TypeVar("T")
_CLOSE_GRACE = 5.0
_CLOSED = "the client has been closed"


class _Job(NamedTuple):
    """One call. If it `only_waits`, it changes nothing, and so may be interrupted and begun again."""

    work: Callable[[Services], Awaitable[Any]]
    only_waits: bool
    outcome: Future[Any]

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # Its caller has given up.
            self.outcome.set_exception(error)


class _DaemonExecutor(ThreadPoolExecutor):
    """Runs each function on a thread of its own. Unlike its base, it still works once the main thread has ended."""

    def __init__(self) -> None:
        super().__init__()
        self._running: set[threading.Thread] = set()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)
            self._running.discard(thread)

        thread = threading.Thread(target=run, name="actorflow-client-call", daemon=True)
        self._running.add(thread)
        thread.start()
        return outcome

    def join(self, timeout: float | None) -> None:
        for thread in list(self._running):
            thread.join(timeout)


class _Thread:
    """An event loop with a client's `Services`, from its first job until it is stopped."""

    def __init__(self, url: str, options: ClientOptions) -> None:
        self._url, self._options = url, options
        self._loop = asyncio.new_event_loop()
        self._services: Services | None = None
        self._jobs: dict[asyncio.Task[None], _Job] = {}
        self._stopping: asyncio.Future[float | None] = self._loop.create_future()  # With the grace for writes.
        self.interrupted: list[_Job] = []  # Once it has stopped: the jobs that had not ended.
        self._thread = threading.Thread(target=self._run, name="actorflow-client", daemon=True)
        self._thread.start()

    def is_usable(self) -> bool:
        return self._thread.is_alive() and not (self._services and self._services.has_failed)

    def submit(self, job: _Job) -> None:
        self._loop.call_soon_threadsafe(self._begin, job, context=contextvars.Context())

    def stop_soon(self, grace: float | None) -> None:
        """Interrupt the jobs that only wait, give the others `grace` seconds, and disconnect."""
        with suppress(RuntimeError):  # It has stopped already.
            self._loop.call_soon_threadsafe(self._stop, grace)

    def _stop(self, grace: float | None) -> None:
        if not self._stopping.done():
            self._stopping.set_result(grace)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        executor = _DaemonExecutor()
        self._loop.set_default_executor(executor)
        try:
            self._loop.run_until_complete(self._serve())
            executor.join(self._stopping.result())
        finally:
            self._loop.close()
        _threads.discard(self)

    async def _serve(self) -> None:
        grace = await self._stopping
        if writes := [task for task, job in self._jobs.items() if not job.only_waits]:
            await asyncio.wait(writes, timeout=grace)
        self.interrupted = [job for task, job in self._jobs.items() if task.cancel()]
        await asyncio.gather(*self._jobs, return_exceptions=True)
        if self._services:
            await self._services.close()

    def _begin(self, job: _Job) -> None:
        task = self._loop.create_task(self._perform(job))
        self._jobs[task] = job
        task.add_done_callback(self._jobs.pop)

        def cancel_if_given_up(outcome: Future[Any]) -> None:
            if outcome.cancelled():
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(task.cancel)

        job.outcome.add_done_callback(cancel_if_given_up)

    async def _perform(self, job: _Job) -> None:
        try:
            if not self._services:
                from actorflow.workflow._client.services import (  # Here, it holds up no caller's loop.
                    Services,
                )

                self._services = Services(self._url, self._options)
            value = await job.work(self._services)
        except Exception as error:
            job.fail(error)
        else:
            with suppress(InvalidStateError):  # Its caller has given up.
                job.outcome.set_result(value)


class ClientThread:
    """Runs a client's calls. Safe on any thread, and in a forked child."""

    _thread: _Thread | None = None
    _is_closed = False

    def __init__(self, url: str, options: ClientOptions = DEFAULTS) -> None:
        self.url, self._options = url, options

    def submit(self, work: Callable[[Services], Awaitable[T]], only_waits: bool = False) -> Future[T]:
        """Begin a call. Cancelling the future cancels it."""
        job = _Job(work, only_waits, Future())
        with _lock:
            if self._is_closed:
                raise StoreError(_CLOSED)
            self._enqueue(job)
            _callers[job.outcome] = self
        job.outcome.add_done_callback(lambda outcome: _callers.pop(outcome, None))
        return job.outcome

    def _enqueue(self, job: _Job) -> None:
        """Give a job to the thread, which is started if need be. The lock must be held."""
        if not (self._thread and self._thread.is_usable()):
            interrupted = _stop([self._thread], None) if self._thread else []
            self._thread = _Thread(self.url, self._options)
            _threads.add(self._thread)
            for earlier in interrupted:
                self._thread.submit(earlier)
        self._thread.submit(job)

    def call(self, work: Callable[[Services], Awaitable[T]], only_waits: bool = False) -> T:
        """Make a call, and block until it has ended."""
        outcome = self.submit(work, only_waits)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # In case of Ctrl-C.

    def close(self) -> None:
        """Disconnect. Calls that still wait raise `StoreError`."""
        with _lock:
            self._is_closed = True
            if self._thread:
                for job in _stop([self._thread], _CLOSE_GRACE):
                    job.fail(StoreError(_CLOSED))

    def __del__(self) -> None:
        if self._thread:
            self._thread.stop_soon(_CLOSE_GRACE)


_lock = threading.Lock()  # Held while a job is submitted or a thread is stopped, and across a fork.
_threads: set[_Thread] = set()
_callers: dict[Future[Any], ClientThread] = {}  # The client of each call that has not ended.
_interrupted: list[_Job] = []  # By the fork that is under way.


def _stop(threads: list[_Thread], grace: float | None) -> list[_Job]:
    """Stop these threads, and give the jobs that they had not ended."""
    jobs = []
    for thread in threads:
        thread.stop_soon(grace)
    for thread in threads:
        thread.join()
        jobs += thread.interrupted
        thread.interrupted = []
    return jobs


def _before_fork() -> None:
    _lock.acquire()
    _interrupted.extend(_stop(list(_threads), None))


def _after_fork_in_parent() -> None:
    jobs = list(_interrupted)
    _interrupted.clear()
    try:
        for job in jobs:
            if client := _callers.get(job.outcome):
                client._enqueue(job)
    finally:
        _lock.release()


def _after_fork_in_child() -> None:
    _interrupted.clear()
    _callers.clear()
    _lock.release()


@atexit.register
def _at_exit() -> None:
    with _lock:
        _stop(list(_threads), _CLOSE_GRACE)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)

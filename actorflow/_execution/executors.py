"""Running plain tasks on a `concurrent.futures.Executor` of the user's, in place of workers."""

from __future__ import annotations

import asyncio
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._execution.runner import CallRunner, Result, run_blocking
from actorflow._format.naming import PYTHON, require_python
from actorflow._format.values import LARGE, dumps
from actorflow._model.calls import TASK, Call, CallSpec, Code, SpecKey
from actorflow._model.objects import Failure, ObjectRef, Payload, SerializedValue
from actorflow._model.settings import ExecutorFactory
from actorflow._model.strategies import InGroup
from actorflow._system import decimals
from actorflow.exceptions import SerializationError, TaskCancelledError, WorkerCrashedError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

Parts = list[bytes]  # A pickle and its buffers.


def load_factory(factory: ExecutorFactory) -> Callable[[], object]:
    module, _, attribute = factory.name.partition(":")
    if factory.folder not in sys.path:
        sys.path.append(factory.folder)
    found: Callable[[], object] | None = getattr(importlib.import_module(module), attribute, None) if module else None
    if not callable(found):
        raise ValueError(f"--executor must be MODULE:FACTORY, a function that makes an Executor, not {factory.name!r}")
    return found


def require_executor(given: object) -> Executor:
    if not isinstance(given, Executor):
        hint = "; write client.get_executor()" if hasattr(given, "get_executor") else ""
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(given).__name__}{hint}")
    return given


def _parts(payload: Any) -> Parts:
    if isinstance(payload, bytes):
        return [payload]
    return [bytes(view) for view in payload.segment.views()] if payload.segment else [payload.data]


class _Inline(NamedTuple):
    """In place of a segment, in a process that has no node."""

    parts: Parts

    def views(self) -> list[memoryview]:
        return [memoryview(part) for part in self.parts]


def _inline(parts: Parts) -> Payload:
    return SerializedValue(b"", (), _Inline(parts))  # type: ignore[arg-type]


class _Lodger(CallRunner):
    @staticmethod
    def pack(value: object, what: str, parts: Any = None) -> Payload:
        try:
            pickled = dumps(value)
        except Exception as error:
            raise SerializationError(f"{what} cannot be pickled: {error}") from None
        if isinstance(pickled, bytes):
            return pickled
        if pickled.shared:
            raise SerializationError(
                f"{what} holds a ref or an actor's handle, which cannot come back from an executor"
            )
        return _inline([pickled.data(), *map(bytes, pickled.buffers)])


@functools.lru_cache(maxsize=256)
def _spec(key: SpecKey, code: tuple[bytes, ...]) -> CallSpec:
    return CallSpec.from_key(key, Code(payload=_inline(list(code))))


def attempt(python: str, request: bytes, nonce: str) -> bytes:
    """Runs in the executor. Dask would look for its keys in anything but bytes, and reuse results without a nonce."""
    require_python(python, "this task")
    key, code, args, values, number, tag, decimal_settings = pickle.loads(request)
    decimals.adopt(decimal_settings)
    call = Call(_spec(key, tuple(code)), _inline(args), ObjectRef())
    call.deps, call.attempt, call.tag = [(place, ObjectRef(_inline(parts))) for place, parts in values], number, tag
    with closing(asyncio.Runner()) as runner:
        result = run_blocking(_Lodger(), call, runner)
    if isinstance(result, Failure):
        result.seen()
        return pickle.dumps((result.kind, [_parts(result.payload)]))
    return pickle.dumps((None, [_parts(item) for item in (result if isinstance(result, list) else [result])]))


class ExecutorBackend:
    def __init__(self, node: LocalNode) -> None:
        given = node.settings.executor
        self._node, self._place_here, self._owned = node, node.place, isinstance(given, ExecutorFactory)
        self._executor = require_executor(load_factory(given)() if isinstance(given, ExecutorFactory) else given)
        self._futures: dict[Call, Future[bytes]] = {}
        node.place = self._place

    def _place(self, call: Call) -> None:
        """What needs this node's own resources, processes or refs stays with it."""
        spec, needs = call.spec, call.spec.needs
        payloads = (
            call.args,
            spec.code and needs.in_worker and spec.code.payload(),
            *(r._outcome for _, r in call.deps),
        )
        stays = spec.kind != TASK or not needs.in_worker or needs.gpu or needs.other or spec.options.max_calls
        if stays or spec.options.runtime_env or isinstance(spec.options.scheduling_strategy, InGroup):
            return self._place_here(call)
        if any(isinstance(payload, SerializedValue) and payload.refs for payload in payloads):
            return self._place_here(call)
        return self.start((call,))

    def start(self, calls: Sequence[Call]) -> None:
        for call in calls:
            assert call.spec.code
            values = [(place, _parts(ref._outcome)) for place, ref in call.deps]
            request = (
                call.spec.key,
                _parts(call.spec.code.payload()),
                _parts(call.args),
                values,
                call.attempt,
                call.tag,
                decimals.settings,
            )
            try:
                future = self._executor.submit(attempt, PYTHON, pickle.dumps(request, 5), os.urandom(12).hex())
            except Exception as error:
                (future := Future()).set_exception(error)
            self._futures[call], call.backend = future, self
            self._node.calls.started(call)
            future.add_done_callback(functools.partial(self._done, call))

    def _done(self, call: Call, future: Future[bytes]) -> None:
        self._node.post(lambda: self._node.calls.ended(call, self._read(call, self._futures.pop(call))))

    def _read(self, call: Call, future: Future[bytes]) -> Result:
        label = call.spec.label
        if future.cancelled():
            return Failure.of(TaskCancelledError(f"{label} was cancelled by its executor"))
        if error := future.exception():  # The task's own errors are in the result, so this is the executor's.
            crash = WorkerCrashedError(f"the executor failed to run {label}: {type(error).__name__}: {error}")
            return Failure.of(crash, Failure.CRASH, label)
        kind, items = pickle.loads(future.result())
        try:
            payloads: list[Payload] = [
                parts[0]
                if len(parts) == 1 and len(parts[0]) < LARGE
                else SerializedValue(b"", (), self._node.segments.write(parts[:1], parts[1:]))
                for parts in items
            ]
        except Exception as error:  # No room for it here.
            return Failure.of(error, label=label)
        if kind is not None:
            return Failure(payloads[0], kind, label)
        return payloads if call.spec.returns > 1 else payloads[0]

    def interrupt(self, call: Call, force: bool) -> None:
        """Only the executor knows whether a task that has started can still be stopped."""
        if future := self._futures.get(call):
            future.cancel()

    async def stop(self, grace: float) -> None:
        if self._owned:
            self._executor.shutdown(wait=False)

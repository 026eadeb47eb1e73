"""The way from any thread, loop, worker or body to the node's loop, where all workflow logic runs."""

from __future__ import annotations

import asyncio
import functools
import importlib
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from actorflow._execution import waiting
from actorflow._model import runtime
from actorflow._model.calls import TASK, Call, CallSpec, Code, ask
from actorflow._model.objects import NONE, ObjectRef, value_of
from actorflow._model.options import Options
from actorflow._node.node import LocalNode
from actorflow._store.records import waits_for_store
from actorflow.exceptions import NodeDiedError

_MOVE_A_RUN = ("send", "cancel", "resume", "fork")
_loaded: dict[str, type] = {}
_importing: weakref.WeakKeyDictionary[LocalNode, asyncio.Lock] = weakref.WeakKeyDictionary()
in_transaction: ContextVar[bool] = ContextVar("actorflow_in_transaction", default=False)


async def load_part(node: Any, module: str, name: str) -> Any:
    """Importing the store takes a good part of a second, so it is done when first needed, and off the loop.

    Callers go on in the order in which they came.
    """
    if (kind := _loaded.get(module)) is None or (node in _importing and _importing[node].locked()):
        async with _importing.setdefault(node, asyncio.Lock()):
            kind = _loaded.get(module) or getattr(await asyncio.to_thread(importlib.import_module, module), name)
            _loaded[module] = kind
    return node.part(kind)


def load_runs(node: LocalNode) -> Awaitable[Any]:
    return load_part(node, "actorflow.workflow._engine.runs", "Runs")


async def _perform(node: LocalNode, in_step: bool, method: str | Callable[..., Awaitable[Any]], *args: Any) -> Any:
    token = waits_for_store.set(
        in_step
    )  # A step waits for the store as its run does, so that an outage is never its failure.
    try:
        return await (getattr(await load_runs(node), method)(*args) if isinstance(method, str) else method(node, *args))
    finally:
        waits_for_store.reset(token)


def _relayed(node: LocalNode, request: Call, *args: Any) -> Awaitable[Any]:
    return _perform(node, *args)


class _Errand:
    """A request from another thread or from a worker. Within one process nothing is copied."""

    def __init__(self, method: Any, args: tuple[Any, ...]) -> None:
        node, in_step = runtime.current(), _is_in_step()
        self._trail = within.trail if (within := runtime.scope.get()) else None
        self._task: asyncio.Task[Any] | None = None
        self._node = node if isinstance(node, LocalNode) else None
        self.ref: ObjectRef[Any] = ObjectRef() if self._node else ask(None, _relayed, in_step, method, *args)
        if self._node:
            self._node.post(functools.partial(self._begin, self._node, (in_step, method, *args)))
            if self._node.refusal:
                raise self._node.refusal.error()

    def _begin(self, node: LocalNode, request: tuple[Any, ...]) -> None:
        self._task = node.spawn(self._run(node, request))
        self._task.add_done_callback(lambda _: self.ref._settle(NONE))

    async def _run(self, node: LocalNode, request: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        runtime.scope.set(self._trail)
        try:
            return await _perform(node, *request), None
        except Exception as error:
            return None, error

    def result(self) -> Any:
        if not self._task:
            return value_of(self.ref._outcome)
        if self._task.cancelled():
            raise NodeDiedError("the node was shut down before this call ended")
        value, error = self._task.result()
        if error:
            raise error
        return value

    def abandon(self) -> None:
        if self._node and self.ref._outcome is None:
            self._node.post(lambda: self._task and self._task.cancel())


def refuse_in_transaction() -> None:
    if in_transaction.get():
        raise RuntimeError("a transactional step cannot make a durable call, which would wait for its own transaction")


def _is_in_step() -> bool:
    refuse_in_transaction()
    return getattr(runtime.scope.get(), "tag", None) is not None


async def on_node(method: str | Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Await a method of the node's `Runs`, or a function of the node."""
    node = runtime.current()
    if isinstance(node, LocalNode) and node.on_own_loop():
        if (within := runtime.scope.get()) and within.is_body:
            raise within.refuse(f"it uses the store directly ({method}), which cannot be replayed; do that in a step")
        if within and within.trail and method in _MOVE_A_RUN:  # In a durable actor's handler, it may undo something.
            within.trail.follow(f"Run.{method}")
        return await _perform(node, _is_in_step(), method, *args)
    errand = _Errand(method, args)
    try:
        await errand.ref
    finally:
        errand.abandon()
    return errand.result()


def blocking(name: str, instead: str, method: str | Callable[..., Awaitable[Any]], *args: Any) -> Any:
    runtime.refuse_on_loop(f"workflow.{name}()", instead)
    errand = _Errand(method, args)
    try:
        waiting.block([errand.ref], 1, None)
    finally:
        errand.abandon()
    return errand.result()


@functools.lru_cache(maxsize=1024)
def step_spec(name: str, function: Callable[..., Awaitable[Any]]) -> CallSpec:
    """The plan of a step that runs a function of our own."""
    return CallSpec(TASK, Code(function), name, Options(mode="loop", is_async=True, max_retries=1))


async def _as_step(method: str, *args: Any) -> Any:
    return await on_node(method, *args)


async def anywhere(method: str, *args: Any) -> Any:
    """Like `on_node`, and in a body as a recorded step."""
    if (within := runtime.scope.get()) and within.is_body:
        return await within.step(step_spec(f"Run.{method}", _as_step), (method, *args), {})
    return await on_node(method, *args)

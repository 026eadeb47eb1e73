"""Calling a function on the node's loop, where all workflow logic runs, from any thread, loop or worker."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple, cast

from actorflow._execution import waiting
from actorflow._model import runtime
from actorflow._model.call_state import Call
from actorflow._model.calls import ask
from actorflow._model.objects import NONE, ObjectRef, value_of
from actorflow._model.scope import current_tag
from actorflow._node.node import LocalNode
from actorflow._store.records import waits_for_store
from actorflow.exceptions import NodeDiedError

if TYPE_CHECKING:
    from actorflow.workflow._engine.runs import Runs

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
in_transaction: ContextVar[bool] = ContextVar("actorflow_in_transaction", default=False)


@functools.cache
def _runs_class() -> type[Runs]:
    from actorflow.workflow._engine.runs import Runs  # Not before it is needed, to keep start-up light.

    return Runs


def runs_of(node: LocalNode) -> Runs:
    """The node's operations on runs, with its engine."""
    return node.part(_runs_class())


async def _perform(node: LocalNode, in_step: bool, function: Callable[..., Awaitable[T]], *args: object) -> T:
    # A step waits for the store as its run does, so that an outage is never its failure.
    token = waits_for_store.set(in_step)
    try:
        return await function(node, *args)
    finally:
        waits_for_store.reset(token)


def _relayed(
    node: LocalNode, request: Call, in_step: bool, function: Callable[..., Awaitable[T]], *args: object
) -> Awaitable[T]:
    return _perform(node, in_step, function, *args)


class _CrossThreadCall(Generic[T]):
    """A call from another thread or from a worker. Within one process nothing is copied.

    `ref` is done when the call is.
    """

    def __init__(self, function: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> None:
        node, within = runtime.current(), runtime.scope.get()
        self._function, self._args = function, args
        self._in_step = _is_in_step()
        self._trail = within.trail if within else None
        self._task: asyncio.Task[T | None] | None = None
        self._error: Exception | None = None
        self._node = node if isinstance(node, LocalNode) else None
        self.ref: ObjectRef[Any]
        if not self._node:
            self.ref = ask(None, _relayed, self._in_step, function, *args)
            return
        self.ref = ObjectRef()
        self._node.post(functools.partial(self._begin, self._node))
        if self._node.refusal:
            raise self._node.refusal.error()

    def _begin(self, node: LocalNode) -> None:
        self._task = node.spawn(self._run(node))
        self._task.add_done_callback(lambda _: self.ref._settle(NONE))

    async def _run(self, node: LocalNode) -> T | None:
        runtime.scope.set(self._trail)
        try:
            return await _perform(node, self._in_step, self._function, *self._args)
        except Exception as error:
            self._error = error
            return None

    def result(self) -> T:
        if not self._task:
            return cast(T, value_of(self.ref._outcome))
        if self._task.cancelled():
            raise NodeDiedError("the node was shut down before this call ended")
        if self._error:
            raise self._error
        return cast(T, self._task.result())

    def abandon(self) -> None:
        """Cancel it, unless it is done."""
        if self._node and self.ref._outcome is None:
            self._node.post(lambda: self._task and self._task.cancel())


def refuse_in_transaction() -> None:
    if in_transaction.get():
        raise RuntimeError("a transactional step cannot make a durable call, which would wait for its own transaction")


def refuse_in_body(what: str) -> None:
    """Block the run if the calling code is its body, where only steps may use the store."""
    if (within := runtime.scope.get()) and within.is_body:
        raise within.refuse(f"it uses the store directly ({what}), which cannot be replayed; do that in a step")


def _is_in_step() -> bool:
    refuse_in_transaction()
    return current_tag() is not None


async def on_node(function: Callable[[LocalNode, *Ts], Awaitable[T]], *args: *Ts) -> T:
    """Await `function(node, *args)` on the node's loop. From a worker, the function and its arguments are pickled."""
    node = runtime.current()
    if isinstance(node, LocalNode) and node.on_own_loop():
        refuse_in_body(function.__name__)
        return await _perform(node, _is_in_step(), function, *args)
    call = _CrossThreadCall(function, args)
    try:
        await call.ref
    finally:
        call.abandon()
    return call.result()


def blocking(name: str, instead: str, function: Callable[[LocalNode, *Ts], Awaitable[T]], *args: *Ts) -> T:
    """Like `on_node`, for `workflow.<name>()`. On the node's own loop it raises, and says what to write `instead`."""
    runtime.refuse_on_loop(f"workflow.{name}()", instead)
    call = _CrossThreadCall(function, args)
    try:
        waiting.block([call.ref], 1, None)
    finally:
        call.abandon()
    return call.result()

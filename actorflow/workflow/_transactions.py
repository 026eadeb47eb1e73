"""`@workflow.transaction`: a step whose SQL commits together with its record."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from actorflow._api.functions import RemoteFunction
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.call_state import Call
from actorflow._model.objects import ObjectRef
from actorflow._node.node import LocalNode
from actorflow.workflow._bridge import in_transaction
from actorflow.workflow._stored import decode

if TYPE_CHECKING:
    from actorflow.workflow._engine.transaction_pool import Connections

P = ParamSpec("P")
R = TypeVar("R")
TIMEOUT = 30.0


@functools.cache
def _pool_class() -> type[Connections]:
    from actorflow.workflow._engine.transaction_pool import Connections

    return Connections


async def _pool_of(node: LocalNode) -> Connections:
    """The node's pool. It is first imported on a thread, since SQLAlchemy would hold up the loop."""
    return node.part(_pool_class() if _pool_class.cache_info().currsize else await asyncio.to_thread(_pool_class))


async def _run(name: str, work: Callable[[Any], Awaitable[Any]]) -> Any:
    """Do a transactional step's work on a connection from the node's pool, and give its recorded result."""
    node, call = runtime.current(), runtime.scope.get()
    # A call that a step makes has that step's key, under which only one commit can be recorded.
    if not isinstance(call, Call) or not call.tag or call.parent or call.tag.name != call.spec.label:
        raise RuntimeError(f"{name} is a transactional step, so only the body of a workflow can call it")
    if not (isinstance(node, LocalNode) and node.on_own_loop()):
        raise RuntimeError(f"{name} is a transactional step, which runs on the node's loop; give it no other mode")
    call.stop_timer()  # Its time counts only while it has its transaction.
    pool = await _pool_of(node)
    in_transaction.set(True)
    return decode(await pool.run(call, work))


_Step = Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]


@overload
def transaction(function: _Step[P, R], /) -> RemoteFunction[P, ObjectRef[R]]: ...
@overload
def transaction(**options: Any) -> Callable[[_Step[P, R]], RemoteFunction[P, ObjectRef[R]]]: ...
def transaction(function: Any = None, /, **options: Any) -> Any:
    """Make a step whose SQL commits together with its record, and so exactly once.

    The function gets a SQLAlchemy `AsyncConnection` to the store's database as its first argument, and is called as
    `f.remote(...)` without it. It may run for `timeout` seconds, 30 by default, and cannot itself make durable calls.
    """
    if function is None:
        return functools.partial(transaction, **options)
    opts.refuse_unknown(options, opts.METHOD.keys() - {"max_task_retries"} | {"max_retries"}, "a transactional step")
    if not inspect.iscoroutinefunction(function) or not (signature := inspect.signature(function)).parameters:
        raise TypeError("@workflow.transaction goes on an `async def` whose first parameter is the connection")

    @functools.wraps(function)
    async def step(*args: Any, **kwargs: Any) -> Any:
        return await _run(function.__name__, lambda connection: function(connection, *args, **kwargs))

    step.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    return RemoteFunction(step, {"mode": "loop", "max_retries": 3, "timeout": TIMEOUT} | options)

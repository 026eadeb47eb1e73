"""Calling a deployment from Python: from a script, another deployment, a task or a workflow."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Generator
from typing import Any, NoReturn, Self

from actorflow._library import checks, node
from actorflow._library import public as af
from actorflow._library.reporting import hide_frames
from actorflow._library.values import seal
from actorflow.exceptions import ActorDiedError, NodeDiedError
from actorflow.serve._discovery import locator, node_task
from actorflow.serve._specs import Invocation, Outcome, Target, blocking_result_of, result_of

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]


@node_task
async def _call(invocation: Invocation) -> Outcome:
    outcome: Outcome = await (await locator().require()).call.remote(invocation)
    return outcome


@node_task
async def _stream(invocation: Invocation) -> AsyncIterator[list[Outcome]]:
    async for outcomes in (await locator().require()).stream.remote(invocation):
        yield await outcomes


# The loss of a replica or of the controller interrupts a step, and an interrupted step runs again.
@af.remote(mode="loop", max_retries=3, retry_exceptions=[ActorDiedError, NodeDiedError], retry_delay=0.5)
async def _step(target: Target, /, *args: Any, **kwargs: Any) -> Any:
    """A call through a handle, as a step of a workflow."""
    return await DeploymentHandle(target).remote(*args, **kwargs)


class DeploymentHandle:
    """`handle.remote(...)` calls a deployment's `__call__`, and `handle.method.remote(...)` any other method.

    It holds only names, so it can be passed anywhere and outlasts updates.
    """

    def __init__(self, target: Target, stream: bool = False) -> None:
        self._target, self._stream = target, stream

    @property
    def app_name(self) -> str:
        return self._target.app

    @property
    def deployment_name(self) -> str | None:
        return self._target.deployment

    def options(self, *, method_name: str | None = None, stream: bool | None = None, **others: Any) -> DeploymentHandle:
        """With `stream=True`, a call to a generator gives its items as they come."""
        checks.refuse_unknown(others, ("method_name", "stream"), "a deployment's handle")
        method = self._target.method if method_name is None else checks.text("method_name", method_name)
        return DeploymentHandle(self._target._replace(method=method), self._stream if stream is None else stream)

    def __getattr__(self, name: str) -> DeploymentHandle:
        if name.startswith("_") and name != "__call__":
            raise AttributeError(f"{name!r} is private; to call it, write handle.options(method_name={name!r})")
        return DeploymentHandle(Target(self._target.app, self._target.deployment, name), self._stream)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call. Responses and refs among the arguments arrive as values. In a workflow, this is a step."""
        target = self._target
        if node.is_in_body():
            if self._stream:
                raise TypeError("a stream cannot be a step, which has one result; read it in a task")
            return _step.options(name=".".join(filter(None, target))).remote(target, *args, **kwargs)
        values, pending = list(args), []
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, value in places:
            if isinstance(value, DeploymentResponse | af.ObjectRef):
                is_response = isinstance(value, DeploymentResponse)
                pending.append((place, value._ref if isinstance(value, DeploymentResponse) else value, is_response))
                holder: Any = values if isinstance(place, int) else kwargs
                holder[place] = None
        invocation = Invocation(target, seal((values, kwargs), f"an argument of {self!r}"), pending)
        if self._stream:
            return DeploymentResponseGenerator(_stream.remote(invocation))
        return DeploymentResponse(_call.remote(invocation))

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, (self._target, self._stream)

    def __repr__(self) -> str:
        return f"DeploymentHandle({'.'.join(filter(None, self._target)).removesuffix('.__call__')})"


class DeploymentResponse:
    """The result of a call: await it, or block for it with `.result()`. Cancelling the await cancels the call."""

    def __init__(self, ref: af.ObjectRef[Outcome]) -> None:
        self._ref, self._cancelled = ref, False

    def result(self, *, timeout_s: checks.Duration | None = None) -> Any:
        """Raises the handler's own error, or `TimeoutError` after `timeout_s`, when the call goes on."""
        node.refuse_on_loop("response.result()", "await response")
        try:
            return blocking_result_of(af.get(self._ref, timeout=timeout_s))
        except Exception as error:
            hide_frames(error)
            raise

    async def _value(self) -> Any:
        try:
            return await result_of(await self._ref)
        except asyncio.CancelledError:
            self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Any]:
        return self._value().__await__()

    def cancel(self) -> None:
        """Take the call out of its queue, or cancel its handler. A plain handler that has begun runs to its end."""
        self._cancelled = True
        af.cancel(self._ref)

    def cancelled(self) -> bool:
        return self._cancelled

    def __reduce__(self) -> NoReturn:
        raise TypeError("a response can only be a direct argument of a handle's .remote(); elsewhere, await it first")


class DeploymentResponseGenerator:
    """The items of a streaming call, for `for` or `async for`."""

    def __init__(self, batches: af.ObjectRefGenerator[list[Outcome]]) -> None:
        self._batches = batches
        self._outcomes: deque[Outcome] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._outcomes:
            self._outcomes += af.get(next(self._batches))
        return blocking_result_of(self._outcomes.popleft())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            while not self._outcomes:
                self._outcomes += await (await anext(self._batches))
        except asyncio.CancelledError:
            self.cancel()
            raise
        return await result_of(self._outcomes.popleft())

    def cancel(self) -> None:
        af.cancel(self._batches)

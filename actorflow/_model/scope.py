"""What the running code is part of: a call, the body of a workflow, or a method of a durable actor."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, cast

from actorflow._model import objects
from actorflow._model.specs import CallSpec


class Scope:
    """The base of whatever `scope` holds."""

    is_body = False
    lends = False  # Whether it holds a CPU, which it lends while it waits.
    trail: Trail | None = None

    def step(self, spec: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In a workflow's body, make a recorded step of what would elsewhere be a call."""
        raise NotImplementedError

    def refuse(self, why: str) -> Exception:
        """In a workflow's body, block the run, and give the error to raise."""
        raise NotImplementedError


class Trail(Scope):
    """Links the running code to the keyed call of a durable actor that caused it.

    That call may be made again, so the calls that descend from it are recorded with it.
    """

    @property
    def trail(self) -> Trail:  # type: ignore[override]
        return self

    def follow(self, name: str) -> Trail:
        """Record that the code calls a task or an actor, and give the trail of that call."""
        raise NotImplementedError

    def join(self, invocation: Any, /) -> None:
        """Record that it calls a durable actor."""
        raise NotImplementedError

    def note_start(self, name: str, has_id: bool) -> None:
        """Record that it starts a workflow. Call this on the node's loop."""
        raise NotImplementedError


# Refs read the same variable, and know only the part of a scope that awaiting them needs.
scope = cast("ContextVar[Scope | None]", objects.awaiting_scope)

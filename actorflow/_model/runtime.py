"""What the public functions talk to: this process's node, or in a worker the way to its node."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from actorflow._model.settings import Job
from actorflow._system.decimals import new_context as new_context
from actorflow.exceptions import NodeDiedError

if TYPE_CHECKING:
    from actorflow._model.calls import Call, CallSpec
    from actorflow._model.objects import ObjectRef, Payload
    from actorflow._system.segments import Segments


class Runtime:
    node_id: str
    site_id: str  # The node as users know it: in a cluster, the one that `actorflow start` started.
    job: Job
    segments: Segments
    awaited: ObjectRef[Any] | None = None  # The one ref that a thread outside any call is blocked on.
    # In a worker, the call that threads started by user code belong to. They inherit no scope.
    resident: Call | None = None

    def submit(self, call: Call, /) -> None:
        """Hand over a call, from any thread, without waiting."""
        raise NotImplementedError

    def post(self, action: Callable[[], object], /) -> None:
        """Run an action soon, on another stack. Safe in a finalizer."""
        raise NotImplementedError

    def put(self, payload: Payload) -> ObjectRef[Any]:
        raise NotImplementedError

    def call_back(self, action: Callable[[], None]) -> None:
        """Run an action that leads to the user's callbacks."""
        action()

    def on_own_loop(self) -> bool:
        return False

    def catch_up(self) -> None:
        """On the node's loop, carry out now what has been submitted. Elsewhere, do nothing."""


class Scope:
    """What the running code is part of: a call, the body of a workflow, or a method of a durable actor."""

    is_body = False
    # Whether it holds a CPU, which it lends while it waits.
    lends = False
    trail: Trail | None = None

    def step(self, spec: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In a body, make a recorded step of what would elsewhere be a call."""
        raise NotImplementedError

    def refuse(self, why: str) -> Exception:
        """In a body, block the run, and give the error to raise."""
        raise NotImplementedError


class Trail(Scope):
    """Leads back to the keyed call of a durable actor that set the running code off. That call may be made again."""

    @property
    def trail(self) -> Trail:  # type: ignore[override]
        return self

    def follow(self, name: str) -> Trail:
        """Take note that the code calls a task or an actor, and give the trail of that call."""
        raise NotImplementedError

    def join(self, visit: Any) -> None:
        """Take note that it calls a durable actor."""
        raise NotImplementedError

    def note_start(self, name: str, has_id: bool) -> None:
        """Take note that it starts a workflow. Call this on the node's loop."""
        raise NotImplementedError


scope: ContextVar[Scope | None] = ContextVar("actorflow_scope", default=None)
active: Runtime | None = None


def _not_set() -> Runtime:
    raise RuntimeError("actorflow is still being imported")


# Set by the package, which alone knows what a default node is made of.
start_default: Callable[[], Runtime] = _not_set


def current() -> Runtime:
    if active:
        return active
    if scope.get():  # A thread that outlived its node must not start another.
        raise NodeDiedError("the node that ran this call has stopped")
    return start_default()


def refuse_on_loop(call: str, instead: str) -> None:
    if active and active.on_own_loop():
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "<module>" and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
                raise RuntimeError(
                    f"{frame.f_globals['__name__']} calls {call} when it is imported, and a node must import it to "
                    'run its code. Put that call under `if __name__ == "__main__":`'
                )
        raise RuntimeError(
            f"{call} blocks, and this code runs on the node's own event loop, which would freeze. Write `{instead}`"
        )


def _forget() -> None:
    global active
    active = None
    scope.set(None)


os.register_at_fork(after_in_child=_forget)

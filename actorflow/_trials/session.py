"""What the user's function can ask of its run, and the line that carries that from the worker to the conductor."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from actorflow._api.core import cancel
from actorflow._execution.waiting import answer
from actorflow._model import runtime
from actorflow._model.calls import Call, ask
from actorflow._model.objects import NONE, ObjectRef
from actorflow._node.node import LocalNode
from actorflow._trials import checkpoint as files
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.values import keep

# Kinds of message, and the reply that ends an attempt.
REPORT, ENDED, STOP = "report", "ended", "stop"
_MOST_AHEAD = 64  # Messages that a worker may send before it waits for the conductor.


class Stopped(BaseException):
    """Raised by `report` to end a trial early. `except Exception` lets it pass."""


class Line:
    """The conductor's end. Workers on any node reach it by `ref`, and each message comes with a way to reply."""

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        self._node, self._loop = runtime.current(), asyncio.get_running_loop()
        self._waiting: set[asyncio.Future[Any]] = set()  # Touched only on the node's loop.
        self.ref = self._node.put(NONE)
        self.ref._state = self

    def watch(self, call: ObjectRef[Any], sender: int) -> None:
        """The end of a worker's call is its last message."""
        call._when_done(lambda: self._deliver((None, sender, ENDED, call)))

    def _deliver(self, message: tuple[Any, ...]) -> None:
        with suppress(RuntimeError):  # The run is over.
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, message)

    def take(self, waits: bool, message: tuple[Any, ...]) -> asyncio.Future[Any] | None:
        future: asyncio.Future[Any] | None = None
        if waits:
            self._waiting.add(future := asyncio.get_running_loop().create_future())
        self._deliver((future, *message))
        return future

    def reply(self, future: asyncio.Future[Any] | None, value: Any) -> None:
        if future:
            self._node.post(lambda: self._answer(future, value))

    def _answer(self, future: asyncio.Future[Any], value: Any) -> None:
        self._waiting.discard(future)
        if not future.done():
            future.set_result(value)

    def close(self, calls: Iterable[ObjectRef[Any]]) -> None:
        """Kill these calls, and stop any worker that still speaks."""
        for running in calls:
            cancel(running, force=True)

        def hang_up() -> None:
            self.ref._state = None
            for future in list(self._waiting):
                self._answer(future, STOP)

        self._node.post(hang_up)


def _pass_on(node: LocalNode, request: Call, waits: bool, *message: Any) -> Any:
    line = request.about and request.about._state
    return line.take(waits, message) if line else STOP


@dataclasses.dataclass
class Context:
    """Where the calling function stands in its search or its training group."""

    experiment_name: str = ""
    trial_id: str = ""
    trial_dir: str = ""
    resources: dict[str, float] = dataclasses.field(default_factory=dict)
    world_size: int = 1
    world_rank: int = 0
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0

    def get_experiment_name(self) -> str:
        return self.experiment_name

    def get_trial_id(self) -> str:
        return self.trial_id

    get_trial_name = get_trial_id

    def get_trial_dir(self) -> str:
        """A folder for this trial's own files. It is not the working directory."""
        os.makedirs(self.trial_dir or ".", exist_ok=True)
        return self.trial_dir or os.getcwd()

    def get_trial_resources(self) -> dict[str, float]:
        return self.resources

    def get_world_size(self) -> int:
        return self.world_size

    def get_world_rank(self) -> int:
        return self.world_rank

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_local_world_size(self) -> int:
        return self.local_world_size

    def get_node_rank(self) -> int:
        return self.node_rank


class Session:
    """One attempt, in its worker. As a context manager, it is the one that `report` finds from any thread."""

    def __init__(self, line: ObjectRef[None], sender: int, context: Context, checkpoint: Checkpoint | None) -> None:
        self.context, self.checkpoint = context, checkpoint
        self.lock = threading.Lock()
        self._line, self._sender = line, sender
        self._unanswered: list[ObjectRef[Any]] = []

    def __enter__(self) -> None:
        global _current
        _current = self

    def __exit__(self, *_: object) -> None:
        global _current
        _current = None
        self._settle()  # The reports must arrive before the result.

    def send(self, *message: Any, waits: bool = True) -> Any:
        """It waits without lending the CPU, since no other trial should start on it."""
        waits = waits or len(self._unanswered) >= _MOST_AHEAD
        self._unanswered.append(request := ask(self._line, _pass_on, waits, self._sender, *message))
        if not waits:
            return None
        self._settle()
        if (reply := answer(request)) == STOP:
            raise Stopped
        return reply

    def _settle(self) -> None:
        unanswered, self._unanswered = self._unanswered, []
        for request in reversed(unanswered):
            answer(request)

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        self._send_report(metrics, checkpoint, waits=True)

    def _send_report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, waits: bool) -> None:
        kept = keep(metrics, "a reported metric")
        self.send(REPORT, kept, checkpoint and files.stage(checkpoint, self.context.trial_dir), waits=waits)


_current: Session | None = None


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call the user's function, which may be async. `sys.exit(0)` is a way to return."""
    try:
        value = function(*args)
        return asyncio.run(value) if inspect.iscoroutine(value) else value
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
        return None


def takes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    with suppress(ValueError):  # It has no signature.
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError:
            return False
    return True


def report(metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> None:
    """Record a dict of metrics, and perhaps a checkpoint, which is on disk when this returns.

    In a search, a trial that is told to stop ends here. In a training group, every worker must call it equally often.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"report takes a dict of metrics, as in report({{'loss': 0.1}}), not {type(metrics).__name__}")
    if not isinstance(checkpoint, Checkpoint | None):
        raise TypeError(f"checkpoint must be a Checkpoint, as from Checkpoint.from_directory(path), not {checkpoint!r}")
    if (session := _current) is None:
        return warnings.warn("report was called outside a trial or a training run, so it records nothing", stacklevel=2)
    with session.lock:
        return session.report(metrics, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to go on from, or None on a first attempt."""
    return _current.checkpoint if _current else None


def get_context() -> Context:
    """The calling function's trial and ranks. Outside a run, those of a lone worker."""
    return _current.context if _current else Context()

"""What the user's function can ask of its experiment, and the messages that carry that from a worker to the driver."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from actorflow._library import public as af
from actorflow._library.mailbox import Mailbox, Message, Sender
from actorflow._trials import checkpoint as files
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.values import Fault, RecordedDict

STOP = "stop"  # The reply that ends an attempt.


class Report(NamedTuple):
    """The worker has called `report`. This is sent as a plain tuple, which is much cheaper to pickle."""

    shown: dict[str, Any]
    exact: bytes | None
    staged: str | None  # The folder with the files of its checkpoint.

    @property
    def metrics(self) -> RecordedDict:
        return RecordedDict(self.shown, self.exact)


class Gather(NamedTuple):
    """A training worker offers a value, and waits for those of its whole group."""

    value: object


class Failed(NamedTuple):
    """A training worker has raised, and waits to be killed."""

    fault: Fault


class Ended:
    """A worker's call has ended. This comes after all the worker's own messages."""


WorkerMessage = Report | Gather | Failed | Ended


def parse_message(sent: Any) -> Any:
    """Undo what `Session.send` did to a message."""
    return Report._make(sent) if type(sent) is tuple else sent


class Stopped(BaseException):
    """Raised by `report` to end a trial early. `except Exception` lets it pass."""


def report_end(mailbox: Mailbox[Any], call: af.ObjectRef[Any], sender: int) -> None:
    """Have the mailbox receive `Ended` from this sender when its call ends."""
    mailbox.deliver_when_done(call, Message(sender, Ended()))


def stop_workers(mailbox: Mailbox[Any], calls: Iterable[af.ObjectRef[Any]]) -> None:
    """Kill these calls, and close the mailbox, which stops any worker that still reports."""
    for running in calls:
        af.cancel(running, force=True)
    mailbox.close()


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

    def __init__(
        self, mailbox: af.ObjectRef[None], sender: int, context: Context, checkpoint: Checkpoint | None
    ) -> None:
        self.context = context
        self.checkpoint = checkpoint
        self.lock = threading.Lock()
        self._sender = Sender(mailbox, sender)

    def __enter__(self) -> None:
        global _current
        _current = self

    def __exit__(self, *_: object) -> None:
        global _current
        _current = None
        self._sender.flush()  # The reports must arrive before the result.

    def send(self, message: WorkerMessage, wants_reply: bool = True) -> Any:
        """Send a message to the driver, and return its reply. Raises `Stopped` if the driver ends this attempt."""
        reply = self._sender.send(tuple(message) if isinstance(message, Report) else message, wants_reply)
        if reply == STOP:
            raise Stopped
        return reply

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        self._send_report(metrics, checkpoint, wants_reply=True)

    def _send_report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, wants_reply: bool) -> None:
        recorded = RecordedDict.of(metrics, "a reported metric")
        staged = files.stage(checkpoint, self.context.trial_dir) if checkpoint else None
        self.send(Report(recorded.shown, recorded.exact, staged), wants_reply)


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
    """Whether the function can be called with these arguments."""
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

"""The user's function with what it needs, and one attempt at it in a worker."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._library import public as af
from actorflow._trials import session
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.config import task_options
from actorflow._trials.launch import label_of
from actorflow._trials.session import Context, Session, Stopped
from actorflow._trials.values import Fault

RETURNED_METRIC = "_metric"
Resources = Mapping[str, float] | Callable[[dict[str, Any]], Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class Trainable:
    """The user's function, with the parameters and resources that `with_parameters` and `with_resources` added."""

    function: Callable[..., Any]
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    resources: Resources = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> Trainable:
        if isinstance(given, Trainable):
            return given
        if inspect.isclass(given) or not callable(given) or hasattr(given, "remote"):
            raise TypeError(f"the trainable must be a plain function that takes a config, not {given!r}")
        return cls(given)

    def __call__(self, config: dict[str, Any]) -> Any:
        return self.function(config, **self.parameters)

    def resources_for(self, config: dict[str, Any]) -> dict[str, float]:
        """What a trial with this config reserves, under the core's names."""
        asked = self.resources(config) if callable(self.resources) else self.resources
        if not isinstance(asked, Mapping):
            raise TypeError(f"resources must be a dict such as {{'cpu': 2, 'gpu': 1}}, not {asked!r}")
        amounts = {name.upper() if name in ("cpu", "gpu") else name: amount for name, amount in asked.items()}
        nested: Any = amounts.pop("custom_resources", {})
        return {**amounts, **nested} or {"CPU": 1}

    def task(self, fresh_workers: bool) -> TrialTask:
        """The task that makes one attempt at a trial.

        Its code goes to each worker once, and each trial gets a copy of the parameters.
        """
        function = self.function
        refs = {name: af.put([value]) for name, value in self.parameters.items()}

        def attempt(assignment: Assignment, config: dict[str, Any]) -> Fault | None:
            return _attempt(
                lambda: function(config, **{name: af.get(ref)[0] for name, ref in refs.items()}), assignment
            )

        attempt.__name__ = label_of(function)
        return af.remote(max_retries=0, max_calls=int(fresh_workers))(attempt)


def with_parameters(trainable: Callable[..., Any], **kwargs: Any) -> Callable[[dict[str, Any]], Any]:
    """Give the function these keyword arguments too. Large arrays are shared, and none of it is recorded."""
    inner = Trainable.of(trainable)
    return dataclasses.replace(inner, parameters=inner.parameters | kwargs)


def with_resources(trainable: Callable[..., Any], resources: Resources) -> Callable[[dict[str, Any]], Any]:
    """Reserve the likes of `{"cpu": 2, "gpu": 0.5}` for each trial, or what a function of its config returns."""
    outer = dataclasses.replace(Trainable.of(trainable), resources=resources)
    if not callable(resources):
        task_options(outer.resources_for({}))
    return outer


class Assignment(NamedTuple):
    """What a worker is given for one attempt, apart from the config."""

    mailbox: af.ObjectRef[None]
    sender: int
    context: Context
    checkpoint: Checkpoint | None
    reports: int  # Those before the checkpoint.
    seconds: float  # Its running time before the checkpoint.
    may_be_stopped: bool


if TYPE_CHECKING:
    TrialTask = af.RemoteFunction[[Assignment, dict[str, Any]], af.ObjectRef[Fault | None]]


class _TrialSession(Session):
    """Adds the iteration and the times to each report, and waits for the driver only when it must."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment.mailbox, assignment.sender, assignment.context, assignment.checkpoint)
        self._assignment, self._count = assignment, assignment.reports
        self._began = self._last = time.monotonic()

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        now = time.monotonic()
        total, lap = self._assignment.seconds + now - self._began, now - self._last
        stamps = {"training_iteration": self._count + 1, "time_total_s": total, "time_this_iter_s": lap}
        wants_reply = bool(self._assignment.may_be_stopped or checkpoint or "done" in metrics)
        self._send_report({**metrics, **stamps, "timestamp": time.time()}, checkpoint, wants_reply)
        self._last, self._count = now, self._count + 1


def _attempt(function: Callable[[], Any], assignment: Assignment) -> Fault | None:
    """In a worker, call the function and report what it returns or yields. Returns its error, if it raises."""
    with _TrialSession(assignment):
        try:
            value = session.call(function)
            for item in value if inspect.isgenerator(value) else [value]:
                if item is not None:
                    session.report(_as_metrics(item))
        except Stopped:
            pass
        except (Exception, SystemExit) as error:
            return Fault.of(error)
    return None


def _as_metrics(value: Any) -> Mapping[str, Any]:
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return {RETURNED_METRIC: value}
    if not isinstance(value, Mapping):
        raise TypeError(f"a trainable may return a dict of metrics, a number or None, not {type(value).__name__}")
    return value

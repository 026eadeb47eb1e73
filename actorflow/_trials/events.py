"""The events of an experiment, and their stored form: tuples of plain data, so reading them imports no user code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Final, Literal, NamedTuple

from actorflow._library.stored import decode, encode_plain
from actorflow._trials.values import Fault, RecordedDict

TrialStatus = Literal["PENDING", "RUNNING", "TERMINATED", "ERROR"]
PENDING: Final = "PENDING"
RUNNING: Final = "RUNNING"
TERMINATED: Final = "TERMINATED"
ERROR: Final = "ERROR"


class Began(NamedTuple):
    """A driver has begun to run the experiment, or to go on with it."""

    fit_id: str
    metric: str | None = None
    mode: str | None = None
    total: int | None = None


class TrialAdded(NamedTuple):
    """Trials are numbered from 0 in the order of these events. The other events name a trial by that number."""

    trial_id: str
    shown_config: dict[str, Any]
    draws: RecordedDict


class StatusChanged(NamedTuple):
    trial: int
    status: TrialStatus
    failures: int
    fault: Fault | None = None


class Reported(NamedTuple):
    trial: int
    metrics: RecordedDict
    checkpoint: int | None = None


class CheckpointsDropped(NamedTuple):
    trial: int
    checkpoints: list[int]


class Rewound(NamedTuple):
    """The reports since the trial's last checkpoint are void, since they will be made again."""

    trial: int


Event = Began | TrialAdded | StatusChanged | Reported | CheckpointsDropped | Rewound


def _stored(event: Event) -> tuple[object, ...]:
    if isinstance(event, Reported):
        return "report", event.trial, event.metrics.shown, event.metrics.exact, event.checkpoint
    if isinstance(event, StatusChanged):
        return "status", event.trial, event.status, event.failures, tuple(event.fault) if event.fault else None
    if isinstance(event, TrialAdded):
        return "trial", event.trial_id, event.shown_config, tuple(event.draws)
    if isinstance(event, Began):
        return "began", *event
    if isinstance(event, CheckpointsDropped):
        return "dropped", *event
    return "rewound", *event


def _loaded(stored: tuple[Any, ...]) -> Event:
    match stored:
        case "report", trial, shown, exact, checkpoint:
            return Reported(trial, RecordedDict(shown, exact), checkpoint)
        case "status", trial, status, failures, fault:
            return StatusChanged(trial, status, failures, Fault(*fault) if fault else None)
        case "trial", trial_id, shown_config, draws:
            return TrialAdded(trial_id, shown_config, RecordedDict(*draws))
        case "began", fit_id, metric, mode, total:
            return Began(fit_id, metric, mode, total)
        case "dropped", trial, checkpoints:
            return CheckpointsDropped(trial, checkpoints)
        case "rewound", trial:
            return Rewound(trial)
    raise ValueError(f"this release does not know the event {stored[0]!r}; upgrade actorflow")


def encode_events(events: Iterable[Event]) -> bytes:
    """The events of one commit, as one item of the run's stream."""
    return encode_plain([_stored(event) for event in events])


def decode_events(item: bytes) -> Iterator[Event]:
    return map(_loaded, decode(item))

"""The state of an experiment: the trials that its events add up to. There is no I/O here.

Users may store a `Result` or a `ResultGrid`, so the attributes of `Trial` and `ExperimentState` keep their names.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypedDict

from actorflow._trials import checkpoint as files
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.config import CheckpointConfig
from actorflow._trials.events import (
    ERROR,
    PENDING,
    TERMINATED,
    Began,
    CheckpointsDropped,
    Event,
    Reported,
    Rewound,
    StatusChanged,
    TrialAdded,
    TrialStatus,
)
from actorflow._trials.values import Fault, RecordedDict, score

TUNE, TRAIN = "tune", "train"
# A sort key, by which a better value is higher: whether the value is usable, and then how good it is.
ScoreKey = tuple[bool, float]
UNUSABLE: ScoreKey = (False, 0.0)


class Statistics(TypedDict, total=False):
    """What a list of experiments shows of one."""

    # Of a search: its numbers of trials, and its best score.
    total: int | None
    done: int
    failed: int
    metric: str | None
    best: float | None
    # Of a training run: its numbers of reports and failures, and its last report.
    reports: int
    failures: int
    metrics: dict[str, Any]


class RunStatus(enum.StrEnum):
    """How an experiment stands. ABORTED means that it was interrupted or its process was lost."""

    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    ERRORED = "ERRORED"
    ABORTED = "ABORTED"


@dataclasses.dataclass(eq=False, repr=False)
class Trial:
    """One configuration, with what its attempts have reported. Callbacks get these."""

    number: int
    trial_id: str
    path: str
    shown_config: dict[str, Any]
    draws: RecordedDict  # What was drawn from the space, by name.
    config: dict[str, Any]
    status: TrialStatus = PENDING
    num_failures: int = 0
    fault: Fault | None = None
    reports: list[RecordedDict] = dataclasses.field(default_factory=list)
    checkpoints: dict[int, int] = dataclasses.field(default_factory=dict)  # By number: the index of its report.

    @property
    def last_result(self) -> dict[str, Any]:
        return self.reports[-1].load() if self.reports else {}

    @property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint(files.path_of(self.path, next(reversed(self.checkpoints)))) if self.checkpoints else None

    def last_score(self, metric: str) -> float | None:
        """The value of a metric in the last report that has it."""
        scores = (score(report.shown, metric) for report in reversed(self.reports))
        return next((value for value in scores if value is not None), None)

    def surplus(self, rules: CheckpointConfig) -> list[int]:
        """The checkpoints that need not be kept."""
        if rules.num_to_keep is None:
            return []
        ranked = list(self.checkpoints)
        if metric := rules.checkpoint_score_attribute:
            scores = {number: score(self.reports[at].shown, metric) for number, at in self.checkpoints.items()}
            ranked.sort(key=lambda number: score_key(scores[number], rules.checkpoint_score_order))
        return [number for number in ranked[: -rules.num_to_keep] if number != next(reversed(self.checkpoints))]

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold each `RecordedDict` as a plain tuple, as in every release."""
        return vars(self) | {"draws": tuple(self.draws), "reports": list(map(tuple, self.reports))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.draws = RecordedDict._make(self.draws)
        self.reports = list(map(RecordedDict._make, self.reports))

    def __repr__(self) -> str:
        return self.trial_id


def score_key(value: float | None, mode: str | None, finite: bool = True) -> ScoreKey:
    """The sort key of a metric's value. None and NaN are `UNUSABLE`, and with `finite` so are the infinities."""
    if value is None or math.isnan(value) or (finite and math.isinf(value)):
        return UNUSABLE
    return True, value if mode == "max" else -value


class ExperimentState:
    """An experiment's goal and trials. It changes only through `apply`."""

    def __init__(self, kind: str, path: str) -> None:
        self.kind, self.path = kind, path
        self.trials: list[Trial] = []
        self.counts: Counter[str] = Counter()
        self.metric: str | None = None
        self.mode: str | None = None
        self.total: int | None = None
        self.life = ""  # The id of the last `fit` that ran it.
        self.best: Trial | None = None  # Among those that have ended.
        self._best_merit = UNUSABLE
        self.offset = 0  # Of the next item in the stream of events.

    def apply(self, event: Event) -> None:
        if isinstance(event, Reported):
            trial = self.trials[event.trial]
            if event.checkpoint is not None:
                trial.checkpoints[event.checkpoint] = len(trial.reports)
            trial.reports.append(event.metrics)
        elif isinstance(event, StatusChanged):
            self._change_status(event)
        elif isinstance(event, TrialAdded):
            path = os.path.join(self.path, event.trial_id) if self.kind == TUNE else self.path
            config = event.shown_config
            self.trials.append(Trial(len(self.trials), event.trial_id, path, config, event.draws, config))
            self.counts[PENDING] += 1
        elif isinstance(event, Began):
            self.life = event.fit_id
            self.metric, self.mode, self.total = event.metric, event.mode, event.total
        elif isinstance(event, CheckpointsDropped):
            for checkpoint in event.checkpoints:
                del self.trials[event.trial].checkpoints[checkpoint]
        elif isinstance(event, Rewound):
            trial = self.trials[event.trial]
            del trial.reports[max(trial.checkpoints.values(), default=-1) + 1 :]

    def was_last_run_by(self, fit_id: str) -> bool:
        """Whether this `fit` has run it before, so that its driver is only being retried."""
        return self.life == fit_id

    def _change_status(self, event: StatusChanged) -> None:
        trial = self.trials[event.trial]
        self.counts[trial.status] -= 1
        self.counts[event.status] += 1
        trial.status, trial.num_failures, trial.fault = event.status, event.failures, event.fault
        if trial is self.best:
            self.best, self._best_merit = None, UNUSABLE
            self._update_best(self.trials)
        else:
            self._update_best([trial])

    def _update_best(self, candidates: Iterable[Trial]) -> None:
        for trial in candidates:
            if self.metric and self.mode and trial.status in (TERMINATED, ERROR):
                key = score_key(trial.last_score(self.metric), self.mode)
                if key > self._best_merit:
                    self.best, self._best_merit = trial, key

    def statistics(self) -> Statistics:
        if self.kind == TUNE:
            best = self.best.last_score(self.metric) if self.best and self.metric else None
            failed = self.counts[ERROR]
            done = failed + self.counts[TERMINATED]
            return {"total": self.total, "done": done, "failed": failed, "metric": self.metric, "best": best}
        reports = self.trials[0].reports if self.trials else []
        failures = self.trials[0].num_failures if self.trials else 0
        return {"reports": len(reports), "failures": failures, "metrics": reports[-1].shown if reports else {}}

    def ranked(self) -> list[Trial]:
        """The trials, best first."""
        if not ((metric := self.metric) and self.mode):
            return self.trials
        return sorted(self.trials, key=lambda trial: score_key(trial.last_score(metric), self.mode), reverse=True)

    def best_over_trials(self) -> list[tuple[int, float, float]]:
        """For each ended trial with a score: its number, that score, and the best one up to it."""
        metric = self.metric if self.mode else None
        scores = [(t.number, t.last_score(metric)) for t in self.trials if metric and t.status in (TERMINATED, ERROR)]
        finite = [(number, value) for number, value in scores if value is not None and math.isfinite(value)]
        best = itertools.accumulate((value for _, value in finite), max if self.mode == "max" else min)
        return [(*point, so_far) for point, so_far in zip(finite, best, strict=True)]

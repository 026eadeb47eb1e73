"""The record of a run: its events, and the trials that they add up to. A training run has one trial.

Events are tuples of plain data, so reading them imports none of the user's code.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from actorflow._trials import checkpoint as files
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.config import CheckpointConfig
from actorflow._trials.values import Fault, Kept, restored, score

TUNE, TRAIN = "tune", "train"
PENDING, RUNNING, TERMINATED, ERROR = "PENDING", "RUNNING", "TERMINATED", "ERROR"
Event = tuple[Any, ...]


class RunStatus(enum.StrEnum):
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    ERRORED = "ERRORED"
    ABORTED = "ABORTED"


@dataclasses.dataclass(eq=False, repr=False)
class Trial:
    """One configuration's attempts. Callbacks get these."""

    number: int
    trial_id: str
    path: str
    shown_config: dict[str, Any]
    draws: Kept  # What was drawn from the space, by name.
    config: dict[str, Any]
    status: str = PENDING
    num_failures: int = 0
    fault: Fault | None = None
    reports: list[Kept] = dataclasses.field(default_factory=list)
    checkpoints: dict[int, int] = dataclasses.field(default_factory=dict)  # By number: the index of its report.

    @property
    def last_result(self) -> dict[str, Any]:
        return restored(*self.reports[-1]) if self.reports else {}

    @property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint(files.path_of(self.path, next(reversed(self.checkpoints)))) if self.checkpoints else None

    def last_score(self, metric: str) -> float | None:
        scores = (score(metrics, metric) for metrics, _ in reversed(self.reports))
        return next((value for value in scores if value is not None), None)

    def surplus(self, rules: CheckpointConfig) -> list[int]:
        """The checkpoints that need not be kept."""
        if rules.num_to_keep is None:
            return []
        ranked = list(self.checkpoints)
        if metric := rules.checkpoint_score_attribute:
            scores = {number: score(self.reports[at][0], metric) for number, at in self.checkpoints.items()}
            ranked.sort(key=lambda number: merit(scores[number], rules.checkpoint_score_order))
        return [number for number in ranked[: -rules.num_to_keep] if number != next(reversed(self.checkpoints))]

    def __repr__(self) -> str:
        return self.trial_id


def merit(value: float | None, mode: str | None, finite: bool = True) -> tuple[bool, float]:
    """Higher is better. The first item is false for a value that can never be the best."""
    if value is None or math.isnan(value) or (finite and math.isinf(value)):
        return False, 0.0
    return True, value if mode == "max" else -value


class ExperimentState:
    def __init__(self, kind: str, path: str) -> None:
        self.kind, self.path = kind, path
        self.trials: list[Trial] = []
        self.counts: Counter[str] = Counter()
        self.metric: str | None = None
        self.mode: str | None = None
        self.total: int | None = None
        self.life = ""  # Differs for each `fit`.
        self.best: Trial | None = None  # Among those that have ended.
        self._best_merit = merit(None, None)
        self.offset = 0  # Of the next item in the store.

    def apply(self, event: Event) -> None:
        getattr(self, f"_on_{event[0]}")(*event[1:])

    def _on_began(self, life: str, metric: str | None, mode: str | None, total: int | None) -> None:
        self.life, self.metric, self.mode, self.total = life, metric, mode, total

    def _on_trial(self, trial_id: str, config: dict[str, Any], draws: Kept) -> None:
        path = os.path.join(self.path, trial_id) if self.kind == TUNE else self.path
        self.trials.append(Trial(len(self.trials), trial_id, path, config, draws, config))
        self.counts[PENDING] += 1

    def _on_status(self, number: int, status: str, failures: int, fault: tuple[str, str, bytes] | None) -> None:
        trial = self.trials[number]
        self.counts[trial.status] -= 1
        self.counts[status] += 1
        trial.status, trial.num_failures, trial.fault = status, failures, Fault(*fault) if fault else None
        if trial is self.best:
            self.best, self._best_merit = None, merit(None, None)
            self._consider(self.trials)
        else:
            self._consider([trial])

    def _consider(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if self.metric and self.mode and trial.status in (TERMINATED, ERROR):
                found = merit(trial.last_score(self.metric), self.mode)
                if found > self._best_merit:
                    self.best, self._best_merit = trial, found

    def _on_report(self, number: int, metrics: dict[str, Any], exact: bytes | None, checkpoint: int | None) -> None:
        trial = self.trials[number]
        if checkpoint is not None:
            trial.checkpoints[checkpoint] = len(trial.reports)
        trial.reports.append((metrics, exact))

    def _on_dropped(self, number: int, checkpoints: list[int]) -> None:
        for checkpoint in checkpoints:
            del self.trials[number].checkpoints[checkpoint]

    def _on_rewound(self, number: int) -> None:
        """What was reported after the last checkpoint will be reported again."""
        trial = self.trials[number]
        del trial.reports[max(trial.checkpoints.values(), default=-1) + 1 :]

    def facts(self) -> dict[str, Any]:
        """What a list of runs shows of this one."""
        if self.kind == TUNE:
            best = self.best.last_score(self.metric) if self.best and self.metric else None
            failed, done = self.counts[ERROR], self.counts[ERROR] + self.counts[TERMINATED]
            return {"total": self.total, "done": done, "failed": failed, "metric": self.metric, "best": best}
        reports, failures = (self.trials[0].reports, self.trials[0].num_failures) if self.trials else ([], 0)
        return {"reports": len(reports), "failures": failures, "metrics": reports[-1][0] if reports else {}}

    def ranked(self) -> list[Trial]:
        """The trials, best first."""
        if not ((metric := self.metric) and self.mode):
            return self.trials
        return sorted(self.trials, key=lambda trial: merit(trial.last_score(metric), self.mode), reverse=True)

    def best_over_trials(self) -> list[tuple[int, float, float]]:
        """For each ended trial with a score: its number, that score, and the best one up to it."""
        metric = self.metric if self.mode else None
        scores = [(t.number, t.last_score(metric)) for t in self.trials if metric and t.status in (TERMINATED, ERROR)]
        finite = [(number, value) for number, value in scores if value is not None and math.isfinite(value)]
        best = itertools.accumulate((value for _, value in finite), max if self.mode == "max" else min)
        return [(*point, so_far) for point, so_far in zip(finite, best, strict=True)]

"""`ResultGrid`: the results of a search, and picking the best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

from actorflow._library import checks
from actorflow._trials.events import TERMINATED
from actorflow._trials.result import Result, data_frame
from actorflow._trials.state import UNUSABLE, ExperimentState, ScoreKey, Trial, score_key
from actorflow._trials.values import flat, score
from actorflow.exceptions import ActorflowError

# How many of the last reports each scope averages. 0 is all of them.
_SCOPES = {"last": 1, "last-5-avg": 5, "last-10-avg": 10, "avg": 0, "all": 0}


class FailedFast(ActorflowError):
    """Ends a search with `fail_fast=True`, whose `fit` then gives the results so far."""


def _report_keys(trial: Trial, metric: str, mode: str, finite: bool) -> list[ScoreKey]:
    return [score_key(score(report.shown, metric), mode, finite) for report in trial.reports]


def _best_report(trial: Trial, metric: str, mode: str) -> int | None:
    """The index of the trial's best report, or None if it has none. Of equals, the last wins."""
    keys = _report_keys(trial, metric, mode, finite=True)
    return max(reversed(range(len(keys))), key=keys.__getitem__, default=None)


def _trial_key(trial: Trial, metric: str, mode: str, scope: str, finite: bool) -> ScoreKey:
    """The sort key of a whole trial, by the reports that `scope` covers."""
    if scope == "all":
        return max(_report_keys(trial, metric, mode, finite), default=UNUSABLE)
    scores = [value for report in trial.reports if (value := score(report.shown, metric)) is not None]
    scores = scores[-_SCOPES[scope] :]
    return score_key(sum(value / len(scores) for value in scores) if scores else math.nan, mode, finite)


class ResultGrid(Sequence[Result]):
    """A `Result` for each trial, in the order in which they were drawn."""

    def __init__(self, state: ExperimentState) -> None:
        self._record = state  # Stored pickles hold this name.
        self.experiment_path = state.path
        self._results = [Result(trial, in_search=True) for trial in state.trials]

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    def __len__(self) -> int:
        return len(self._results)

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self if result.error is not None]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return self._record.counts[TERMINATED]

    def _goal(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        metric, mode = metric or self._record.metric, mode or self._record.mode
        if not (metric and mode):
            raise ValueError("which result is best needs a metric and a mode; give them here or in TuneConfig")
        return metric, checks.one_of("min", "max")("mode", mode)

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> Result:
        """The trial with the best last value; or with `scope`, the best of "all", "avg", "last-5-avg" or "last-10-avg".

        What is not a number never wins, and an infinity only without `filter_nan_and_inf`. Of equals, the first wins.
        """
        metric, mode = self._goal(metric, mode)
        checks.one_of(*_SCOPES)("scope", scope)
        trials = self._record.trials
        keys = [_trial_key(trial, metric, mode, scope, filter_nan_and_inf) for trial in trials]
        if all(key == UNUSABLE for key in keys):
            names = sorted({name for trial in trials if trial.reports for name in flat(trial.reports[-1].shown)})
            hint = f"{self.num_errors} failed, and the metrics are {', '.join(names) or 'none'}"
            raise RuntimeError(f"none of the {len(trials)} trials has a usable value of {metric!r}; {hint}")
        return self._results[keys.index(max(keys))]

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> Any:
        """A pandas DataFrame with each trial's last report, or its best by a metric, and its `config/...` columns."""
        if filter_metric is None and filter_mode is None:
            return data_frame(result.metrics | {"logdir": result.path} for result in self)
        metric, mode = self._goal(filter_metric, filter_mode)
        best = (
            _best_report(
                trial,
                metric,
                mode,
            )
            for trial in self._record.trials
        )
        rows = (result._report(at) | {"logdir": result.path} for result, at in zip(self, best, strict=True))
        return data_frame(rows)

    def __repr__(self) -> str:
        return f"<ResultGrid of {len(self)} trials, {self.num_errors} failed, at {self.experiment_path}>"

"""Schedulers: what stops poor trials early. Optuna's pruners do the judging."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from actorflow._library import checks
from actorflow._trials.config import check_goal

if TYPE_CHECKING:
    from optuna.pruners import BasePruner

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "FIFOScheduler", "MedianStoppingRule"]

_TICKS = 1000  # Optuna's steps are whole numbers, and a time need not be.


class TrialScheduler:
    """The base of the schedulers. They hold only settings: each `fit` makes pruners of its own from them."""

    time_attr: str
    metric: str | None
    mode: str | None
    grace_period: float
    max_t: float = float("inf")

    def _pruners(self) -> list[BasePruner]:
        """Make new pruners. Trials are assigned to them in turn."""
        raise NotImplementedError

    def _entry(self, time: float, count: int, value: float, mean: float) -> tuple[int, float]:
        """For a trial's `count`-th report: the step and the value that its pruner gets."""
        raise NotImplementedError

    def _step_after(self, step: int) -> int:
        """The next step that its pruner cares about. A report costs a pruner more for each earlier one."""
        return step + 1


class FIFOScheduler:
    """Stops no trial, which is the default."""


@dataclasses.dataclass
class AsyncHyperBandScheduler(TrialScheduler):
    """Successive halving. At `grace_period`, and at each multiple of that by `reduction_factor`, a trial goes on only
    if it is among the best one in `reduction_factor` that got there. Every trial stops at `max_t`."""

    time_attr: str = "training_iteration"
    metric: str | None = None
    mode: str | None = None
    max_t: float = 100
    grace_period: float = 1
    reduction_factor: float = 4
    brackets: int = 1

    def __post_init__(self) -> None:
        check_goal(self.metric, self.mode)
        checks.whole(1)("brackets", self.brackets)
        if not 1 / _TICKS <= checks.amount("grace_period", self.grace_period) <= self.max_t:
            raise ValueError(f"grace_period must be above 0 and at most max_t, {self.max_t}, not {self.grace_period}")
        if checks.amount("reduction_factor", self.reduction_factor) % 1 or self.reduction_factor < 2:
            raise ValueError(f"reduction_factor must be a whole number from 2, not {self.reduction_factor}")

    def _pruners(self) -> list[BasePruner]:
        from optuna.pruners import SuccessiveHalvingPruner

        first, factor = round(self.grace_period * _TICKS), int(self.reduction_factor)
        return [SuccessiveHalvingPruner(first, factor, min_early_stopping_rate=rate) for rate in range(self.brackets)]

    def _entry(self, time: float, count: int, value: float, mean: float) -> tuple[int, float]:
        return round(time * _TICKS), value

    def _step_after(self, step: int) -> int:
        rung = round(self.grace_period * _TICKS)
        while rung <= step:
            rung *= int(self.reduction_factor)
        return rung


ASHAScheduler = AsyncHyperBandScheduler


@dataclasses.dataclass
class MedianStoppingRule(TrialScheduler):
    """After `grace_period`, stops a trial whose running mean has never been as good as the median of the ended trials'
    running means after as many reports. At least `min_samples_required` of them must have got that far."""

    time_attr: str = "time_total_s"
    metric: str | None = None
    mode: str | None = None
    grace_period: float = 60.0
    min_samples_required: int = 3

    def __post_init__(self) -> None:
        check_goal(self.metric, self.mode)
        checks.amount("grace_period", self.grace_period)
        checks.whole(1)("min_samples_required", self.min_samples_required)

    def _pruners(self) -> list[BasePruner]:
        from optuna.pruners import MedianPruner

        return [MedianPruner(n_startup_trials=0, n_min_trials=self.min_samples_required)]

    def _entry(self, time: float, count: int, value: float, mean: float) -> tuple[int, float]:
        return count, mean

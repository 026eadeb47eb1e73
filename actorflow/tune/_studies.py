"""Optuna's part: drawing values and judging reports. Its studies live in memory, and are rebuilt from the events."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import InMemoryStorage
from optuna.trial import TrialState

from actorflow._library.stored import decode, encode
from actorflow._trials.events import ERROR, TERMINATED
from actorflow._trials.state import UNUSABLE, Trial, score_key
from actorflow._trials.values import flat, score
from actorflow.tune._space import Choice, Grid, Range, Space
from actorflow.tune.schedulers import TrialScheduler
from actorflow.tune.search._searchers import Searcher


class _Study(optuna.Study):
    """A study that its sampler may stop. Optuna's raises if that happens outside `optimize`, which we never call."""

    is_exhausted = False

    def stop(self) -> None:
        self.is_exhausted = True


def _study(
    mode: str | None, sampler: BaseSampler, storage: InMemoryStorage, pruner: BasePruner | None = None
) -> _Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))  # It would announce itself.
    try:
        created = optuna.create_study(
            storage=storage, sampler=sampler, direction="maximize" if mode == "max" else "minimize"
        )
        return _Study(created.study_name, storage, sampler, pruner)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(domain: Range | Choice) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.categories)))
    if domain.whole:
        return IntDistribution(int(domain.low), int(domain.high), domain.log, int(domain.step or 1))
    return FloatDistribution(domain.low, domain.high, domain.log, domain.step)


class Sampling:
    """Draws trials' values with an Optuna sampler. A trial has the same number in the study as in the search."""

    def __init__(self, space: Space, searcher: Searcher, metric: str | None, mode: str | None, seed: int) -> None:
        self._space, self._metric = space, metric
        self._points = [self._draws_of(point) for point in searcher.points_to_evaluate or ()]
        self._storage = InMemoryStorage()
        self._study = _study(mode, sampler=searcher.new_sampler(seed), storage=self._storage)
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)
        self._distributions: dict[str, BaseDistribution] = {
            name: _distribution(domain)
            for name, domain in space.domains.items()
            if isinstance(domain, Range | Choice) and not isinstance(domain, Grid)
        }

    def _draws_of(self, point: Mapping[str, Any]) -> dict[str, Any]:
        draws = {}
        for name, value in flat(point).items():
            if not isinstance(domain := self._space.domains.get(name), Range | Choice) or isinstance(domain, Grid):
                raise ValueError(f"points_to_evaluate has {name!r}, which is not drawn from param_space")
            try:
                draws[name] = domain.draw_of(value)
            except ValueError:
                raise ValueError(f"points_to_evaluate has {name}={value!r}, which is not among its choices") from None
            if isinstance(domain, Range) and not domain.low <= draws[name] <= domain.high:
                raise ValueError(f"points_to_evaluate has {name}={value!r}, which is outside its bounds")
        return draws

    def state(self) -> bytes:
        """The encoded sampler. With it and the trials, `restore` draws next what an undisturbed search would."""
        return encode((self._study.sampler, self._storage.get_study_system_attrs(self._study_id)), "the sampler")

    def restore(self, state: bytes, trials: Iterable[tuple[Trial, dict[str, Any]]]) -> None:
        """Go on from what `state` gave, and from the earlier trials, each with its draws."""
        self._study.sampler, attributes = decode(state)
        for key, value in attributes.items():
            self._storage.set_study_system_attr(self._study_id, key, value)
        for trial, draws in trials:
            params = {name: value for name, value in draws.items() if name in self._distributions}
            value, state_of = self._outcome(trial)
            distributions = {name: self._distributions[name] for name in params}
            known = optuna.create_trial(state=state_of, value=value, params=params, distributions=distributions)
            self._study.add_trial(known)

    def _outcome(self, trial: Trial) -> tuple[float | None, TrialState]:
        if trial.status not in (TERMINATED, ERROR):
            return None, TrialState.RUNNING
        value = trial.last_score(self._metric) if self._metric and trial.status == TERMINATED else None
        return (value, TrialState.COMPLETE) if score_key(value, None) != UNUSABLE else (None, TrialState.FAIL)

    def ask(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """A new trial's draws, and its config."""
        if (sample := number // self._space.grid_size) < len(self._points):
            self._study.enqueue_trial(self._points[sample])
        asked = self._study.ask()

        def draw(name: str) -> Any:
            of = self._distributions[name]
            if isinstance(of, CategoricalDistribution):
                return asked.suggest_categorical(name, of.choices)
            if isinstance(of, IntDistribution):
                return asked.suggest_int(name, of.low, of.high, step=of.step, log=of.log)
            assert isinstance(of, FloatDistribution)
            return asked.suggest_float(name, of.low, of.high, step=of.step, log=of.log)

        draws = self._space.grid_point(number)
        return draws, self._space.config(draws, draw)

    def tell(self, trial: Trial) -> bool:
        """Give the sampler an ended trial's score. Returns False once it has nothing left to try."""
        if type(self._study.sampler) is optuna.samplers.RandomSampler:
            return True  # It learns nothing, and telling is a third of what a short trial costs here.
        self._study.tell(trial.number, *self._outcome(trial))
        return not self._study.is_exhausted


@dataclasses.dataclass
class _Judged:
    """A running trial as its pruner knows it."""

    trial: optuna.Trial
    due: int  # The next step to report.
    count: int = 0
    total: float = 0.0


class Pruning:
    """Decides with a scheduler's Optuna pruners which trials stop early."""

    def __init__(self, scheduler: TrialScheduler, metric: str, mode: str) -> None:
        self._scheduler, self._metric = scheduler, metric
        sampler = optuna.samplers.RandomSampler()
        self._studies = [_study(mode, sampler, InMemoryStorage(), pruner) for pruner in scheduler._pruners()]
        self._open: dict[int, _Judged] = {}

    def should_stop(self, number: int, result: Mapping[str, Any]) -> bool:
        time, value = score(result, self._scheduler.time_attr), score(result, self._metric)
        if time is None or not 0 <= time < math.inf:
            return False
        if value is None:
            return time >= self._scheduler.max_t
        if not (judged := self._open.get(number)):
            study = self._studies[number % len(self._studies)]
            judged = self._open[number] = _Judged(study.ask(), self._scheduler._step_after(-1))
        if not math.isfinite(value):  # It must not set a bar for the others.
            return time >= self._scheduler.grace_period
        count, total = result["training_iteration"], judged.total + value
        step, value = self._scheduler._entry(time, count, value, total / (judged.count + 1))
        if is_new := step >= judged.due:  # A trial that starts again repeats the reports since its checkpoint.
            judged.due, judged.count, judged.total = self._scheduler._step_after(step), judged.count + 1, total
            judged.trial.report(value, step)
        may_judge = is_new and time >= self._scheduler.grace_period
        return (may_judge and judged.trial.should_prune()) or time >= self._scheduler.max_t

    def close(self, number: int) -> None:
        """Note that a trial has ended. What it reported stays, as the measure for others."""
        if judged := self._open.pop(number, None):
            judged.trial.study.tell(judged.trial, 0.0)

"""Optuna's part: drawing values and judging reports. Its studies live in memory, and are rebuilt from the record."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from actorflow._trials.state import ERROR, TERMINATED, Trial, merit
from actorflow._trials.values import flat, score
from actorflow.tune._space import Choice, Grid, Range, Space
from actorflow.tune.schedulers import TrialScheduler
from actorflow.tune.search._searchers import Searcher
from actorflow.workflow._stored import decode, encode


def _study(mode: str | None, **parts: Any) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))  # It would announce itself.
    try:
        return optuna.create_study(direction="maximize" if mode == "max" else "minimize", **parts)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _distribution(domain: Range | Choice) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.categories)))
    if domain.whole:
        return IntDistribution(int(domain.low), int(domain.high), domain.log, int(domain.step or 1))
    return FloatDistribution(domain.low, domain.high, domain.log, domain.step)


class Sampling:
    """A trial has the same number here as in the record."""

    def __init__(self, space: Space, searcher: Searcher, metric: str | None, mode: str | None, seed: int) -> None:
        self._space, self._metric = space, metric
        self._points = [self._draws_of(point) for point in searcher.points_to_evaluate or ()]
        self._storage = optuna.storages.InMemoryStorage()
        self._study = _study(mode, sampler=searcher.new_sampler(seed), storage=self._storage)
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)
        self._distributions: dict[str, Any] = {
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
        """With the trials, all that it takes to draw next what an undisturbed search would."""
        return encode((self._study.sampler, self._storage.get_study_system_attrs(self._study_id)), "the sampler")

    def restore(self, state: bytes, trials: Iterable[tuple[Trial, dict[str, Any]]]) -> None:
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
        return (value, TrialState.COMPLETE) if merit(value, None)[0] else (None, TrialState.FAIL)

    def ask(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """A new trial's draws, and its config."""
        if (sample := number // self._space.grid_size) < len(self._points):
            self._study.enqueue_trial(self._points[sample])
        asked = self._study.ask()

        def draw(name: str) -> Any:
            of = self._distributions[name]
            if isinstance(of, CategoricalDistribution):
                return asked.suggest_categorical(name, of.choices)
            suggest: Any = asked.suggest_int if isinstance(of, IntDistribution) else asked.suggest_float
            return suggest(name, of.low, of.high, step=of.step, log=of.log)

        draws = self._space.grid_point(number)
        return draws, self._space.config(draws, draw)

    def tell(self, trial: Trial) -> bool:
        """False once a sampler that tries everything has done so."""
        if type(self._study.sampler) is optuna.samplers.RandomSampler:
            return True  # It learns nothing, and telling is a third of what a short trial costs here.
        try:
            self._study.tell(trial.number, *self._outcome(trial))
        except RuntimeError as error:
            if "Study.stop" not in str(error):
                raise
            return False
        return True


@dataclasses.dataclass
class _Judged:
    trial: optuna.Trial
    due: int  # The next step to report.
    count: int = 0
    total: float = 0.0


class Pruning:
    def __init__(self, scheduler: TrialScheduler, metric: str, mode: str) -> None:
        self._scheduler, self._metric = scheduler, metric
        sampler = optuna.samplers.RandomSampler()
        self._studies = [_study(mode, pruner=pruner, sampler=sampler) for pruner in scheduler._pruners()]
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
        """What an ended trial reported stays, as the measure for others."""
        if judged := self._open.pop(number, None):
            judged.trial.study.tell(judged.trial, 0.0)

"""The searchers, which are only settings: each `fit` makes a study of its own from them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actorflow._library import checks
from actorflow._trials.config import check_goal

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


class Searcher:
    """The base of the searchers."""

    metric: str | None = None
    mode: str | None = None
    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    max_concurrent = 0
    batch = False

    @property
    def learns(self) -> bool:
        """Whether it uses earlier trials' scores, and so needs a metric and a mode."""
        return False

    def new_sampler(self, default_seed: int) -> BaseSampler:
        """Make the Optuna sampler for one search. It may use `default_seed` if the user gave none."""
        raise NotImplementedError


@dataclasses.dataclass
class BasicVariantGenerator(Searcher):
    """Random values. Without a `random_state`, the seed comes from `numpy.random`."""

    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    max_concurrent: int = 0
    _: dataclasses.KW_ONLY
    random_state: int | None = None

    def __post_init__(self) -> None:
        checks.whole(0)("max_concurrent", self.max_concurrent)

    def new_sampler(self, default_seed: int) -> BaseSampler:
        from optuna.samplers import RandomSampler

        return RandomSampler(default_seed if self.random_state is None else self.random_state)


@dataclasses.dataclass(kw_only=True)
class OptunaSearch(Searcher):
    """Values from an Optuna `sampler`, by default TPE with this `seed`. `points_to_evaluate` are tried first."""

    metric: str | None = None
    mode: str | None = None
    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    sampler: BaseSampler | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_goal(self.metric, self.mode)
        if self.sampler is not None and not hasattr(self.sampler, "sample_independent"):
            raise TypeError(
                f"sampler must be one of Optuna's, such as optuna.samplers.TPESampler(), not {self.sampler!r}"
            )
        if self.sampler is not None and self.seed is not None:
            raise ValueError("seed is for the default sampler; give it to your own sampler instead")

    @property
    def learns(self) -> bool:
        return True

    def new_sampler(self, default_seed: int) -> BaseSampler:
        from optuna.samplers import TPESampler

        return copy.deepcopy(self.sampler) if self.sampler is not None else TPESampler(seed=self.seed)


class ConcurrencyLimiter(Searcher):
    """At most `max_concurrent` of the searcher's trials at once. With `batch`, they all end before the next start."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        if not isinstance(searcher, Searcher):
            raise TypeError(f"searcher must be one from actorflow.tune.search, not {searcher!r}")
        self.searcher, self.batch = searcher, batch
        self.max_concurrent = checks.whole(1)("max_concurrent", max_concurrent)
        self.metric, self.mode, self.points_to_evaluate = searcher.metric, searcher.mode, searcher.points_to_evaluate

    @property
    def learns(self) -> bool:
        return self.searcher.learns

    def new_sampler(self, default_seed: int) -> BaseSampler:
        return self.searcher.new_sampler(default_seed)

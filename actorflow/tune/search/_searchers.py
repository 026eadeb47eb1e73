"""The searchers, which are only settings: each `fit` makes a study of its own from them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from actorflow._model import options as opts
from actorflow._trials.config import check_goal


class Searcher:
    metric: str | None = None
    mode: str | None = None
    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    max_concurrent = 0
    batch = False

    def new_sampler(self, spare_seed: int) -> Any:
        raise NotImplementedError


@dataclasses.dataclass
class BasicVariantGenerator(Searcher):
    """Random values. Without a `random_state`, the seed comes from `numpy.random`."""

    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    max_concurrent: int = 0
    _: dataclasses.KW_ONLY
    random_state: int | None = None

    def __post_init__(self) -> None:
        opts.whole(0)("max_concurrent", self.max_concurrent)

    def new_sampler(self, spare_seed: int) -> Any:
        from optuna.samplers import RandomSampler

        return RandomSampler(spare_seed if self.random_state is None else self.random_state)


@dataclasses.dataclass(kw_only=True)
class OptunaSearch(Searcher):
    """Values from an Optuna `sampler`, by default TPE with this `seed`. `points_to_evaluate` are tried first."""

    metric: str | None = None
    mode: str | None = None
    points_to_evaluate: Sequence[dict[str, Any]] | None = None
    sampler: Any = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_goal(self.metric, self.mode)
        if self.sampler is not None and not hasattr(self.sampler, "sample_independent"):
            raise TypeError(
                f"sampler must be one of Optuna's, such as optuna.samplers.TPESampler(), not {self.sampler!r}"
            )
        if self.sampler is not None and self.seed is not None:
            raise ValueError("seed is for the default sampler; give it to your own sampler instead")

    def new_sampler(self, spare_seed: int) -> Any:
        from optuna.samplers import TPESampler

        return copy.deepcopy(self.sampler) if self.sampler is not None else TPESampler(seed=self.seed)


class ConcurrencyLimiter(Searcher):
    """At most `max_concurrent` of the searcher's trials at once. With `batch`, they all end before the next start."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        if not isinstance(searcher, Searcher):
            raise TypeError(f"searcher must be one from actorflow.tune.search, not {searcher!r}")
        self.searcher, self.batch = searcher, batch
        self.max_concurrent = opts.whole(1)("max_concurrent", max_concurrent)
        self.metric, self.mode, self.points_to_evaluate = searcher.metric, searcher.mode, searcher.points_to_evaluate

    def new_sampler(self, spare_seed: int) -> Any:
        return self.searcher.new_sampler(spare_seed)

"""Searchers: what chooses each trial's values. Optuna's samplers do the choosing."""

from actorflow.tune.search import optuna
from actorflow.tune.search._searchers import BasicVariantGenerator, ConcurrencyLimiter

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "optuna"]

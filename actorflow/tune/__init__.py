"""Hyperparameter search. Every trial is recorded in the store, so a search that is killed can be restored."""

from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.config import CheckpointConfig, FailureConfig, RunConfig
from actorflow._trials.result import Result
from actorflow._trials.session import get_checkpoint, get_context, report
from actorflow.tune import schedulers, search, stopper
from actorflow.tune._hooks import Callback
from actorflow.tune._results import ResultGrid
from actorflow.tune._space import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qrandint,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from actorflow.tune._trainable import with_parameters, with_resources
from actorflow.tune._tuner import TuneConfig, Tuner
from actorflow.tune.stopper import Stopper

__all__ = [
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "TuneConfig",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qrandint",
    "quniform",
    "randint",
    "randn",
    "report",
    "sample_from",
    "schedulers",
    "search",
    "stopper",
    "uniform",
    "with_parameters",
    "with_resources",
]

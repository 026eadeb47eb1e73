"""Training in a group of processes, which starts again from its last checkpoint when one of them fails."""

from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.config import CheckpointConfig, FailureConfig, RunConfig
from actorflow._trials.result import Result
from actorflow._trials.session import get_checkpoint, get_context, report
from actorflow._trials.state import RunStatus
from actorflow.train import torch
from actorflow.train._config import ScalingConfig
from actorflow.train._group import TrainingFailedError
from actorflow.train._trainer import DataParallelTrainer, TrainRunInfo, get_run, list_runs

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "DataParallelTrainer",
    "FailureConfig",
    "Result",
    "RunConfig",
    "RunStatus",
    "ScalingConfig",
    "TrainRunInfo",
    "TrainingFailedError",
    "get_checkpoint",
    "get_context",
    "get_run",
    "list_runs",
    "report",
    "torch",
]

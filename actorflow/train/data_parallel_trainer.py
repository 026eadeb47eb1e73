"""The path from which Ray programs import the trainer."""

from actorflow.train._trainer import DataParallelTrainer

__all__ = ["DataParallelTrainer"]

"""A checkpoint that holds one number. Workers import this too."""

import tempfile
from pathlib import Path

from actorflow import tune


def save(metrics, step, file="step"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_text(str(step))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def saved(checkpoint, file="step"):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, file).read_text())


def next_step(file="step"):
    checkpoint = tune.get_checkpoint()
    return saved(checkpoint, file) + 1 if checkpoint else 0

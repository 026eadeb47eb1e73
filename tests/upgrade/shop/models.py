"""A search, a training run and a deployment. Before the upgrade, the first two never end."""

import json
import os
import tempfile
import time
from pathlib import Path

from actorflow import serve, train, tune


def note(label):
    with open("effects", "a") as effects:
        effects.write(json.dumps([None, label, None]) + "\n")


def epochs(name, stalls):
    """Three epochs, from the last checkpoint on."""
    first = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first = int(Path(folder, "epoch").read_text()) + 1
    for epoch in range(first, 3):
        note(f"{name} epoch {epoch}")
        while stalls and epoch == 2 and "SHOP_DEPLOY" in os.environ:
            time.sleep(1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            train.report({"epoch": epoch}, checkpoint=train.Checkpoint.from_directory(folder))


def trial(config):
    epochs(f"width {config['width']}", stalls=config["width"] == 2)


def tuner():
    return tune.Tuner(
        trial,
        param_space={"width": tune.grid_search([1, 2, 3]), "rate": tune.loguniform(0.01, 1)},
        tune_config=tune.TuneConfig(metric="epoch", mode="max", max_concurrent_trials=1),
        run_config=tune.RunConfig(name="search", storage_path="results", verbose=0),
    )


def training_loop():
    epochs("training", stalls=True)


def trainer():
    return train.DataParallelTrainer(
        training_loop, run_config=train.RunConfig(name="training", storage_path="results", verbose=0)
    )


@serve.deployment
class Greeter:
    def __init__(self, word):
        self.word = word

    def __call__(self, name):
        return f"{self.word}, {name}"

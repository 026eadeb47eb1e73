"""Searches and training runs whose script is killed at random moments, until they finish."""

import os
import random
import subprocess

import pytest

SCRIPT = """
    import sys, tempfile, time
    from pathlib import Path
    import actorflow as af
    from actorflow import train, tune

    def count(config):
        first, name = 0, f"rank{train.get_context().get_world_rank()}"
        if checkpoint := tune.get_checkpoint():
            first = int(Path(checkpoint.path, name).read_text()) + 1
        for step in range(first, config["steps"]):
            time.sleep(0.01)
            with tempfile.TemporaryDirectory(dir=".") as folder:
                Path(folder, name).write_text(str(step))
                tune.report({"step": step}, checkpoint=tune.Checkpoint(folder))

    af.init(num_cpus=2)
    config = tune.RunConfig("run", "results", checkpoint_config=tune.CheckpointConfig(1), verbose=0)
    if sys.argv[1] == "train":
        scaling = train.ScalingConfig(num_workers=2)
        trainer = train.DataParallelTrainer(
            count, train_loop_config={"steps": 600}, scaling_config=scaling, run_config=config
        )
        results = [trainer.fit()]
    else:
        if tune.Tuner.can_restore("results/run"):
            tuner = tune.Tuner.restore("results/run", count)
        else:
            space = {"steps": 4, "x": tune.uniform(0, 1), "n": tune.grid_search(range(300))}
            tuner = tune.Tuner(count, param_space=space, run_config=config)
        results = tuner.fit()
        assert [result.config["n"] for result in results] == list(range(300))
        assert len({result.config["x"] for result in results}) == 300
    for result in results:
        assert not result.error, result.error
        assert list(result.metrics_dataframe["step"]) == list(range(result.config["steps"]))
        assert Path(result.checkpoint.path, "rank0").read_text() == str(result.config["steps"] - 1)
"""


@pytest.mark.parametrize("kind", ["tune", "train"])
def test_every_report_is_recorded_once_however_often_the_script_is_killed(project, kind):
    seed = int(os.environ.get("SEED") or random.randrange(1 << 32))
    chance, script, kills = random.Random(seed), project.write("script.py", SCRIPT), 0
    while True:
        with project.start(script, kind) as process:
            try:
                errors = process.communicate(timeout=chance.uniform(0.5, 3) + kills / 10)[1]
                break
            except subprocess.TimeoutExpired:
                process.kill()
                kills += 1
    print(f"SEED={seed}: {kills} kills")
    assert (process.returncode, errors, kills > 0) == (0, "", True)

import os
import signal
import threading
import time

import pytest
from support import is_alive, until
from trials_support import next_step, save, saved

import actorflow as af
from actorflow import train, tune
from actorflow.exceptions import UnschedulableError, WorkflowStillActiveError

pytestmark = pytest.mark.usefixtures("node")


def trainer(loop, workers=2, config=None, **run):
    return train.DataParallelTrainer(
        loop,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig(**{"name": "job", "verbose": 0} | run),
    )


def test_a_killed_group_goes_on_from_its_last_checkpoint_and_so_does_a_later_fit():
    def loop(config):
        context = train.get_context()
        rank = context.get_world_rank()
        assert (context.get_world_size(), context.get_local_rank(), os.environ["RANK"]) == (2, rank, str(rank))
        for step in range(first := next_step(f"rank{rank}"), config["steps"]):
            if (rank, step, first) == (1, 2, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            save({"step": step, "first": first, "rank": rank}, step, f"rank{rank}")

    rules = {"failure_config": train.FailureConfig(max_failures=1), "checkpoint_config": train.CheckpointConfig(2)}
    result = trainer(loop, config={"steps": 4}, **rules).fit()
    assert (result.metrics, result.error) == ({"step": 3, "first": 2, "rank": 0}, None)
    assert saved(result.checkpoint, "rank0") == saved(result.checkpoint, "rank1") == 3
    assert sorted(os.listdir(result.path)) == ["checkpoint_000002", "checkpoint_000003", "train.id"]
    run = train.get_run("job")
    assert (run.run_status, run.status_detail, run.run_error, run.facts["failures"]) == ("FINISHED", None, None, 1)
    result = trainer(loop, config={"steps": 5}, **rules).fit()
    assert list(result.metrics_dataframe["first"]) == [0, 0, 2, 2, 4]
    assert [run.name for run in train.list_runs()] == ["job"]


def test_the_first_error_is_recorded_and_waiting_peers_are_killed(tmp_path):
    def loop():
        (tmp_path / f"{os.getpid()}.pid").touch()
        train.report({})
        if train.get_context().get_world_rank() == 1:
            raise ValueError("\x1b[2J" + "x" * 60_000 + "the end")
        threading.Event().wait()

    with pytest.raises(train.TrainingFailedError, match=r"each of 2 tries.*rank 1 failed: ValueError") as caught:
        trainer(loop, failure_config=train.FailureConfig(max_failures=1)).fit()
    assert type(caught.value.__cause__) is type(caught.value.worker_failures[1]) is ValueError
    run = train.get_run("job")
    assert (run.run_status, run.failed_rank, run.run_error) == ("ERRORED", 1, "x" * 49_992 + "the end\n")
    assert run.status_detail.startswith("rank 1 failed: ValueError: \\x1b[2Jxx")
    pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert len(pids) == 4
    until(lambda: not any(map(is_alive, pids)) and af.available_resources()["CPU"] == 2)


def test_a_group_is_placed_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr("actorflow.train._group._WARN_AFTER", 0.1)

    def loop():
        (tmp_path / f"{os.getpid()}.pid").touch()
        if train.get_context().get_world_rank() == 0:
            return train.report({"alone": True})
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return None

    with pytest.raises(UnschedulableError):
        trainer(loop, workers=3).fit()
    assert train.get_run("job").run_status == "ERRORED"
    taken = af.util.placement_group([{"CPU": 1}])
    assert taken.wait()
    fitting = af.remote(mode="thread", num_cpus=0)(lambda: trainer(loop).fit().metrics).remote()
    until(lambda: train.get_run("job").status_detail == "waiting for room for 2 workers of 1 CPU")
    assert (train.get_run("job").run_status, list(tmp_path.glob("*.pid"))) == ("RUNNING", [])
    with pytest.raises(WorkflowStillActiveError):
        trainer(loop).fit()
    af.util.remove_placement_group(taken)
    until(lambda: "waiting for rank 1 to report" in str(train.get_run("job").status_detail))
    (tmp_path / "go").touch()
    assert af.get(fitting) == {"alone": True}
    with pytest.raises(LookupError, match="actorflow train list"):
        train.get_run("other")


def test_a_trial_can_train_a_group_which_ends_with_it():
    def objective(config):
        name = tune.get_context().get_trial_id()
        return trainer(lambda given: train.report({"twice": given["x"] * 2}), config=config, name=name).fit().metrics

    search = tune.Tuner(objective, param_space={"x": tune.grid_search([1, 2])}, run_config=tune.RunConfig(verbose=0))
    assert [result.error or result.metrics["twice"] for result in search.fit()] == [2, 4]

    def doomed(config):
        trial = os.getpid()
        trainer(lambda: (os.kill(trial, signal.SIGKILL), time.sleep(600)), workers=1).fit()

    assert tune.Tuner(doomed, run_config=tune.RunConfig(verbose=0)).fit().num_errors == 1
    until(lambda: train.get_run("job").run_status == "ABORTED" and af.available_resources()["CPU"] == 2)

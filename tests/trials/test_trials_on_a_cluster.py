"""Searches and training groups whose nodes are killed."""

import os
import signal
import time

import pytest
from trials_support import next_step, save

import actorflow as af
from actorflow import train, tune
from actorflow.cluster_utils import Cluster
from actorflow.exceptions import NodeDiedError, UnschedulableError
from actorflow.tune.search.optuna import OptunaSearch


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


def search(cluster, count, doom, at_once, **options):
    """`doom` has the numbers of the trials that kill their node, once."""
    pids = {node.node_id: node.pid for node in [cluster.add_node(num_cpus=1) for _ in range(2)]}
    af.init(cluster.address, placement_timeout=2, **options)
    target, marks = af.put(0.25), cluster.address

    def objective(config):
        number, here = int(tune.get_context().get_trial_id()[-5:]), af.get_runtime_context().node_id
        if number in doom and not os.path.exists(mark := f"{marks}/killed-{number}"):
            os.mkdir(mark)
            os.kill(pids[here], signal.SIGKILL)
            time.sleep(600)
        return {"loss": abs(config["x"] - af.get(target)), "node": here}

    settings = tune.TuneConfig("min", "loss", OptunaSearch(seed=0), num_samples=count, max_concurrent_trials=at_once)
    return tune.Tuner(objective, param_space={"x": tune.uniform(0, 1)}, tune_config=settings)


def test_a_search_goes_on_without_a_killed_node(cluster):
    results = search(cluster, 200, {60}, 2).fit()
    assert (len(results), results.num_terminated) == (200, 200)
    assert len({result.metrics["node"] for result in results[100:]}) == 1
    assert results.get_best_result().metrics["loss"] < 0.01


def test_without_retries_a_killed_node_costs_its_trial_and_with_no_node_left_the_error_says_so(cluster):
    tuner = search(cluster, 40, {10, 30}, 1, max_retries=0)
    with pytest.raises(UnschedulableError, match="no node"):
        tuner.fit()
    results = tuner.get_results()
    assert [type(results[number].error) for number in (10, 30)] == [NodeDiedError] * 2
    assert results.num_terminated == 29
    cluster.add_node(num_cpus=1)
    results = tuner.fit()
    assert (results.num_terminated, results.num_errors) == (38, 2)


def test_a_group_across_nodes_starts_again_on_those_that_are_left(cluster):
    pids = {node.node_id: node.pid for node in [cluster.add_node(num_cpus=2) for _ in range(2)]}
    af.init(cluster.address)

    def loop():
        context = train.get_context()
        for step in range(first := next_step(), 4):
            if (context.get_world_rank(), step, first) == (1, 2, 0):
                assert (context.get_node_rank(), context.get_local_rank()) == (1, 0)
                os.kill(pids[af.get_runtime_context().node_id], signal.SIGKILL)
                time.sleep(600)
            save({"together": context.get_local_world_size()}, step)

    scaling = train.ScalingConfig(num_workers=2, placement_strategy="SPREAD")
    config = train.RunConfig("job", failure_config=train.FailureConfig(max_failures=1))
    result = train.DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()
    assert list(result.metrics_dataframe["together"]) == [1, 1, 2, 2]

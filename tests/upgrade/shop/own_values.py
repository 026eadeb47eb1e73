"""Values of actorflow's own classes that were later renamed or moved, and how a release stored and hashed them.

Run this with that release's code, and the file to write as its argument.
"""

import base64
import json
import lzma
import pathlib
import pickle
import sys

from actorflow import serve, train, tune
from actorflow.tune._tuner import Tuner
from actorflow.util.placement_group import PlacementGroup
from actorflow.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy


def samples(find):
    """`find` gives a private class by the module and the name that it had in that release."""
    shape = find("_core.scheduler", "Shape")(10_000, 0, (("disk", 20_000),), for_life=True)
    group = PlacementGroup(find("_core.strategies", "GroupSpec")("id", (shape,), "PACK", "name"))
    config = tune.TuneConfig(metric="loss", mode="min", scheduler=tune.schedulers.AsyncHyperBandScheduler())
    return {
        "resource request": shape,
        "placement group": group,
        "strategies": [PlacementGroupSchedulingStrategy(group, 0), NodeAffinitySchedulingStrategy("node", True)],
        "strategy in options": PlacementGroupSchedulingStrategy(group, 0)._strategy(),
        "runtime environment": find("_core.options", "RuntimeEnv")(),
        "desired state": find("serve._specs", "Wanted")(serve.HTTPOptions(port=1), (), 3),
        "many desired states": [find("serve._specs", "Wanted")(serve.HTTPOptions(), (), n) for n in range(10)],
        "experiment state": find("_trials.record", "Record")("tune", "/results"),
        "call options": find("_durable.visits", "Terms")("key"),
        "graph target": find("workflow._graphs", "_Named")(1, {"name": "a"}),
        "tune config": find("tune._tuner", "Plan")(config),
        "tuner": Tuner(abs, param_space={"x": tune.uniform(0, 1)}, tune_config=config),
        "classes": [find("tune._tuner", "SearchJob"), find("train._group", "TrainingJob"), train.ScalingConfig()],
    }


def write(file):
    import importlib

    from actorflow._wire.fingerprint import fingerprint

    from actorflow.workflow._stored import encode

    rows = {}
    for name, value in samples(lambda at, name: getattr(importlib.import_module(f"actorflow.{at}"), name)).items():
        stored = encode(value, name)
        rows[name] = {"stored": base64.b64encode(stored).decode(), "made": fingerprint((value,)).hex()}
        rows[name]["loaded"] = fingerprint((pickle.loads(stored),)).hex()
    pathlib.Path(file).write_bytes(lzma.compress(json.dumps(rows).encode()))


if __name__ == "__main__":
    write(sys.argv[1])

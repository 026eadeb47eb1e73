"""A search of short trials. The same code runs on actorflow and on Ray."""

import importlib
import os

from measuring import expect, main, timed

library = importlib.import_module(os.environ["BENCH_LIBRARY"])
tune = importlib.import_module(f"{library.__name__}.tune")


def objective(config):
    for step in range(3):
        tune.report({"score": config["x"] * step})


def search(count):
    return tune.Tuner(
        objective,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="score", mode="max", num_samples=count, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.path.abspath("results"), verbose=0),
    ).fit()


def trials(count):
    search(2)  # A warm-up.
    with timed(seconds := []):
        results = search(count)
    expect([result.metrics["training_iteration"] for result in results], [3] * count)
    return count / seconds[0]


def many_trials(count):
    return 1e6 / trials(count)


if __name__ == "__main__":
    library.init(num_cpus=2)
    main(globals())
    library.shutdown()

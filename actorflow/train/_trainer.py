"""`DataParallelTrainer`, and reading about training runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from actorflow._library import checks
from actorflow._trials import launch, reader
from actorflow._trials.config import RunConfig, or_default
from actorflow._trials.reader import Overview
from actorflow._trials.result import Result
from actorflow._trials.session import takes
from actorflow._trials.state import TRAIN
from actorflow.train._config import BackendConfig, ScalingConfig
from actorflow.train._group import TrainingExperiment


class DataParallelTrainer:
    """Runs `train_loop_per_worker`, which takes a config or nothing, in each process of a group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        self._function = function = train_loop_per_worker
        if not callable(function) or hasattr(function, "remote") or not (takes(function, {}) or takes(function)):
            raise TypeError(f"train_loop_per_worker must be a plain function of a config or nothing, not {function!r}")
        self.train_loop_config = or_default("train_loop_config", train_loop_config, dict)
        if train_loop_config and not takes(function, {}):
            raise TypeError("train_loop_config was given, but train_loop_per_worker takes no argument")
        self.backend_config = or_default("backend_config", backend_config, BackendConfig)
        self.scaling_config = or_default("scaling_config", scaling_config, ScalingConfig)
        self.run_config = config = or_default("run_config", run_config, RunConfig)
        for name, value in (
            ("stop", config.stop),
            ("callbacks", config.callbacks),
            ("fail_fast", config.failure_config and config.failure_config.fail_fast),
        ):
            if value:
                raise TypeError(f"{name} is for Tune, and is not supported by a trainer")

    def fit(self) -> Result:
        """Train, going on from the last checkpoint if this `name` and `storage_path` have been used before.

        Raises `TrainingFailedError` when the group has failed more than `max_failures` times.
        """
        arguments = (self.train_loop_config,) if takes(self._function, {}) else ()
        name, path = launch.name_and_path(self.run_config, self._function)
        experiment = TrainingExperiment(
            name, path, self.run_config, self._function, arguments, self.scaling_config, self.backend_config
        )
        workflow_id = launch.workflow_id_in(TRAIN, path) or launch.prepare(experiment, {})
        state, error = launch.fit(experiment, workflow_id)
        if error:
            raise error
        state.trials[0].config = self.train_loop_config
        return Result(state.trials[0], in_search=False)


@dataclasses.dataclass(frozen=True)
class TrainRunInfo(Overview):
    """How a training run stands. If it is ERRORED, `run_error` has the traceback of `failed_rank`, which was first."""


def list_runs(limit: int | None = None) -> list[TrainRunInfo]:
    """The store's training runs, newest first."""
    limit = None if limit is None else checks.whole(0)("limit", limit)
    return [TrainRunInfo(**vars(run)) for run in launch.with_store(reader.list_runs, TRAIN, limit)]


def get_run(name: str) -> TrainRunInfo:
    """The newest training run with this name. Raises a `LookupError` if there is none."""
    return TrainRunInfo(**vars(launch.with_store(reader.find_run, TRAIN, checks.text("name", name))))

"""The settings of a search or a training run."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from actorflow._library import checks

T = TypeVar("T")


def check_goal(metric: str | None, mode: str | None) -> None:
    """Raise unless these can name a metric and say whether its minimum or its maximum is best."""
    if metric is not None:
        checks.text("metric", metric)
    checks.one_of(None, "min", "max")("mode", mode)


def or_default(name: str, value: T | None, kind: type[T]) -> T:
    """Check that `value` is a `kind`, and return it. For None, return a `kind` with its defaults."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
    return kind() if value is None else value


def task_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """A task's options for the likes of `{"CPU": 2, "GPU": 0.5, "license": 1}`."""
    if not isinstance(resources, Mapping):
        raise TypeError(f"resources must be a dict of names and amounts, not {resources!r}")
    other = dict(resources)
    built_in = {"num_cpus": other.pop("CPU", 0), "num_gpus": other.pop("GPU", 0), "memory": other.pop("memory", 0)}
    options = built_in | {"resources": other}
    checks.task_options("resources", options)
    return options


@dataclasses.dataclass
class FailureConfig:
    """A failed trial or group starts again from its last checkpoint up to `max_failures` times; -1 is no limit.

    With `fail_fast`, a search ends at its first failed trial; with `fail_fast="raise"`, `fit` also raises that error.
    """

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        checks.whole(-1)("max_failures", self.max_failures)
        checks.one_of(False, True, "raise")("fail_fast", self.fail_fast)
        if self.fail_fast and self.max_failures:
            raise ValueError("fail_fast ends the search at the first failure, so max_failures must be 0")


@dataclasses.dataclass
class CheckpointConfig:
    """Keep the `num_to_keep` newest checkpoints, or the best by a reported metric. The newest is never deleted."""

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            checks.whole(1)("num_to_keep", self.num_to_keep)
        if self.checkpoint_score_attribute is not None:
            checks.text("checkpoint_score_attribute", self.checkpoint_score_attribute)
        checks.one_of("min", "max")("checkpoint_score_order", self.checkpoint_score_order)


@dataclasses.dataclass
class RunConfig:
    """Checkpoints go in `storage_path/name`, by default under `results` in the store's folder.

    With `detach`, the run goes to a manager and outlives its script. `verbose=0` prints no progress. `stop` and
    `callbacks` are for Tune.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    _: dataclasses.KW_ONLY
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    verbose: int | None = None
    stop: Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None = None
    callbacks: Sequence[Any] | None = None
    detach: bool = False

    def __post_init__(self) -> None:
        name = self.name
        if name is not None and (
            os.sep in checks.text("name", name) or name in (".", "..") or len(name.encode()) > 255
        ):
            raise ValueError(f"name must be fit to name one folder, which {name!r} is not; use storage_path for a path")
        if self.storage_path is not None:
            if re.search(r"://|^[a-z][a-z0-9+]+:/", os.fspath(self.storage_path), re.IGNORECASE):
                raise ValueError("storage_path must be a local or mounted folder, not a URL")
            checks.new_path("storage_path", self.storage_path)
        if not (self.stop is None or isinstance(self.stop, Mapping) or callable(self.stop)):
            raise TypeError(f"stop must be a dict, a Stopper or a function of trial id and result, not {self.stop!r}")
        self.failure_config = or_default("failure_config", self.failure_config, FailureConfig)
        self.checkpoint_config = or_default("checkpoint_config", self.checkpoint_config, CheckpointConfig)

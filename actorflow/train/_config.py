"""The size of a training group, and how a framework sets itself up in one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from actorflow._library import checks
from actorflow._trials.config import task_options
from actorflow.train._session import WorkerSession


@dataclasses.dataclass(kw_only=True)
class ScalingConfig:
    """Each worker reserves one CPU, or with `use_gpu` one GPU, unless `resources_per_worker` says otherwise."""

    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"

    def __post_init__(self) -> None:
        checks.whole(1)("num_workers", self.num_workers)
        checks.one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")("placement_strategy", self.placement_strategy)
        task_options(given := {} if self.resources_per_worker is None else self.resources_per_worker)
        if bool(given.get("GPU", self.use_gpu)) != bool(self.use_gpu):
            raise ValueError(f"use_gpu is {self.use_gpu}, but resources_per_worker asks for {given['GPU']} GPUs")

    def _per_worker(self) -> dict[str, float]:
        """The resources that each worker reserves."""
        amounts = {"GPU" if self.use_gpu else "CPU": 1, **(self.resources_per_worker or {})}
        return {name: amount for name, amount in amounts.items() if amount}


class BackendConfig:
    """How a framework sets itself up in each worker. This base class sets up nothing."""

    @contextmanager
    def _joined(self, session: WorkerSession) -> Iterator[None]:
        """Join the framework's own group for the time of the block, in which the user's loop runs."""
        yield

"""The size of a training group, and how a framework sets itself up in one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from actorflow._model import options as opts
from actorflow._trials.config import task_options

if TYPE_CHECKING:
    from actorflow.train._worker import Member


@dataclasses.dataclass(kw_only=True)
class ScalingConfig:
    """Each worker reserves one CPU, or with `use_gpu` one GPU, unless `resources_per_worker` says otherwise."""

    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"

    def __post_init__(self) -> None:
        opts.whole(1)("num_workers", self.num_workers)
        opts.one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")("placement_strategy", self.placement_strategy)
        task_options(given := {} if self.resources_per_worker is None else self.resources_per_worker)
        if bool(given.get("GPU", self.use_gpu)) != bool(self.use_gpu):
            raise ValueError(f"use_gpu is {self.use_gpu}, but resources_per_worker asks for {given['GPU']} GPUs")

    def _per_worker(self) -> dict[str, float]:
        amounts = {"GPU" if self.use_gpu else "CPU": 1, **(self.resources_per_worker or {})}
        return {name: amount for name, amount in amounts.items() if amount}


class BackendConfig:
    """Sets up nothing."""

    @contextmanager
    def _joined(self, member: Member) -> Iterator[None]:
        yield

"""Training with PyTorch's `DistributedDataParallel`. PyTorch is your own install."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

from actorflow._library import checks
from actorflow._trials.config import RunConfig, or_default
from actorflow._trials.session import get_context
from actorflow.train._config import BackendConfig, ScalingConfig
from actorflow.train._session import WorkerSession
from actorflow.train._trainer import DataParallelTrainer

__all__ = ["TorchConfig", "TorchTrainer", "get_device", "prepare_data_loader", "prepare_model"]

Loader = TypeVar("Loader")
_LOADER_SETTINGS = (
    "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers"
)


def _torch() -> Any:
    """Import PyTorch. Only workers need it, so this is not done at the top."""
    return importlib.import_module("torch")


@dataclasses.dataclass(kw_only=True)
class TorchConfig(BackendConfig):
    """The `backend` is NCCL with GPUs, and else gloo. A collective fails after `timeout_s`."""

    backend: str | None = None
    timeout_s: checks.Duration = 1800

    def __post_init__(self) -> None:
        checks.seconds("timeout_s", self.timeout_s)

    @contextmanager
    def _joined(self, session: WorkerSession) -> Iterator[None]:
        torch, rank, size = _torch(), session.context.world_rank, session.context.world_size
        is_local = len(set(session.hosts)) == 1
        if is_local:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        # Left to itself, PyTorch's store would listen on every interface, at a port that another process may take.
        listener = None if rank else socket.create_server(("127.0.0.1" if is_local else "", 0))
        port = session.gather(listener.getsockname()[1] if listener else None)[0]
        host = "127.0.0.1" if is_local else os.environ.get("MASTER_ADDR", session.hosts[0])
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        timeout = timedelta(seconds=checks.seconds("timeout_s", self.timeout_s))
        store = torch.distributed.TCPStore(
            host, port, size, not rank, timeout, master_listen_fd=listener and listener.detach()
        )
        if uses_gpu := get_device().type == "cuda":
            torch.cuda.set_device(get_device())
        backend = self.backend or ("nccl" if uses_gpu else "gloo")
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        session.gather(None)  # Rank 0 holds the store, and must not leave before the others are done with it.
        yield
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers form a `torch.distributed` process group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        if not importlib.util.find_spec("torch"):
            raise ModuleNotFoundError("TorchTrainer needs PyTorch: pip install torch")
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            backend_config=or_default("torch_config", torch_config, TorchConfig),
            scaling_config=scaling_config,
            run_config=run_config,
        )


def get_device() -> Any:
    """This worker's `torch.device`. A worker sees only the GPUs that it was given."""
    return _torch().device("cuda:0" if get_context().resources.get("GPU") else "cpu")


def prepare_model(
    model: Any,
    move_to_device: Any = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Move the model to this worker's device and, in a group of several, wrap it in `DistributedDataParallel`."""
    checks.one_of("ddp", None)("parallel_strategy", parallel_strategy)
    if move_to_device is not False:
        model = model.to(get_device() if move_to_device is True else move_to_device)
    if parallel_strategy and get_context().world_size > 1:
        return _torch().nn.parallel.DistributedDataParallel(model, **parallel_strategy_kwargs or {})
    return model


def prepare_data_loader(data_loader: Loader, add_dist_sampler: bool = True, move_to_device: bool = True) -> Loader:
    """A loader of this worker's share of the data, on its device. To shuffle anew, call `loader.sampler.set_epoch`."""
    loader: Any = data_loader
    data, context = _torch().utils.data, get_context()
    is_shared_out = isinstance(loader.sampler, data.DistributedSampler) or isinstance(
        loader.dataset, data.IterableDataset
    )
    if add_dist_sampler and context.world_size > 1 and not is_shared_out:
        sampler, shuffle = loader.sampler, type(loader.sampler) is data.RandomSampler
        is_plain = (
            (not sampler.replacement and len(sampler) == len(loader.dataset))
            if shuffle
            else type(sampler) is data.SequentialSampler
        )
        if not is_plain or (loader.batch_sampler is not None and loader.batch_size is None):
            raise ValueError(
                "this loader has a sampler of its own, which sharing out the data would replace; "
                "share it out in that sampler, and give add_dist_sampler=False"
            )
        sampler = data.DistributedSampler(loader.dataset, context.world_size, context.world_rank, shuffle)
        settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS.split()}
        loader = data.DataLoader(loader.dataset, sampler=sampler, **settings)
    if move_to_device and get_device().type != "cpu":
        loader = _OnDevice(loader, get_device())
    return cast(Loader, loader)


class _OnDevice:
    """A data loader whose batches are moved to a device as they are read."""

    def __init__(self, loader: Any, device: Any) -> None:
        self._loader, self._device = loader, device

    def __iter__(self) -> Iterator[Any]:
        return map(self._moved, self._loader)

    def _moved(self, item: Any) -> Any:
        if hasattr(item, "to"):
            return item.to(self._device)
        if isinstance(item, dict):
            return {key: self._moved(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return getattr(type(item), "_make", type(item))(map(self._moved, item))
        return item

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

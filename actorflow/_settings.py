"""Checking the options that users give a node."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from actorflow._model import options as opts
from actorflow._model.settings import Job, NodeKind, Settings, Sizes
from actorflow._store import location
from actorflow._system import symlinks

Storage = str | os.PathLike[str]
# Ray's options that ask for what already holds.
_ALREADY_SO = {"configure_logging": False, "include_dashboard": False, "local_mode": False}


def sizes_from(num_cpus: float | None, num_gpus: int | None, resources: Mapping[str, float] | None) -> Sizes:
    return Sizes(
        None if num_cpus is None else opts.amount("num_cpus", num_cpus),
        None if num_gpus is None else opts.whole(0)("num_gpus", num_gpus),
        opts.custom_resources("resources", resources or {}),
    )


def settings_from(
    *,
    storage: Storage | None = None,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    max_retries: int = 3,
    max_workers: int | None = None,
    log_to_driver: bool = True,
    store_timeout: opts.Duration = 60,
    retention: opts.Duration | None = None,
    placement_timeout: opts.Duration = 30,
    executor: Executor | None = None,
    logging_level: int | str | None = None,
    kind: NodeKind,
    joined: bool = False,
    **others: Any,
) -> Settings:
    unknown = [name for name, value in others.items() if value is not None and _ALREADY_SO.get(name, ...) != value]
    opts.refuse_unknown(unknown, (settings_from.__kwdefaults__ or {}).keys() - {"joined"}, "a node")
    if logging_level is not None:
        level = logging_level.upper() if isinstance(logging_level, str) else logging_level
        logging.getLogger("actorflow").setLevel(level)
    job = Job(
        os.urandom(8).hex(),
        namespace and opts.text("namespace", namespace),
        opts.whole(-1)("max_retries", max_retries),
        opts.runtime_env("runtime_env", runtime_env or {}),
        opts.seconds("placement_timeout", placement_timeout),
    )
    if executor is not None:
        from actorflow._execution.executors import require_executor

        require_executor(executor)
        if job.runtime_env:
            raise ValueError("runtime_env cannot go with executor, whose processes are not this node's to set up")
    return Settings(
        job,
        kind,
        joined,
        sizes=sizes_from(num_cpus, num_gpus, resources),
        max_workers=None if max_workers is None else opts.whole(1)("max_workers", max_workers),
        log_to_driver=log_to_driver,
        symlinks=symlinks.find(),
        storage=location.locate(storage),
        store_timeout=opts.seconds("store_timeout", store_timeout),
        retention=opts.optional_seconds("retention", retention),
        executor=executor,
    )

"""Asyncio actors, tasks and durable workflows."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from actorflow import actor, exceptions, runtime_context
from actorflow._api.classes import method
from actorflow._api.context import available_resources, cluster_resources, get_gpu_ids, get_runtime_context, nodes
from actorflow._api.core import cancel, get, kill, put, remote, wait
from actorflow._api.handles import get_actor
from actorflow._execution.streams import ObjectRefGenerator
from actorflow._model.objects import ObjectRef
from actorflow._start import Node, init, is_initialized, shutdown
from actorflow._version import __version__

if TYPE_CHECKING:
    from actorflow import cluster_utils as cluster_utils
    from actorflow import serve as serve
    from actorflow import telemetry as telemetry
    from actorflow import train as train
    from actorflow import tune as tune
    from actorflow import util as util
    from actorflow import web as web
    from actorflow import workflow
    from actorflow._durable.classes import durable
else:

    def __getattr__(name: str) -> Any:
        """These are loaded on first use, so that a program pays only for what it needs."""
        if name == "durable":
            return importlib.import_module("actorflow._durable.classes").durable
        if name in ("cluster_utils", "serve", "telemetry", "train", "tune", "util", "web", "workflow"):
            return importlib.import_module(f"actorflow.{name}")
        raise AttributeError(f"module 'actorflow' has no attribute {name!r}")


# Without the modules that need an extra or are slow to load, which `import *` would import.
__all__ = [
    "Node",
    "ObjectRef",
    "ObjectRefGenerator",
    "__version__",
    "actor",
    "available_resources",
    "cancel",
    "cluster_resources",
    "durable",
    "exceptions",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "runtime_context",
    "shutdown",
    "wait",
    "workflow",
]

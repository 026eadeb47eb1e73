"""The names of the `actorflow` package that the libraries use, imported as `af`.

The package offers the libraries as `af.serve`, `af.tune` and `af.train`, so importing it from them would be a cycle.
"""

from actorflow._api.context import cluster_resources, get_runtime_context
from actorflow._api.core import cancel, get, kill, put, remote
from actorflow._api.functions import RemoteFunction
from actorflow._api.handles import ActorHandle
from actorflow._execution.streams import ObjectRefGenerator
from actorflow._model.objects import ObjectRef
from actorflow._start import is_initialized

__all__ = [
    "ActorHandle",
    "ObjectRef",
    "ObjectRefGenerator",
    "RemoteFunction",
    "cancel",
    "cluster_resources",
    "get",
    "get_runtime_context",
    "is_initialized",
    "kill",
    "put",
    "remote",
]

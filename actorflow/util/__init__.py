"""Tools built on tasks and actors."""

from actorflow.util import queue
from actorflow.util._completion import as_completed, map_unordered
from actorflow.util._executor import Executor
from actorflow.util.actor_pool import ActorPool

__all__ = ["ActorPool", "Executor", "as_completed", "map_unordered", "queue"]

"""Tools built on tasks and actors."""

from actorflow.util import queue, scheduling_strategies
from actorflow.util._completion import as_completed, map_unordered
from actorflow.util._executor import Executor
from actorflow.util.actor_pool import ActorPool
from actorflow.util.placement_group import get_current_placement_group, placement_group, remove_placement_group

__all__ = [
    "ActorPool",
    "Executor",
    "as_completed",
    "get_current_placement_group",
    "map_unordered",
    "placement_group",
    "queue",
    "remove_placement_group",
    "scheduling_strategies",
]

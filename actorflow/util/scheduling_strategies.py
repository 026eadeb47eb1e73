"""Values for the `scheduling_strategy` option, beside `"DEFAULT"` and `"SPREAD"`."""

from __future__ import annotations

import dataclasses

from actorflow._model import options as opts
from actorflow._model.strategies import InGroup, OnNode
from actorflow.util.placement_group import PlacementGroup

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy"]


@dataclasses.dataclass(frozen=True)
class PlacementGroupSchedulingStrategy:
    """Run in one bundle of a placement group, or with an index of -1 in any that has room.

    With `placement_group_capture_child_tasks`, the tasks and actors that it starts go in the group too.
    """

    placement_group: PlacementGroup | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None

    def _strategy(self) -> InGroup | str:
        if (group := self.placement_group) is None:
            return "DEFAULT"
        if not isinstance(group, PlacementGroup):
            raise TypeError(f"placement_group must be what util.placement_group() gave, not {group!r}")
        index = opts.whole(-1)("placement_group_bundle_index", self.placement_group_bundle_index)
        if index >= group.bundle_count:
            raise ValueError(f"placement_group_bundle_index is {index}, but the group has {group.bundle_count} bundles")
        return InGroup(group._spec, index, bool(self.placement_group_capture_child_tasks))


@dataclasses.dataclass(frozen=True)
class NodeAffinitySchedulingStrategy:
    """Run on the node with this id. If it is gone or too small, the call fails or, if `soft`, runs on any other."""

    node_id: str
    soft: bool

    def _strategy(self) -> OnNode:
        return OnNode(opts.text("node_id", self.node_id), bool(self.soft))

"""Placement groups. The node that makes one owns it, and finds a place for each bundle, again if that is lost."""

from __future__ import annotations

import asyncio
import functools
import random
import time
from collections import Counter, OrderedDict, defaultdict
from typing import TYPE_CHECKING

from actorflow._model.objects import Failure
from actorflow._model.options import Options
from actorflow._model.strategies import GroupSpec, InGroup
from actorflow._node.dispatcher import describe_amounts
from actorflow._node.views import NodeView
from actorflow._scheduling.capacity import Capacity, lay_out
from actorflow._scheduling.scheduler import ResourceRequest
from actorflow.exceptions import UnschedulableError

if TYPE_CHECKING:
    from actorflow._node.placer import Placer

_ENDS_KEPT = 1000
_LOOK = 0.05


class Group:
    def __init__(self, spec: GroupSpec, depth: int) -> None:
        self.spec, self.depth = spec, depth
        self.layout: dict[int, NodeView] = {}
        self.asking = 0  # Sites that have yet to answer.
        self.retry_at = 0.0
        self.stranded_at: float | None = None

    def missing(self) -> dict[int, ResourceRequest]:
        self.layout = {index: site for index, site in self.layout.items() if not site.gone}
        return {index: needs for index, needs in enumerate(self.spec.bundles) if index not in self.layout}


class Groups:
    def __init__(self, placer: Placer) -> None:
        self._placer, self._node, self._here = placer, placer.node, placer.here
        self.owned: dict[str, Group] = {}
        self.pending: dict[str, Group] = {}
        self.ended: OrderedDict[str, str] = OrderedDict()  # With the reason.
        self._changed = asyncio.Event()
        self._jitter = random.Random()

    def create(self, spec: GroupSpec, depth: int) -> None:
        self.owned[spec.id] = self.pending[spec.id] = Group(spec, depth)
        self._here.groups[spec.id] = False
        self._placer.engage()
        self.reserve_pending()

    def state(self, group: str) -> bool | None:
        """Whether it has been granted, or None if no node in reach owns it."""
        return next((site.groups[group] for site in self._placer.sites() if group in site.groups), None)

    def trouble(self, spec: GroupSpec) -> str:
        return f"{spec.label} {self.ended.get(spec.id, 'belongs to a node that is gone, or to another job')}"

    async def ready(self, spec: GroupSpec) -> None:
        unknown_at = None
        while not (state := self.state(spec.id)):
            unknown_at = (unknown_at or time.monotonic()) if state is None else None
            if spec.id in self.ended or (unknown_at and self._placer.has_waited(unknown_at)):
                raise UnschedulableError(self.trouble(spec))
            self._changed.clear()
            timer = self._node.loop.call_later(_LOOK, self._changed.set)  # Its owner may be another node.
            await self._changed.wait()
            timer.cancel()

    def site_lost(self) -> None:
        self.pending |= {name: group for name, group in self.owned.items() if group.missing()}

    def reserve_pending(self) -> None:
        for group in list(self.pending.values()):
            if not group.asking and time.monotonic() >= group.retry_at and not self._placer.is_searching():
                self._reserve(group)

    def _reserve(self, group: Group) -> None:
        spec, missing, holders = group.spec, group.missing(), list(group.layout.values())
        pools = {site: site.pools[None] for site in self._placer.sites() if None in site.pools and not site.refusal}
        if layout := lay_out(missing, spec.strategy, {s: p.room() for s, p in pools.items()}, holders, group.depth):
            parts: defaultdict[NodeView, dict[int, ResourceRequest]] = defaultdict(dict)
            for index, site in layout.items():
                parts[site][index] = missing[index]
            group.asking, group.stranded_at, answers = len(parts), None, dict[NodeView, bool]()
            for site, bundles in parts.items():
                site.reserve(spec.id, bundles, group.depth, functools.partial(self._heard, group, parts, answers, site))
        elif lay_out(missing, spec.strategy, {s: Capacity.empty(p.size) for s, p in pools.items()}, holders, 0):
            group.stranded_at = None
        else:
            group.stranded_at = group.stranded_at or time.monotonic()
            if self._placer.has_waited(group.stranded_at):
                counts = Counter(describe_amounts(needs.amounts()) for needs in spec.bundles)
                asked = " and ".join(f"{n} bundle{'s' * (n > 1)} of {each}" for each, n in counts.items())
                self.remove(spec.id, f"asks for {asked} ({spec.strategy}), but {self._placer.what_exists()}")

    def _heard(
        self,
        group: Group,
        parts: dict[NodeView, dict[int, ResourceRequest]],
        answers: dict[NodeView, bool],
        site: NodeView,
        granted: bool,
    ) -> None:
        answers[site], name = granted, group.spec.id
        group.asking -= 1
        if group.asking:
            return
        if all(answers.values()) and name in self.owned:
            group.layout |= {index: site for site, bundles in parts.items() for index in bundles}
            if not group.missing():
                del self.pending[name]
                self._here.groups[name] = True
                self._changed.set()
                self._node.dispatcher.wake()
        else:
            # At a random time, or two groups that each got a part could keep each other out for ever.
            group.retry_at = time.monotonic() + self._jitter.uniform(0.02, 0.2)
            for holder in filter(answers.get, parts):
                holder.release(name, list(parts[holder]))

    def remove(self, group: str, why: str = "was removed") -> None:
        for site in self._placer.sites():
            site.end_group(group, why)

    def end_here(self, group: str, why: str) -> None:
        if group in self.ended:
            return
        self.ended[group] = why
        if len(self.ended) > _ENDS_KEPT:
            self.ended.popitem(last=False)
        owned = self.owned.pop(group, None)
        self.pending.pop(group, None)
        self._here.groups.pop(group, None)
        self._changed.set()

        def spec_of(options: Options) -> GroupSpec | None:
            strategy = options.scheduling_strategy
            return strategy.group if isinstance(strategy, InGroup) and strategy.group.id == group else None

        for actor in list(self._node.actors):
            if spec := spec_of(actor.options):
                actor.end(f"ended because {self.trouble(spec)}", 0)
        for call in list(self._node.calls.live):
            if not call.actor and (spec := spec_of(call.spec.options)):
                error = UnschedulableError(f"{call.spec.label} was stopped because {self.trouble(spec)}")
                self._node.calls.cancel(call, True, why=Failure.of(error))
        self._here.release(group, [key[1] for key in self._here.pools if key and key[0] == group])
        for site in self._placer.sites() if owned else ():  # Whoever removed it may not be linked to them all.
            site.end_group(group, why)

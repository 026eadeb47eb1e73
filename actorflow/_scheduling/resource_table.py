"""A manager's one table of the machine's resources, which it leases to its nodes. It does no I/O and reads no clock.

A node starts calls within its lease, without asking, and reports what it uses and what more it wants. The rules:

- Nothing is booked twice. What one node gives up goes to another only once it has said that it no longer uses it.
  Only the unused CPUs of a node that does not answer are taken without that, as its loop is blocked or it is frozen.
- Free resources go to the waiting node that uses the smallest share of them. A request that does not fit is passed
  over, but now and then what is free is set aside for it, each time for longer, so that it does not starve.
- While a node waits, those that use a larger share are recalled: they start nothing new with what it lacks, and so
  give that back as their calls end. Actors and bundles keep what they have. No running call is stopped.
- A node that had no task running, or was recalled, keeps what it is given for one turn, so that nodes do not thrash.
- CPUs that nobody wants go to the nodes that are active, so that a job which has the machine to itself never asks.
  They keep what else they have asked for too, except GPUs, for which programs outside the manager may be waiting.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from actorflow._scheduling.resources import (
    CPU,
    Amounts,
    Gpu,
    Resource,
    ResourceRequest,
    add,
    fit,
    gpus_in,
    largest,
    minus,
    shown,
)

TURN = 0.25
# For this long after a recall, what short calls free is set aside, so that it adds up for a large request.
RECALL_PAUSE = 0.03
IDLE_AFTER = 1.0
SILENT_AFTER = 1.0


class Usage(NamedTuple):
    """A node's report."""

    version: int  # That of the last lease that it has heard of.
    used: Amounts
    pinned: Amounts  # The part that its actors and bundles use.
    wanted: tuple[ResourceRequest, ...]  # What it would start now if it had the whole machine.


class Lease(NamedTuple):
    """The most that a node may use. While it uses more, it starts nothing with those resources."""

    version: int
    amounts: Amounts


class Tenant:
    """One node's row of the table."""

    def __init__(self, size: Amounts) -> None:
        self.size = size  # The most that its job may use.
        self.usage = Usage(0, {}, {}, ())
        self.leases = deque([Lease(0, {})])  # From the last that it has heard of to the latest.
        self.active_at = -math.inf
        self.turn_began_at = -math.inf
        self.turn_amounts: Amounts = {}
        self.recalled_at: float | None = None
        self.waiting_since: float | None = None
        self.unanswered_since = 0.0  # Counts only while it has not heard of its latest lease.

    @property
    def lease(self) -> Lease:
        return self.leases[-1]

    def booked(self) -> Amounts:
        """The most that it may be using just now."""
        return largest(self.usage.used, *(lease.amounts for lease in self.leases))

    def has_turn(self, now: float) -> bool:
        return now < self.turn_began_at + TURN

    def was_just_recalled(self, now: float) -> bool:
        return self.recalled_at is not None and now < self.recalled_at + RECALL_PAUSE

    def may_set_aside(self, now: float) -> bool:
        """True for a quarter of the time that it waits, in spells that double in length."""
        waited = 0.0 if self.waiting_since is None else now - self.waiting_since
        return waited < RECALL_PAUSE or math.log2(waited / RECALL_PAUSE) % 1 < 1 / 3

    def is_silent(self, now: float) -> bool:
        return len(self.leases) > 1 and now > self.unanswered_since + SILENT_AFTER

    def take_back_unused_cpus(self) -> None:
        """Until its next report, count it as using all else that it has booked, and as wanting nothing."""
        used = minus(self.booked() | {CPU: self.usage.used.get(CPU, 0)})
        self.usage = self.usage._replace(used=used, wanted=())
        self.leases = deque([Lease(self.lease.version + 1, used)])
        self.active_at = self.turn_began_at = -math.inf


class _Plan:
    """One attempt at sharing out the machine. Each node begins with what it uses."""

    def __init__(self, total: Amounts, tenants: Collection[Tenant], usable: Callable[[Gpu], bool], now: float) -> None:
        self._total, self._usable, self._shown_total = total, usable, shown(total)
        self._unpinned = minus(total, *(tenant.usage.pinned for tenant in tenants))
        self.amounts = {tenant: dict(tenant.usage.used) for tenant in tenants}
        self.free = minus(total, *self.amounts.values())
        self.unmet = {tenant: list(tenant.usage.wanted) for tenant in tenants}
        self.served: set[Tenant] = set()
        for tenant in tenants:
            if tenant.has_turn(now):
                self.serve([tenant], within=tenant.turn_amounts)
                self.top_up(tenant, tenant.turn_amounts)

    def share(self, tenant: Tenant, names: Iterable[str]) -> float:
        """The largest fraction that its tasks have of any of these resources."""
        tasks = shown(minus(self.amounts[tenant], tenant.usage.pinned))
        return max((tasks[name] / self._shown_total[name] for name in names if name in tasks), default=0.0)

    def serve(
        self, tenants: Collection[Tenant], within: Amounts | None = None, setting_aside: Collection[Tenant] = ()
    ) -> None:
        """Meet the requests that fit, always the next one of the node with the smallest share."""
        untried = {tenant: deque(self.unmet[tenant]) for tenant in tenants if self.unmet[tenant]}
        may_set_aside = set(setting_aside)
        while untried:
            tenant = min(untried, key=lambda t: (self.share(t, untried[t][0].amounts()), t.turn_began_at))
            needs = untried[tenant].popleft()
            if not untried[tenant]:
                del untried[tenant]
            allowed = minus(tenant.size if within is None else within, self.amounts[tenant])
            room = {resource: min(units, self.free.get(resource, 0)) for resource, units in allowed.items()}
            # First on the GPUs that it was last promised, or the choice could change with each report.
            kept = {r: units for r, units in room.items() if not isinstance(r, Gpu) or r in tenant.lease.amounts}
            if taken := fit(needs, kept, self._usable) or fit(needs, room, self._usable):
                self.unmet[tenant].remove(needs)
                self.served.add(tenant)
                self._give(tenant, taken)
            elif tenant in may_set_aside and (whole := fit(needs, self._unpinned)):
                may_set_aside.remove(tenant)
                self.free = minus(self.free, whole)

    def top_up(self, tenant: Tenant, most: Amounts) -> None:
        """Give it what is free, up to `most`, but for GPUs."""
        missing = minus(most, self.amounts[tenant])
        self._give(tenant, {r: min(n, self.free.get(r, 0)) for r, n in missing.items() if not isinstance(r, Gpu)})

    def _give(self, tenant: Tenant, amounts: Amounts) -> None:
        add(self.amounts[tenant], amounts)
        add(self.free, amounts, -1)

    def recalls(self, now: float) -> dict[Tenant, set[Resource]]:
        """The nodes that should give way to waiting ones, and with which resources."""
        recalls: dict[Tenant, set[Resource]] = {}
        for waiter, unmet in self.unmet.items():
            needs = next((needs for needs in unmet if fit(needs, self._unpinned) is not None), None)
            if needs is None:
                continue
            lacking = self._lacking(waiter, needs)
            for holder, amounts in self.amounts.items():
                held = lacking & minus(amounts, holder.usage.pinned).keys()
                names = shown(dict.fromkeys(held, 1))
                if held and not holder.has_turn(now) and self.share(holder, names) > self.share(waiter, names):
                    recalls.setdefault(holder, set()).update(held)
        return recalls

    def _lacking(self, waiter: Tenant, needs: ResourceRequest) -> set[Resource]:
        plain = fit(needs._replace(gpu=0), self._total) or {}
        lacks_gpus = fit(ResourceRequest(gpu=needs.gpu), self.free) is None
        return {*minus(plain, self.free), *(gpus_in(waiter.size) if lacks_gpus else ())}


class ResourceTable:
    """`usable` says whether a GPU may be leased, which it may not while a program outside the manager has it."""

    def __init__(self, machine: Amounts, usable: Callable[[Gpu], bool]) -> None:
        self._machine, self._usable = machine, usable
        self.tenants: list[Tenant] = []
        self._rebalanced_at = -math.inf

    def total(self) -> Amounts:
        """A script may give its job more than the machine has, or resources of its own. The table grows to match."""
        return largest(self._machine, *(tenant.size for tenant in self.tenants))

    def available(self) -> Amounts:
        return minus(self.total(), *(tenant.usage.used for tenant in self.tenants))

    def booked(self) -> Amounts:
        total: Amounts = {}
        for tenant in self.tenants:
            add(total, tenant.booked())
        return total

    def add(self, size: Amounts) -> Tenant:
        self.tenants.append(tenant := Tenant(size))
        return tenant

    def remove(self, tenant: Tenant) -> None:
        """Its process has ended."""
        self.tenants.remove(tenant)

    def report(self, tenant: Tenant, usage: Usage, now: float) -> None:
        if usage.wanted or usage.used != tenant.usage.used:
            tenant.active_at = now
        tenant.usage, tenant.unanswered_since = usage, now
        while tenant.leases[0].version < usage.version:
            tenant.leases.popleft()

    def is_settled(self) -> bool:
        """Whether `rebalance` has nothing to do until the next report."""
        return not any(t.usage.wanted or t.lease.amounts != t.usage.used for t in self.tenants)

    def rebalance(self, now: float) -> None:
        """Give out new leases."""
        if now - self._rebalanced_at < SILENT_AFTER / 2:  # Or the manager was held up, and answers may lie unread.
            for tenant in self.tenants:
                if tenant.is_silent(now):
                    tenant.take_back_unused_cpus()
        self._rebalanced_at = now
        wished, free = self._plan(now), minus(self.total(), self.booked())
        for tenant, amounts in wished.items():
            booked = tenant.booked()
            granted = minus({r: min(units, booked.get(r, 0) + free.get(r, 0)) for r, units in amounts.items()})
            free = minus(free, minus(granted, booked))
            if granted != tenant.lease.amounts:
                if len(tenant.leases) == 1:
                    tenant.unanswered_since = now
                tenant.leases.append(Lease(tenant.lease.version + 1, granted))

    def _plan(self, now: float) -> dict[Tenant, Amounts]:
        """What each node should have, once the others have given back what they should."""
        plan = _Plan(self.total(), self.tenants, self._usable, now)
        after_recall = any(tenant.was_just_recalled(now) for tenant in self.tenants)
        plan.serve(self.tenants, setting_aside=[t for t in self.tenants if after_recall or t.may_set_aside(now)])
        recalls = plan.recalls(now)
        for tenant in self.tenants:
            has_waited = tenant.recalled_at is not None or not minus(tenant.usage.used, tenant.usage.pinned)
            if tenant in plan.served and has_waited and not tenant.has_turn(now):
                tenant.turn_began_at, tenant.turn_amounts = now, dict(plan.amounts[tenant])
                recalls.pop(tenant, None)
            if tenant not in recalls:
                tenant.recalled_at = None
            elif tenant.recalled_at is None:
                tenant.recalled_at = now
            if tenant in plan.served or not plan.unmet[tenant]:
                tenant.waiting_since = None
            elif tenant.waiting_since is None:
                tenant.waiting_since = now
        active = [t for t in self.tenants if t not in recalls and now - t.active_at < IDLE_AFTER]
        for tenant in active:
            plan.top_up(tenant, tenant.lease.amounts)
        for tenant in active:
            plan.top_up(tenant, {CPU: tenant.size.get(CPU, 0)})
        for tenant, resources in recalls.items():
            plan.amounts[tenant] |= {resource: tenant.usage.pinned.get(resource, 0) for resource in resources}
        return plan.amounts

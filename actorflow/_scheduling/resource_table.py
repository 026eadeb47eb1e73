"""A manager's one table of the machine's resources, which it leases to its nodes. It does no I/O and reads no clock.

A node starts calls within its lease, without asking, and reports what it uses and what more it wants. The rules:

- Nothing is booked twice. What one node gives up goes to another only once it has said that it no longer uses it.
- Free resources go to the waiting node that uses the smallest share. A request that does not fit is passed over.
- While a node waits, those that use a larger share are recalled: they start nothing new with what it lacks, and so
  give that back as their calls end. Actors and bundles keep what they have. No running call is stopped.
- A node that had no task running, or was recalled, keeps what it is given for one turn, so that nodes do not thrash.
- What nobody wants stays with the nodes that are active, so that a job which has the machine to itself never asks.
  GPUs are leased only for a call, since programs outside the manager may be waiting for them.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from actorflow._scheduling.resources import Amounts, Gpu, Resource, ResourceRequest, add, fit, gpus_in, largest, minus

TURN = 0.25
# A recalled node gets nothing for this long, so that what its short calls free adds up for a large request.
RECALL_PAUSE = 0.03
IDLE_AFTER = 1.0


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

    @property
    def lease(self) -> Lease:
        return self.leases[-1]

    def booked(self) -> Amounts:
        """The most that it may be using just now."""
        return largest(self.usage.used, *(lease.amounts for lease in self.leases))

    def has_turn(self, now: float) -> bool:
        return now < self.turn_began_at + TURN

    def is_paused(self, now: float) -> bool:
        return self.recalled_at is not None and now < self.recalled_at + RECALL_PAUSE


class _Plan:
    """One attempt at sharing out the machine. Each node begins with what it uses."""

    def __init__(self, total: Amounts, tenants: Collection[Tenant], usable: Callable[[Gpu], bool], now: float) -> None:
        self._total, self._usable = total, usable
        self.amounts = {tenant: dict(tenant.usage.used) for tenant in tenants}
        self.free = minus(total, *self.amounts.values())
        self.unmet = {tenant: list(tenant.usage.wanted) for tenant in tenants}
        self.served: set[Tenant] = set()
        for tenant in tenants:
            if tenant.has_turn(now):
                self.serve([tenant], within=tenant.turn_amounts)
                self.top_up(tenant, tenant.turn_amounts)

    def share(self, tenant: Tenant) -> float:
        """The largest fraction that its tasks have of any one resource."""
        tasks = minus(self.amounts[tenant], tenant.usage.pinned)
        return max((units / self._total.get(resource, units) for resource, units in tasks.items()), default=0.0)

    def serve(self, tenants: Collection[Tenant], within: Amounts | None = None) -> None:
        """Meet the requests that fit, always the next one of the node with the smallest share."""
        untried = {tenant: deque(self.unmet[tenant]) for tenant in tenants if self.unmet[tenant]}
        while untried:
            tenant = min(untried, key=lambda tenant: (self.share(tenant), tenant.turn_began_at))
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

    def top_up(self, tenant: Tenant, most: Amounts) -> None:
        """Give it what is free, up to `most`, but for GPUs."""
        missing = minus(most, self.amounts[tenant])
        self._give(tenant, {r: min(n, self.free.get(r, 0)) for r, n in missing.items() if not isinstance(r, Gpu)})

    def _give(self, tenant: Tenant, amounts: Amounts) -> None:
        add(self.amounts[tenant], amounts)
        add(self.free, amounts, -1)

    def recalls(self, now: float) -> dict[Tenant, set[Resource]]:
        """The nodes that should give way to waiting ones, and with which resources."""
        unpinned = minus(self._total, *(tenant.usage.pinned for tenant in self.amounts))
        recalls: dict[Tenant, set[Resource]] = {}
        for waiter, unmet in self.unmet.items():
            needs = next((needs for needs in unmet if fit(needs, unpinned) is not None), None)
            if needs is None:
                continue
            lacking = self._lacking(waiter, needs)
            for holder, amounts in self.amounts.items():
                held = lacking & minus(amounts, holder.usage.pinned).keys()
                if held and not holder.has_turn(now) and self.share(holder) > self.share(waiter):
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
        tenant.usage = usage
        while tenant.leases[0].version < usage.version:
            tenant.leases.popleft()

    def is_settled(self) -> bool:
        """Whether `rebalance` has nothing to do until the next report."""
        return not any(t.usage.wanted or t.lease.amounts != t.usage.used for t in self.tenants)

    def rebalance(self, now: float) -> list[Tenant]:
        """Give out new leases. Gives the nodes that have one."""
        wished = self._plan(now)
        free, changed = minus(self.total(), self.booked()), []
        for tenant, amounts in wished.items():
            booked = tenant.booked()
            granted = minus({r: min(units, booked.get(r, 0) + free.get(r, 0)) for r, units in amounts.items()})
            free = minus(free, minus(granted, booked))
            if granted != tenant.lease.amounts:
                tenant.leases.append(Lease(tenant.lease.version + 1, granted))
                changed.append(tenant)
        return changed

    def _plan(self, now: float) -> dict[Tenant, Amounts]:
        """What each node should have, once the others have given back what they should."""
        plan = _Plan(self.total(), self.tenants, self._usable, now)
        paused = [tenant for tenant in self.tenants if tenant.is_paused(now)]
        plan.serve([tenant for tenant in self.tenants if tenant not in paused])
        recalls = plan.recalls(now)
        plan.serve([tenant for tenant in paused if tenant not in recalls])
        for tenant in self.tenants:
            has_waited = tenant.recalled_at is not None or not minus(tenant.usage.used, tenant.usage.pinned)
            if tenant in plan.served and has_waited and not tenant.has_turn(now):
                tenant.turn_began_at, tenant.turn_amounts = now, dict(plan.amounts[tenant])
                recalls.pop(tenant, None)
            if tenant not in recalls:
                tenant.recalled_at = None
            elif tenant.recalled_at is None:
                tenant.recalled_at = now
        active = [t for t in self.tenants if t not in recalls and now - t.active_at < IDLE_AFTER]
        for tenant in active:
            plan.top_up(tenant, tenant.lease.amounts)
        for tenant in active:
            plan.top_up(tenant, tenant.size)
        for tenant, resources in recalls.items():
            plan.amounts[tenant] |= {resource: tenant.usage.pinned.get(resource, 0) for resource in resources}
        return plan.amounts

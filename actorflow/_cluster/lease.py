"""A managed node's side of leasing: it keeps its scheduler within the lease, and tells the manager what it wants."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from actorflow._manager.protocol import DescribeResources, LeaseUpdate, NodeStarted
from actorflow._node.dispatcher import Dispatcher
from actorflow._scheduling.capacity import Capacity
from actorflow._scheduling.resource_table import SILENT_AFTER, Lease, Usage
from actorflow._scheduling.resources import CPU, MachineReport, ResourceRequest, minus
from actorflow._transport.channel import Channel

# The least time between two reports: while the node or another may be waiting for the manager, and otherwise.
_SHORT_GAP, _LONG_GAP = 0.005, 0.1
_WANT_LIFE = 0.3  # Whoever still waits says so again before then.


class _Want(NamedTuple):
    requests: Sequence[ResourceRequest]
    expires_at: float


class NodeLease:
    """Implements the dispatcher's `Lease`."""

    def __init__(self, manager: Channel, dispatcher: Dispatcher) -> None:
        self._manager, self._dispatcher, self._scheduler = manager, dispatcher, dispatcher.scheduler
        size = self._scheduler.capacity.size
        self._update = LeaseUpdate(Lease(0, {}), size, size)
        self._wants: dict[Hashable, _Want] = {}
        self._reported = Usage(0, {}, {}, ())
        self._reported_at = self._checked_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._gap = 0.0  # That which the timer waits out.
        self._apply()
        manager.tell(NodeStarted(size))

    def update(self, update: LeaseUpdate) -> None:
        self._update = update
        self._apply()
        self._dispatcher.wake()

    def _apply(self) -> None:
        capacity, update = self._scheduler.capacity, self._update
        pinned_elsewhere = minus(capacity.size, update.unpinned)
        self._scheduler.set_lease(update.lease.amounts, pinned_elsewhere.get(CPU, 0))
        self._offered = minus(capacity.withheld, minus(capacity.size, update.unused))
        self._withheld = minus(capacity.withheld, self._offered)
        self._contested = minus(self._withheld, pinned_elsewhere)

    def may_be_outdated(self) -> bool:
        checked_at, self._checked_at = self._checked_at, time.monotonic()
        return self._checked_at - checked_at > SILENT_AFTER / 2

    def capacity(self) -> Capacity:
        return self._scheduler.capacity.with_less_withheld(self._offered, self._withheld, self._contested)

    def want(self, key: Hashable, requests: Sequence[ResourceRequest]) -> None:
        self._wants[key] = _Want(requests, time.monotonic() + _WANT_LIFE)
        self.report_soon()

    def report_soon(self) -> None:
        """An answer to a new lease goes at once. So does a rise in CPUs, in case the loop is blocked next."""
        reported = self._reported
        if self._update.lease.version != reported.version or self._scheduler.cpu_used() > reported.used.get(CPU, 0):
            return self.report()
        is_short = self._withheld or self._wants or (self._offered and self._scheduler.queues)
        gap = _SHORT_GAP if is_short or CPU in self._offered else _LONG_GAP
        if self._timer and self._gap <= gap:
            return None
        return self._report_in(self._reported_at + gap - time.monotonic(), gap)

    def _report_in(self, delay: float, gap: float) -> None:
        if delay <= 0:
            return self.report()
        if self._timer:
            self._timer.cancel()
        self._timer, self._gap = asyncio.get_running_loop().call_later(max(delay, 0.001), self.report), gap
        return None

    def report(self) -> None:
        """Send the manager this node's usage, if that has changed."""
        scheduler, now = self._scheduler, time.monotonic()
        if self._timer:
            self._timer.cancel()
        self._timer, self._reported_at = None, now
        self._wants = {key: want for key, want in self._wants.items() if want.expires_at > now}
        wanted = scheduler.wanted(needs for want in self._wants.values() for needs in want.requests)
        usage = Usage(self._update.lease.version, scheduler.used(), minus(scheduler.capacity.pinned), wanted)
        if usage != self._reported:
            self._reported = usage
            self._manager.tell(usage)
            self._manager.link.flush()
        if self._wants:  # To withdraw them when they expire.
            self._report_in(_LONG_GAP, _LONG_GAP)

    async def describe_machine(self) -> MachineReport:
        return cast(MachineReport, await self._manager.ask(DescribeResources()))

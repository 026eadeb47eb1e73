"""Storing what the loaded runs are doing, and unloading those that only wait."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections import OrderedDict
from collections.abc import Mapping

from actorflow.workflow._engine.execution import Execution

UNLOAD_AFTER = 5.0
# Past this many loaded runs, one that only waits is unloaded at once.
COMFORTABLY_LOADED = 2000
_SHOW_DELAY = 0.05
_SHOWN_AGAIN = 25  # Runs with steps under way take turns, so that watching them costs the same however many they are.


class RunWatcher:
    """Looks at a run a moment after it has changed. `executions` are all the runs that the engine has loaded."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, context: contextvars.Context, executions: Mapping[int, Execution]
    ) -> None:
        self._loop = loop
        self._context = context
        self._executions = executions
        self._touched: set[Execution] = set()
        self._in_steps: OrderedDict[Execution, None] = OrderedDict()
        self._idle: dict[Execution, float] = {}
        self._show_timer: asyncio.TimerHandle | None = None

    def touch(self, execution: Execution) -> None:
        """Note that what a run is doing may have changed. It is written a moment later, so busy runs write less."""
        self._touched.add(execution)
        if not self._show_timer:
            self._show_timer = self._loop.call_later(_SHOW_DELAY, self._show, context=self._context)

    def _show(self) -> None:
        """Store what the touched runs are doing, and choose when to unload those that only wait."""
        touched, self._touched = self._touched, set()
        self._show_timer = None
        now, crowded = time.monotonic(), len(self._executions) > COMFORTABLY_LOADED
        for execution in touched:
            self._idle.pop(execution, None)
            if execution.closed:
                continue
            if not execution.is_working():
                if crowded and self._has_time(execution, 1):
                    execution.hand_back()
                    continue
                # A long history is expensive to replay, so its run stays longer.
                self._idle[execution] = now + UNLOAD_AFTER + execution.body.position / 1000
            if execution.show():
                self._in_steps[execution] = None
        for _ in range(min(len(self._in_steps), _SHOWN_AGAIN)):
            self.touch(self._in_steps.popitem(last=False)[0])

    def _has_time(self, execution: Execution, least: float) -> bool:
        """Whether its next timer is more than `least` seconds away."""
        deadline = execution.body.next_deadline()
        return deadline is None or deadline - execution.store.now() > least

    def unload_idle(self, now: float) -> None:
        """Unload the runs that have only waited for long enough, unless a timer of theirs is near."""
        for execution, at in list(self._idle.items()):
            rests = now >= at and execution not in self._touched and not execution.is_working()
            if rests and self._has_time(execution, UNLOAD_AFTER):
                execution.hand_back()

    def forget(self, execution: Execution) -> None:
        """Stop watching a run that is no longer loaded."""
        self._touched.discard(execution)
        self._in_steps.pop(execution, None)
        self._idle.pop(execution, None)

    def stop(self) -> None:
        if self._show_timer:
            self._show_timer.cancel()

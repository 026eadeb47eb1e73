"""The node's durable calls that have no answer yet: answering them, and timing them out."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque

from actorflow._durable.invocations import Invocation
from actorflow._model.objects import NONE, Failure, Outcome
from actorflow._node.node import LocalNode
from actorflow.exceptions import NodeDiedError, TaskTimeoutError

Channel = tuple[str, str, object]  # An actor's class and key, and a caller. Calls on one channel keep their order.


class PendingCalls:
    """Gives each call its outcome or its timeout. One timer serves all: one for each would cost as much as a call."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self.deadlines: dict[Invocation, float] = {}
        # Calls that wait for their arguments or for the store to open, each with the later calls on its channel.
        self.held: dict[Channel, deque[Invocation]] = {}
        self.stopped = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def answer(self, invocation: Invocation, outcome: Outcome) -> None:
        """Give a call's caller the outcome, unless it has had one."""
        self.deadlines.pop(invocation, None)
        call = invocation.call
        invocation.outer = call.on_stopped = None
        if invocation.recorder:
            invocation.recorder.answered(invocation, outcome)
            invocation.recorder = None
        if not call.settled:
            call.settle(outcome)
        elif type(outcome) is Failure:
            outcome.seen()
        if invocation.stored:
            invocation.stored._settle(NONE)

    def fail(self, invocation: Invocation, error: BaseException) -> None:
        self.answer(invocation, Failure.of(error, label=None if invocation.from_inbox else str(invocation)))

    def set_timeout(self, invocation: Invocation, timeout: float) -> None:
        """Fail the call unless it is answered within this many seconds from now, which may be infinite."""
        at = self.deadlines[invocation] = time.monotonic() + timeout
        if at < self._timer_at:
            self._set_timer(at)

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = at
        if at < math.inf:
            self._timer = self._node.loop.call_later(max(at - time.monotonic(), 0.01), self._time_out_overdue)

    def _time_out_overdue(self) -> None:
        now = time.monotonic()
        for invocation in [invocation for invocation, at in self.deadlines.items() if at <= now]:
            self._time_out(invocation)
        self._set_timer(min(self.deadlines.values(), default=math.inf))

    def _time_out(self, invocation: Invocation) -> None:
        store = self._node.storage.store
        trouble = store and store.trouble
        if invocation.is_running:
            why = "so it was stopped, and changed nothing"
        elif invocation.may_take_effect:
            why = f"and may still take effect: {trouble or 'the actor is busy, or no node has its class'}"
        else:
            why = f"and never began: {trouble or 'the actor is busy, perhaps waiting for this very caller'}"
        timeout = invocation.options.timeout
        self.fail(invocation, TaskTimeoutError(f"{invocation} did not answer within {timeout:g} s, {why}"))
        if invocation.call.backend:
            invocation.call.backend.interrupt(invocation.call, True)

    async def stop(self, grace: float) -> None:
        """Fail every call that is still unanswered, and say whether it may take effect."""
        self.stopped = True
        self._set_timer(math.inf)
        for invocation in list(self.deadlines):
            effect = "may still take effect" if invocation.may_take_effect else "had no effect"
            error = NodeDiedError(f"the node stopped before {invocation} answered; it {effect}")
            self.answer(invocation, Failure.of(error))

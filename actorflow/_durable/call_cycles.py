"""Failing a call for which its own actor's running method waits, directly or through other durable actors."""

from __future__ import annotations

import functools

from actorflow._durable.inbox import reply_of
from actorflow._durable.invocations import Invocation
from actorflow._durable.pending import PendingCalls
from actorflow._model.objects import Failure
from actorflow._node.node import LocalNode
from actorflow._store.driver.store import Store
from actorflow._store.queries import actors
from actorflow.exceptions import CallCycleError

FIRST_CHECK = 0.005  # By then a caller that means to await its call is doing so.
_LONGEST_PAUSE = 1.0


class CycleWatch:
    """Checks, less and less often, whether the `running` call waits for one that is `blocked` until it ends.

    No graph is searched. Each call has one caller and carries the chain of those that wait for it, also from other
    nodes, so there is a cycle exactly when the running call is in the blocked one's chain.
    """

    def __init__(
        self, node: LocalNode, store: Store, pending: PendingCalls, running: Invocation, blocked: Invocation
    ) -> None:
        self._node = node
        self._store = store
        self._pending = pending
        self._running = running
        self._blocked = blocked

    def check_after(self, pause: float) -> None:
        """Schedule the next check. Callable from any thread."""
        self._node.post(functools.partial(self._node.loop.call_later, pause, self._check, pause))

    def _check(self, pause: float) -> None:
        running, blocked = self._running, self._blocked
        if not running.is_running or blocked.call.settled:
            return
        head, waiters = running.as_running_call(), blocked.waiters()
        if head not in waiters:
            if not blocked.from_inbox:  # The chain of a stored call cannot change.
                self.check_after(min(pause * 2, _LONGEST_PAUSE))
        elif blocked in (running.delayed_calls or ()):
            why = f"{running} cannot await {blocked}: a delayed call is stored when its caller returns"
            self._pending.fail(blocked, CallCycleError(why))
        else:
            cycle = " -> ".join(f"{call.kind}({call.key!r})" for call in (*waiters[waiters.index(head) :], head))
            failure = Failure.of(CallCycleError(f"these durable actors would wait for one another for ever: {cycle}"))
            if blocked.from_inbox:
                self._store.send(actors.answer, (head.kind, head.key, blocked.options.call_key, reply_of(failure)))
            self._pending.answer(blocked, failure)

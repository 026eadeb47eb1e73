"""Failing a call for which its own actor's running method waits, directly or through other durable actors."""

from __future__ import annotations

import functools
import itertools

from actorflow._durable.inbox import reply_of
from actorflow._durable.invocations import Invocation, RunningCall
from actorflow._durable.pending import PendingCalls
from actorflow._model.objects import Failure
from actorflow._node.node import LocalNode
from actorflow._scheduling.deadlocks import find_deadlock
from actorflow._store.driver.store import Store
from actorflow._store.queries import actors
from actorflow.exceptions import CallCycleError

FIRST_CHECK = 0.005  # By then a caller that means to await its call is doing so.
_LONGEST_PAUSE = 1.0


def _cycle_through(running: RunningCall, waiters: tuple[RunningCall, ...]) -> list[RunningCall]:
    """The calls that wait for one another, starting with `running`. Empty if there is no cycle.

    Each of the `waiters` waits for the next, and the last for a call that cannot begin until `running` ends.
    """
    awaited = dict(itertools.pairwise((*waiters, running)))
    return find_deadlock(running, lambda call: ([awaited[call]], 1) if call in awaited else ([], 0))


class CycleWatch:
    """Checks, less and less often, whether the `running` call waits for one that is `blocked` until it ends.

    Each call carries the chain of those that wait for it, also on other nodes, so this needs nothing from the store.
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
        cycle = _cycle_through(running.as_running_call(), blocked.waiters())
        if not cycle:
            if not blocked.from_inbox:  # The chain of a stored call cannot change.
                self.check_after(min(pause * 2, _LONGEST_PAUSE))
        elif blocked in (running.delayed_calls or ()):
            why = f"{running} cannot await {blocked}: a delayed call is stored when its caller returns"
            self._pending.fail(blocked, CallCycleError(why))
        else:
            path = " -> ".join(f"{call.kind}({call.key!r})" for call in (*cycle, cycle[0]))
            failure = Failure.of(CallCycleError(f"these durable actors would wait for one another for ever: {path}"))
            if blocked.from_inbox:
                reply = reply_of(failure)
                self._store.send(actors.answer, (blocked.cls.name, blocked.key, blocked.options.call_key, reply))
            self._pending.answer(blocked, failure)

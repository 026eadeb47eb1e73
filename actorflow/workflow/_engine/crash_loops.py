"""Telling a run that kills its process from those that only had the bad luck to be in it.

Each crash of its process counts against a run, until the steps that were under way have ended. From the second it is
tried apart from other such runs, and at the fifth it is blocked.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from actorflow._model.call_state import Call
from actorflow._store.records import BLOCKED_AFTER, Event, EventKind, RunRow
from actorflow.workflow._replay.steps import Key, Step

TURN, LAST_TURN = 5.0, 600.0
# How long a process must have lived before it gives a run its last try. If processes are crashing for some other
# reason, this one does so first.
UPTIME = 5.0
WAITING = "its turn to be tried after its process died"


def verdict(row: RunRow) -> str | None:
    """Why a run must be blocked for its crashes, if it must."""
    if row.crashes < BLOCKED_AFTER:
        return None
    return f"the process that ran it died {row.crashes} times in a row, so it may be the cause. Fix it, then resume"


class CrashTracker:
    """Watches what a run records after a crash."""

    def __init__(self) -> None:
        self.interrupted: set[str] | None = None  # By name, since a step that timed out may be called anew.
        self._not_run: set[Key] = set()  # Those that run at most once, and so end without running.

    def is_past_the_crash(self, event: Event, steps: Mapping[Key, Step]) -> bool:
        """Whether this event, about to be recorded, ends the last interrupted step. The body waits for `steps`."""
        if self.interrupted is None:
            calls = {key: step for key, step in steps.items() if type(step.action) is Call}
            self.interrupted, self._not_run = {key[1] for key in calls}, {key for key in calls if calls[key].begun}
        if event.kind <= EventKind.ERROR and event.key not in self._not_run:
            self.interrupted.discard(event.name)
        return not self.interrupted


class Quarantine:
    """Lets quarantined runs be loaded one at a time: the next once the last has got on or has had its turn.

    A manager keeps processes apart for this. An application tries them in its own, since their steps need its clients.
    """

    def __init__(self) -> None:
        self._since = time.monotonic()
        self.run, self._until = 0, 0.0

    def is_free(self, crashes: int, alone: bool, last_is_busy: bool) -> bool:
        """Whether a run with this many crashes may be loaded now."""
        now = time.monotonic()
        if last_is_busy and now < self._until:
            return False
        return alone or crashes != BLOCKED_AFTER - 1 or now - self._since >= UPTIME

    def begin_turn(self, row: RunRow) -> None:
        self.run = row.key
        self._until = time.monotonic() + (TURN if row.crashes < BLOCKED_AFTER - 1 else LAST_TURN)

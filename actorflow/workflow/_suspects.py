"""Telling a run that kills its process from those that only had the bad luck to be in it.

Each death of its owner counts against a run. At `SUSPECT` it is tried apart from other suspects, and at `CONVICTED` it
is blocked. What it does once it is loaded again decides how much of a death stays:

- All, if it records nothing.
- A fraction, if it records anything or lives a long while. That may be a timer beside the step that kills.
- Nothing, once the steps that were under way have ended, and it has finished a step or stayed alive for a moment.
"""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from actorflow._core.calls import Call
from actorflow._store import runs
from actorflow._store.records import CONVICTED, Fact, Kind, RunRow

if TYPE_CHECKING:
    from actorflow._store.history import Loaded
    from actorflow.workflow._execution import Execution
    from actorflow.workflow._steps import Key

TURN, LONG_WHILE = 5.0, 600.0
PROBATION = 2.0
STREAK_PER_DEATH = 5
# How long a process must have lived before it tries a run with this many deaths. If processes are dying for some other
# reason, this one dies first, and the run keeps its last chances.
CALM = {CONVICTED - 2: 1.0, CONVICTED - 1: 5.0}
WAITING = "its turn to be tried after its process died"


def verdict(loaded: Loaded) -> str | None:
    if loaded.row.deaths < CONVICTED:
        return None
    deaths = max(loaded.row.deaths, loaded.streak + 1)
    return f"the process that ran it died {deaths} times in a row, so it may be the cause. Mend it, then resume"


class Probation:
    """Watches what a run records after a death."""

    def __init__(self, execution: Execution, streak: int) -> None:
        self._execution, self._streak = execution, streak
        self.accused: set[str] | None = None  # By name, since a step that timed out may be called anew.
        self._not_run: set[Key] = set()  # Those that run at most once, and so end without running.
        self._waits_a_moment = False
        self.timer = self._acquit_after(LONG_WHILE, streak + 1)

    def note(self, fact: Fact) -> None:
        """Called just before a fact is sent, so that a death after its commit cannot come before the acquittal."""
        execution = self._execution
        if self.accused is None:
            calls = {key: step for key, step in execution.body.steps.items() if type(step.action) is Call}
            self.accused, self._not_run = {key[1] for key in calls}, {key for key in calls if calls[key].begun}
            self._acquit(self._streak + 1)
        if fact.kind <= Kind.ERROR and fact[4:7] not in self._not_run:
            self.accused.discard(fact.name)
        if self.accused:
            return
        if fact.kind == Kind.RESULT:
            self._acquit(0)
        elif not self._waits_a_moment:
            self._waits_a_moment = True
            self.timer.cancel()
            self.timer = self._acquit_after(PROBATION, 0)

    def _acquit_after(self, seconds: float, streak: int) -> asyncio.TimerHandle:
        return self._execution.loop.call_later(seconds, self._acquit, streak, context=self._execution.engine.context)

    def _acquit(self, streak: int) -> None:
        if not (execution := self._execution).closed:
            execution.store.send(runs.acquit, (*execution.pen[:2], streak // STREAK_PER_DEATH, streak))
        if not streak:
            self.timer.cancel()
            execution.probation = None


class Turns:
    """Suspects are loaded one at a time: the next once the last has cleared itself or has had its turn, which is
    long for a last chance. A manager keeps processes apart for this; an application's steps need its own."""

    def __init__(self, executions: dict[int, Execution]) -> None:
        self._executions, self._since = executions, time.monotonic()
        self._run, self._until = 0, 0.0

    def is_free(self, deaths: int, alone: bool) -> bool:
        now, last = time.monotonic(), self._executions.get(self._run)
        if last and last.probation and last.probation.accused != set() and last.is_working() and now < self._until:
            return False
        return alone or now - self._since >= CALM.get(deaths, 0)

    def give(self, row: RunRow) -> None:
        self._run, self._until = row.key, time.monotonic() + (TURN if row.deaths < CONVICTED - 1 else LONG_WHILE)

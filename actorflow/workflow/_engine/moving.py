"""A loaded run of a script, which gives way when the script is run again with new code."""

from __future__ import annotations

import functools

from actorflow._store.queries import history, moves
from actorflow.workflow._engine.execution import Execution


class MovableExecution(Execution):
    """A run that a script can move to new code or another route.

    Once moved, it starts no step and cannot end. It is handed back as soon as its running steps are recorded. Until
    then its body still hears timers, messages and cancels, since those may be what stops a step.
    """

    _moved = False

    def notice_move(self, destinations: dict[int, moves.Destination]) -> None:
        """Compare where the store has the run with where it was when it was loaded."""
        here = moves.Destination(self.row.route, self.row.code)
        if destinations.get(self.row.key, here) != here:
            self._moved = True
            self.advance_soon()

    def _got_updates(self, asked_at: float, updates: history.Updates | Exception) -> None:
        """Look for a move before any message is heard, so that the old code never acts on one sent after it."""
        hear = functools.partial(super()._got_updates, asked_at)
        if isinstance(updates, Exception) or not (self._moved or updates.messages):
            return hear(updates)

        def looked(destinations: dict[int, moves.Destination] | Exception) -> None:
            if isinstance(destinations, Exception):
                return hear(destinations)
            self.notice_move(destinations)
            return hear(
                updates._replace(admitted=[]) if self._moved else updates
            )  # They keep their slots for the new code.

        return self.store.fetch(moves.destinations, [[self.row.key]], looked)

    def advance(self) -> None:
        if not self._moved:
            return super().advance()
        if self.actions.working:
            super().advance()
            self.actions.withdraw_waiting()
        if not (self.closed or self.actions.working or self.in_flight or self.holds):
            self.hand_back()
        return None

    def _launch(self) -> None:
        if not self._moved:
            super()._launch()

    def _end(self) -> None:
        if not self._moved:
            return super()._end()
        self._stop_dropped()
        for step in list(self.actions.working):
            self.actions.stop(step)
        return None

    def is_working(self) -> bool:
        """A moved run counts as working. So it is handed back as due, and the new code gets to see its timers."""
        return self._moved or super().is_working()

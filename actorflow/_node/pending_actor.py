"""Holding the calls to an actor until it is known which actor that is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from actorflow._model.call_state import Call
from actorflow._model.objects import ObjectRef


class PendingActor:
    """The state of a token whose actor is still being looked for, or turned out to have another token."""

    def __init__(self, accept: Callable[[Call], None]) -> None:
        self._accept = accept
        self._waiting: list[Call] = []
        self._target: ObjectRef[Any] | None = None

    def take(self, call: Call) -> None:
        if self._target is None:
            call.ref._state = call  # So that it can be cancelled.
            self._waiting.append(call)
        else:
            call.about = self._target
            self._accept(call)

    def end(self, target: ObjectRef[Any] | None = None) -> None:
        """Send the waiting calls on: to `target`, or to the token again, which by now has another state."""
        self._target = target
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            if not call.settled:
                call.about, call.ref._state = target or call.about, None
                self._accept(call)

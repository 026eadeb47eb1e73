"""Cancelling the asyncio tasks that an ended actor left running on the node's loop, as the end of a process would."""

from __future__ import annotations

import asyncio
from typing import Protocol

from actorflow._execution.backends import scope_of
from actorflow._model.call_state import Call


class EndedActor(Protocol):
    @property
    def backend(self) -> object:
        """None, unless it has been restarted."""


class AbandonedTasks:
    """Looks through the loop's tasks shortly after an actor has ended. One look serves all that end together."""

    def __init__(self) -> None:
        self._actors: set[EndedActor] = set()

    def add(self, actor: EndedActor) -> None:
        if not self._actors:
            asyncio.get_running_loop().call_later(0.01, self.cancel)
        self._actors.add(actor)

    def cancel(self) -> None:
        ended: set[object] = {actor for actor in self._actors if not actor.backend}
        self._actors = set()
        for task in asyncio.all_tasks() if ended else ():
            call = scope_of(task)
            if isinstance(call, Call) and call.actor in ended:
                task.cancel()

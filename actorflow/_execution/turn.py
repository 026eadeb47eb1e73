"""Batching the node's work on its event loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Callable

from actorflow._execution.direct_channel import DirectChannel

log = logging.getLogger("actorflow")


class Turn:
    """One stretch of the node's work. Actions left for `later` within `with turn:` run at its end.

    That saves an iteration of the event loop for each. Outside a turn, they run on the next iteration.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.is_open = False
        self.channel: DirectChannel | None = None  # It is closed before the node does anything else.
        self._actions: deque[Callable[[], object]] = deque()
        self._context = contextvars.Context()

    def later(self, action: Callable[[], object]) -> None:
        if not self.is_open and not self._actions:
            self.loop.call_soon(self.__exit__, context=self._context)
        self._actions.append(action)

    def __enter__(self) -> None:
        self.is_open = True
        if self.channel:
            self.channel.close()

    def __exit__(self, *_: object) -> None:
        self.is_open = True
        if self.channel:
            self.channel.close()
        try:
            while self._actions:
                try:
                    self._actions.popleft()()
                except Exception:
                    log.exception("an internal error in actorflow")
        finally:
            self.is_open = False

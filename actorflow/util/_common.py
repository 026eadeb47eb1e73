"""A check and a deadline that the tools share."""

from __future__ import annotations

import time

from actorflow._model import options as opts
from actorflow._model import runtime

Timeout = opts.Duration | None


def can_block() -> bool:
    """False on the node's own event loop, which a wait would freeze."""
    return not (runtime.active and runtime.active.on_own_loop())


class Deadline:
    def __init__(self, timeout: Timeout) -> None:
        seconds = opts.optional_seconds("timeout", timeout)
        self._at = None if seconds is None else time.monotonic() + seconds

    def left(self) -> float | None:
        return None if self._at is None else max(self._at - time.monotonic(), 0)

"""Checks and deadlines that the tools share."""

from __future__ import annotations

import operator
import time
from datetime import timedelta

import actorflow as af

Timeout = float | timedelta | None


def at_least(least: int, name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return operator.index(value)


def can_block() -> bool:
    """False on the node's own event loop, which a wait would freeze."""
    try:
        af.get([])
    except RuntimeError:
        return False
    return True


class Deadline:
    def __init__(self, timeout: Timeout) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout must not be negative, not {timeout!r}")
        self._at = None if seconds is None or seconds == float("inf") else time.monotonic() + seconds

    def left(self) -> float | None:
        return None if self._at is None else max(self._at - time.monotonic(), 0)

"""Catching what user code prints in a process of ours, and showing it in the driver."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple


class Printed(NamedTuple):
    descriptor: int  # 1 or 2
    text: str
    label: str
    pid: int
    tag: Any  # The workflow step that it came from.


class _Sink(io.RawIOBase):
    def __init__(self, descriptor: int, deliver: Callable[[int, str], None]) -> None:
        self._descriptor, self._deliver = descriptor, deliver

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._deliver(self._descriptor, bytes(data).decode(errors="backslashreplace"))
        return len(data)


def capture(deliver: Callable[[int, str], None]) -> None:
    """Replace `sys.stdout` and `sys.stderr`. Lines reach `deliver` in the thread and context that printed them."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Sink(descriptor, deliver), 1 << 16), "utf-8", "backslashreplace", line_buffering=True
        )
        for descriptor in (1, 2)
    )


def log_to_stderr() -> None:
    """Send our log to the process's real stderr, which for a manager and its nodes is the manager's log."""
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    log = logging.getLogger("actorflow")
    log.addHandler(handler)
    log.propagate = False


def show(printed: Printed) -> None:
    stream = sys.stdout if printed.descriptor == 1 else sys.stderr
    lines = printed.text.removesuffix("\n").split("\n")
    with suppress(OSError, ValueError, AttributeError):  # The driver's stream is closed, or it has none.
        stream.write("".join(f"({printed.label} pid={printed.pid}) {line}\n" for line in lines))
        stream.flush()

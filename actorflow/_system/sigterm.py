"""Noting that SIGTERM is what ends this process, where the program has no handler for it.

A handler written in Python waits for the main thread, which may be deep in a library's C code. So the signal goes to
`faulthandler`, whose handler is C: it writes to a file, and then lets the signal act. Python's own table of handlers
names `_handle` meanwhile, for servers such as uvicorn, which put back the handler that they found and raise again.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from signal import SIGTERM
from typing import BinaryIO

from actorflow._system.janitor import private

_REPORT_TIMEOUT = 2.0
# These go by the operating system's handler, and work on any thread. None is the default action.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class _Watch:
    def __init__(self, path: Path, report: Callable[[], object] | None) -> None:
        self._report = report
        self._file = self._written_on_signal = private(open(path, "ab", buffering=0))  # noqa: SIM115
        self._registered: int | None = None
        if _get_handler(SIGTERM) is not None:
            return
        if report:
            reading, writing = os.pipe()
            os.set_blocking(writing, False)
            self._written_on_signal = private(open(writing, "wb", buffering=0))  # noqa: SIM115
            pipe = open(reading, "rb", buffering=0)  # noqa: SIM115
            threading.Thread(target=self._await_signal, args=(pipe,), name="actorflow-sigterm", daemon=True).start()
        faulthandler.unregister(SIGTERM)  # An earlier node's, if a server's handler had replaced it.
        faulthandler.register(SIGTERM, self._written_on_signal, all_threads=False, chain=not report)
        self._registered = _get_handler(SIGTERM)

    def _await_signal(self, pipe: BinaryIO) -> None:
        with pipe:
            if pipe.read(1):
                self.note()
                _terminate()

    def note(self) -> None:
        with suppress(OSError, ValueError):  # The disk is full, or the node has just closed.
            self._file.write(b"stopped\n")
        if self._report:
            reporting = threading.Thread(target=self._report, name="actorflow-sigterm", daemon=True)
            reporting.start()
            reporting.join(_REPORT_TIMEOUT)

    def close(self) -> None:
        if self._registered and _get_handler(SIGTERM) == self._registered:
            faulthandler.unregister(SIGTERM)
        self._written_on_signal.close()
        self._file.close()


_watch: _Watch | None = None


def _terminate() -> None:
    _set_handler(SIGTERM, None)
    os.kill(os.getpid(), SIGTERM)


def _handle(*_: object) -> None:
    if _watch:
        _watch.note()
    if signal.getsignal(SIGTERM) is _handle:  # Or else a later handler is passing the signal on, and decides.
        _terminate()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install() -> None:
    """Enter Python's table of handlers, if the signal has none. What the signal does stays the same."""
    if _on_main_thread() and _get_handler(SIGTERM) is None:
        signal.signal(SIGTERM, _handle)
        _set_handler(SIGTERM, None)


def uninstall() -> None:
    if _on_main_thread() and signal.getsignal(SIGTERM) is _handle:
        signal.signal(SIGTERM, signal.SIG_DFL)


def watch(path: Path, report: Callable[[], object] | None) -> None:
    """Before SIGTERM ends this process, write to the file at `path`, and give `report` a moment on a thread."""
    global _watch
    unwatch()
    _watch = _Watch(path, report)


def unwatch() -> None:
    global _watch
    ended, _watch = _watch, None
    if ended:
        ended.close()


_forking = threading.local()


def _hold_back() -> None:
    """A child that is terminated as soon as it is forked must not speak for its parent."""
    _forking.holds = bool(_watch) and SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


def _let_through() -> None:
    if getattr(_forking, "holds", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _leave_child_alone() -> None:
    unwatch()
    uninstall()
    _let_through()


os.register_at_fork(before=_hold_back, after_in_parent=_let_through, after_in_child=_leave_child_alone)

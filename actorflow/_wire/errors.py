"""Carrying an exception to another process with its type, fields, causes and the user's own frames."""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, TracebackType
from typing import Any

from actorflow.exceptions import TaskError

MAX_FRAMES = 100
MAX_CHAIN = 30
MAX_TEXT = 50_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Frame = tuple[str, int, str]


def _is_users(filename: str) -> bool:
    return not filename.startswith((_PACKAGE, "<frozen importlib"))


def hide_frames(error: BaseException) -> None:
    """Take actorflow's frames off the top of a traceback. A bare `raise` afterwards adds none back."""
    entry = error.__traceback__
    while entry and not _is_users(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    error.with_traceback(entry)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() of this exception failed>"


def _shorten(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2 - 50
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"


def describe(error: BaseException) -> str:
    """The error as Python would print it, without actorflow's frames and at a length fit to store and show."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if _is_users(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return _shorten("".join(report.format()))


class _Recipe:
    """Pickles as the bare exception, without its traceback and causes."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        kind = type(self.error)
        own_reduce = any(isinstance(hook, FunctionType) for hook in (kind.__reduce__, kind.__reduce_ex__))
        if own_reduce or not isinstance(kind.__init__, FunctionType):
            return self.error.__reduce_ex__(5)
        # Pickle would call this __init__ with `args`, which are seldom what it takes. tblib goes around it.
        from tblib.pickling_support import pickle_exception

        make, (_, attributes, *_, notes, arguments), *rest = pickle_exception(self.error)
        slots = {name for base in kind.__mro__ for name in getattr(base, "__slots__", ())}
        attributes |= {name: getattr(self.error, name) for name in slots if hasattr(self.error, name)}
        return make, (kind, attributes, None, None, None, False, notes, arguments), *rest


def reduce(error: BaseException, enclosing: set[int], dump: Callable[[object], bytes]) -> Any:
    """Each exception of a chain is pickled alone, so one that cannot travel does not take the others with it."""
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    frames = [frame for frame in frames if _is_users(frame[0])][-MAX_FRAMES:]
    data = links = None
    if id(error) not in enclosing and len(enclosing) < MAX_CHAIN:
        enclosing.add(id(error))
        with suppress(Exception):
            data = dump(_Recipe(error))
        if error.__cause__ is not None or error.__context__ is not None:
            links = dump((error.__cause__, None if error.__suppress_context__ else error.__context__))
        enclosing.discard(id(error))
    return _revive, (data, type(error).__qualname__, _shorten(message_of(error)), frames, links)


def _revive(data: bytes | None, name: str, message: str, frames: list[Frame], links: bytes | None) -> BaseException:
    error = None
    with suppress(Exception):
        error = data and pickle.loads(data)
    if not isinstance(error, BaseException):
        stack = "".join(traceback.format_list([(*frame, None) for frame in frames]))
        error = TaskError(name, message, f"Traceback (most recent call last):\n{stack}{name}: {message}\n")
    # Through the base class, because a frozen dataclass refuses ordinary assignment.
    assign = BaseException.__setattr__
    assign(error, "__traceback__", _traceback_of(frames))
    if links:
        cause, context = pickle.loads(links)
        assign(error, "__context__", context)
        assign(error, "__cause__", cause)
        assign(error, "__suppress_context__", context is None)
    return error


def _traceback_of(frames: list[Frame]) -> TracebackType | None:
    if not frames:
        return None
    from tblib import Traceback

    chain = None
    for filename, line, name in reversed(frames):
        frame = {"f_globals": {}, "f_code": {"co_filename": filename, "co_name": name}, "f_lineno": line or 1}
        chain = {"tb_frame": frame, "tb_lineno": line or 1, "tb_next": chain}
    rebuilt: TracebackType = Traceback.from_dict(chain).as_traceback()
    return rebuilt


def tamed(error: BaseException) -> Exception:
    """An error that is safe to raise in a caller: `SystemExit` there would end the wrong program."""
    if isinstance(error, Exception):
        return error
    message = f"sys.exit({error.code!r}) was called" if isinstance(error, SystemExit) else message_of(error)
    return TaskError(type(error).__qualname__, message, describe(error)).with_traceback(error.__traceback__)

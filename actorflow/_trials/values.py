"""Users' values as a record holds them: plain data to show, with a pickle beside it if that loses anything."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from actorflow._format.errors import MAX_TEXT, describe_in_full, message_of, printable
from actorflow._model.objects import Failure
from actorflow.exceptions import SerializationError, TaskError
from actorflow.workflow._stored import decode, encode, stored_error

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LONGEST = 200
Kept = tuple[dict[str, Any], bytes | None]


def _unboxed(value: Any) -> Any:
    """A NumPy scalar or a tensor of no dimensions as Python's own, so that reading it needs neither library."""
    if type(value) is dict:
        return {key: item if type(item) in _SCALARS else _unboxed(item) for key, item in value.items()}
    if not isinstance(value, type) and getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value


def plain(value: Any, depth: int = 0) -> Any:
    """The nearest thing that is made of JSON's types alone, and is short enough to show."""
    if type(value := _unboxed(value) if type(value) is not dict else value) in _SCALARS:
        return value
    if depth < 10 and isinstance(value, dict | list | tuple) and (not depth or len(value) <= _LONGEST):
        if isinstance(value, dict):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        return [plain(item, depth + 1) for item in value]
    if not isinstance(value, type) and getattr(value, "shape", None) == (1,) and hasattr(value, "item"):
        return plain(value.item(), depth + 1)
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    return str(getattr(value, "__qualname__", None) or repr(value))[:_LONGEST]


def keep(values: Mapping[Any, Any], what: str) -> Kept:
    if all(type(key) is str and type(value) in _SCALARS for key, value in values.items()):
        return dict(values), None
    return plain(exact := _unboxed(dict(values))), encode(exact, what)


def restored(shown: dict[str, Any], exact: bytes | None) -> dict[str, Any]:
    if exact is not None:
        with suppress(SerializationError):  # Its class is gone, and the rest is still worth having.
            return decode(exact)  # type: ignore[no-any-return]
    return dict(shown)


def flat(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined with slashes."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            found |= flat(value, f"{prefix}{key}/")
        else:
            found[f"{prefix}{key}"] = value
    return found


def score(metrics: Mapping[str, Any], name: str) -> float | None:
    """A metric as a number: None if it was not reported, and NaN if it is no number."""
    if name not in metrics and ("/" not in name or name not in (metrics := flat(metrics))):
        return None
    if not isinstance(value := metrics[name], int | float):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class Fault(NamedTuple):
    """An error as one line, as a traceback, and as bytes to raise."""

    line: str
    text: str
    payload: bytes

    @classmethod
    def of(cls, error: BaseException) -> Fault:
        line = printable(f"{type(error).__name__}: {message_of(error).partition(chr(10))[0][:_LONGEST]}")
        text = printable(describe_in_full(error)[-MAX_TEXT:])[-MAX_TEXT:]
        return cls(line, text, stored_error(Failure.of(error))[1])

    def error(self) -> Exception:
        try:
            return decode(self.payload)  # type: ignore[no-any-return]
        except SerializationError:
            name, _, message = self.line.partition(": ")
            return TaskError(name, message, self.text)

"""Users' values as events hold them: plain data to show, with a pickle beside it if that loses anything."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, cast

from actorflow._library.reporting import first_line, full_traceback
from actorflow._library.stored import decode, encode, encode_error
from actorflow.exceptions import SerializationError, TaskError

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LONGEST = 200


def _unboxed(value: Any) -> Any:
    """A NumPy scalar or a tensor of no dimensions as Python's own, so that reading it needs neither library."""
    if type(value) is dict:
        return {key: item if type(item) in _SCALARS else _unboxed(item) for key, item in value.items()}
    if not isinstance(value, type) and getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value


def plain(value: Any, depth: int = 0) -> Any:
    """The nearest thing that is made of JSON's types alone, and is short enough to show."""
    if type(value) is not dict:
        value = _unboxed(value)
    if type(value) in _SCALARS:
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


class RecordedDict(NamedTuple):
    """A user's dict, such as the metrics of one report."""

    shown: dict[str, Any]  # Plain data, which any process can read.
    exact: bytes | None = None  # The dict itself, encoded, if it holds more than scalars.

    @classmethod
    def of(cls, values: Mapping[Any, Any], what: str) -> RecordedDict:
        if all(type(key) is str and type(value) in _SCALARS for key, value in values.items()):
            return cls(dict(values))
        exact = _unboxed(dict(values))
        return cls(plain(exact), encode(exact, what))

    def load(self) -> dict[str, Any]:
        """A copy of the user's dict, or of `shown` if a class in it can no longer be loaded."""
        if self.exact is not None:
            with suppress(SerializationError):
                return cast(dict[str, Any], decode(self.exact))
        return dict(self.shown)


def flat(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The dict with nested dicts merged into it, and their keys joined with slashes."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            found |= flat(value, f"{prefix}{key}/")
        else:
            found[f"{prefix}{key}"] = value
    return found


def score(metrics: Mapping[str, Any], name: str) -> float | None:
    """A metric as a number: None if it was not reported, and NaN if it is no number."""
    if name not in metrics and "/" in name:
        metrics = flat(metrics)
    if name not in metrics:
        return None
    value = metrics[name]
    if not isinstance(value, int | float):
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
        return cls(first_line(error, _LONGEST), full_traceback(error), encode_error(error))

    def error(self) -> Exception:
        """The error itself, or a `TaskError` that describes it if its class cannot be loaded."""
        try:
            return cast(Exception, decode(self.payload))
        except SerializationError:
            name, _, message = self.line.partition(": ")
            return TaskError(name, message, self.text)

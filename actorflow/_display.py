"""Values, times and durations as the command line and the web read and show them."""

from __future__ import annotations

import dataclasses
import json
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNIT_NAMES = ["milliseconds", "seconds", "secs", "minutes", "mins", "hours", "hrs", "days", "weeks"]
_MONTHS_ELSEWHERE = ("M", "MS")  # In systemd, Grafana or pandas.
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Z]+)\s*")


def duration(text: str) -> float:
    """Seconds, from the likes of `30d`, `1h30m` or `2 weeks`."""
    parts = list(_AMOUNT.finditer(text))
    if not parts or "".join(part[0] for part in parts) != text:
        raise ValueError(f"{text!r} is not a duration; give a number and a unit, such as 30d, 12h or 90s")
    total, unit = 0.0, ""
    for part in parts:
        within_a_day = unit.startswith(("h", "m", "s"))  # As in 1H30M.
        amount, unit = part[1], part[2].lower()
        if part[2] in _MONTHS_ELSEWHERE and not within_a_day:
            raise ValueError(
                f"{text!r} could mean months, which are not a unit here; write {float(amount) * 30:g}d for those, or "
                f"{amount}{unit} for {'minutes' if unit == 'm' else 'milliseconds'}"
            )
        if unit not in _UNITS and unit.removesuffix("s") + "s" not in _UNIT_NAMES:
            raise ValueError(f"{text!r} has the unit {unit!r}; use one of {', '.join(_UNITS)}")
        total += float(amount) * _UNITS["ms" if unit.startswith(("ms", "mil")) else unit[0]]
    return total


def parse_since(text: str) -> datetime | float:
    """A time, or a duration back from now."""
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        if sum(text.count(mark) for mark in "-/.") > 1:
            raise ValueError(f"since {text!r} is not a date that reads one way only; write it as 2027-01-31") from None
        if not _AMOUNT.match(text):
            raise ValueError(
                f"since {text!r} is neither a duration, such as 2h, nor a date, such as 2027-01-31"
            ) from None
        return duration(text)


def _plain(value: Any) -> Any:
    """The nearest JSON to what is not JSON."""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, type) and (convert := getattr(value, "model_dump", getattr(value, "tolist", None))):
        return convert()
    return list(value) if isinstance(value, set | frozenset) else repr(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """Any value as JSON. NaN and the infinities become text, and a value that JSON cannot hold its `repr`."""
    try:
        with suppress(ValueError):
            return json.dumps(value, default=_plain, indent=indent, allow_nan=False)
        return json.dumps(json.loads(json.dumps(value, default=_plain), parse_constant=str), indent=indent)
    except (TypeError, ValueError):  # A key that JSON cannot have, or a cycle.
        return json.dumps(repr(value))


def gist(error: str | None) -> str | None:
    """The line of a traceback that names the error."""
    return error and error.strip().splitlines()[-1][:200]


def elapsed(start: datetime | None, end: datetime | None) -> str | None:
    if not start:
        return None
    seconds = max(((end or datetime.now().astimezone()) - start).total_seconds(), 0)
    size, unit = next(
        ((size, unit) for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= size),
        (0.001, "ms"),
    )
    return f"{seconds / size:.1f} {unit}"

"""Showing stored values in a process that may not have the user's code."""

from __future__ import annotations

import pprint
from typing import Any

from actorflow._display import to_json
from actorflow.workflow._stand_ins import load

_LONGEST = 20_000


def json_with(fields: dict[str, Any], name: str, data: bytes | None) -> str:
    """A JSON object of some fields and a stored value. That is written apart, since it may come out as its `repr`."""
    return f'{to_json(fields)[:-1]}, "{name}": {to_json(data and load(data))}}}'


def preview(data: bytes | int, is_call: bool = False) -> str:
    """A stored value, or the size of a large one, as text. With `is_call` it holds the arguments of a call."""
    if isinstance(data, int):
        return f"({data:,} bytes, too large to show)"
    try:
        value = load(data)
        match value:
            case (tuple(args), dict(kwargs)) if is_call:
                text = ", ".join([*map(repr, args), *(f"{name}={item!r}" for name, item in kwargs.items())])
            case _:
                text = "" if is_call else pprint.pformat(value, width=110, sort_dicts=False, compact=True)
    except Exception as error:
        return f"({error})"
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}… ({len(text) - _LONGEST:,} more characters)"

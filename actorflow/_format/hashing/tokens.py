"""Tokens, which stand for values: a number or a short text is its own token, and any other value's is bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Token = bytes | str | int | float | complex | None
# What kind of value it is. It may hold only what marshal can write.
Label = str | bool | tuple[Any, ...]
# By field, the `default_mark` of its default. A field that holds its default is left out.
Defaults = Mapping[str, bytes]

# This version of marshal's format has no back-references, so equal values give equal bytes.
VERSION = 2
NUMBERS = frozenset({int, float, bool, complex, type(None)})
LONG_TEXT = 1024
SIZE = 16  # Of a fingerprint's digest, in bytes.


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")

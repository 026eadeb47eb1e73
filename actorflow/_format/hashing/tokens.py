"""Tokens, which stand for values: a number or a short text is its own token, and any other value's is bytes."""

from __future__ import annotations

import marshal
from collections.abc import Mapping, Sequence
from typing import Any

from blake3 import blake3

Token = bytes | str | int | float | complex | None
# What kind of value it is. It may hold only what marshal can write.
Label = str | bool | tuple[Any, ...]
# By field, the `default_mark` of its default. A field that holds its default is left out.
Defaults = Mapping[str, bytes]

# This version of marshal's format has no back-references, so equal values give equal bytes.
VERSION = 2
NUMBERS = frozenset({int, float, bool, complex, type(None)})
LONG_TEXT = 1024
_MARK = 8


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def digest_of_texts(texts: Sequence[Any]) -> bytes | None:
    """Hash many strings, or many bytes, as one buffer. Gives None for long ones, which may be shared many times."""
    try:
        lengths: bytearray | list[int] = bytearray(map(len, texts))
    except ValueError:
        if sum(lengths := list(map(len, texts))) > LONG_TEXT * len(texts):
            return None
    if texts and type(texts[0]) is bytes:
        return b"b" + digest_of_joined(lengths, b"".join(texts))
    return digest_of_joined(lengths, utf8("".join(texts)))


def digest_of_joined(lengths: bytearray | list[int], joined: bytes | memoryview) -> bytes:
    return blake3(marshal.dumps(lengths, VERSION)).update(joined).digest()


def default_mark(token: Token) -> bytes:
    """At most eight bytes by which to recognise a value."""
    data = marshal.dumps(token, VERSION)
    return data if len(data) < _MARK else blake3(data).digest(_MARK)

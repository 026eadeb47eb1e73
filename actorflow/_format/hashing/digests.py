"""Digests of many strings at once, and of a field's default."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from actorflow._format.hashing.tokens import LONG_TEXT, VERSION, Token, utf8

_MARK = 8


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
    """Hash strings that are already joined into one buffer, given the length of each."""
    return blake3(marshal.dumps(lengths, VERSION)).update(joined).digest()


def default_mark(token: Token) -> bytes:
    """At most eight bytes by which to recognise a value."""
    data = marshal.dumps(token, VERSION)
    return data if len(data) < _MARK else blake3(data).digest(_MARK)

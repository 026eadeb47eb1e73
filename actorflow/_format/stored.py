"""The stored format: an envelope around a pickle that names nothing of actorflow's outside this module.

The envelope is `AF`, then a byte each for the version, the serializer, the cipher and the length of the key's id, then
that id. Format 1 had no envelope. The pickle is the same that crosses a link, so storing a result does not load it.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from actorflow._format import names
from actorflow.exceptions import SerializationError

VERSION = 2
_MAGIC, _PICKLE, _NO_CIPHER = b"AF", 1, 0
_HEADER = _MAGIC + bytes([VERSION, _PICKLE, _NO_CIPHER, 0])
_START = len(_HEADER)
# While a stored value is being read, the values that stand in for the refs it held.
substitutes: ContextVar[dict[int, Any] | None] = ContextVar("actorflow_substitutes", default=None)


def own(name: str) -> Any:
    """The class or function of actorflow's with this stable name. Stored pickles call this, so it must never move."""
    return names.resolve(name)


class Call:
    """Pickles as a call of the function with a stable name."""

    def __init__(self, name: str, *args: object) -> None:
        self._name, self._args = name, args

    def __reduce__(self) -> tuple[Any, ...]:
        return _Own(self._name), self._args

    def dumps(self) -> bytes:
        return pickle.dumps(self, 5)


class _Own:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object) -> Any:  # Pickle insists on a callable.
        return own(self._name)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return own, (self._name,)


def wrap(data: bytes) -> bytes:
    """A pickle as a stored value."""
    return _HEADER + data


def wrap_plain(value: object) -> bytes:
    """Plain data as a stored value."""
    return wrap(pickle.dumps(value, 5))


def wrap_parts(parts: Sequence[bytes | memoryview], values: dict[int, bytes]) -> bytes:
    """A pickle and its buffers as a stored value, with the stored `values` in place of the refs that have those ids."""
    if len(parts) == 1 and not values:
        return wrap(bytes(parts[0]))
    data, *buffers = map(pickle.PickleBuffer, parts)
    return wrap(Call("format.thaw", data, buffers, values).dumps())


def pickle_in(stored: bytes) -> memoryview | None:
    """The pickle in an envelope, or None for a value of format 1. Refuses what a later release wrote."""
    if stored.startswith(_HEADER):
        return memoryview(stored)[_START:]
    if not stored.startswith(_MAGIC):
        return None
    if len(stored) < _START:
        raise SerializationError("the stored value is cut short")
    version, serializer, cipher, length = stored[len(_MAGIC) : _START]
    if version != VERSION:
        what = f"has format {version}, and this release reads formats 1 to {VERSION}"
    elif cipher != _NO_CIPHER or length:
        key = stored[_START : _START + length].hex()
        what = f"is encrypted with cipher {cipher} and the key with id {key!r}, and this release has no such cipher"
    else:
        what = f"was written by serializer {serializer}, which this release does not have"
    raise SerializationError(f"the stored value {what}; upgrade actorflow")


def load(stored: bytes, buffers: Sequence[bytes] = ()) -> Any:
    """A stored value of any format."""
    if (data := pickle_in(stored)) is not None:
        return pickle.loads(data, buffers=buffers)
    from actorflow._format import format_1

    return format_1.load(stored, buffers, as_pickle)


def as_pickle(stored: bytes) -> bytes:
    """A stored value as a pickle that any process of this release can load. Any error is left to that process."""
    return stored[_START:] if stored.startswith(_HEADER) else Call("format.load", stored).dumps()


def thaw(
    data: bytes,
    buffers: Sequence[bytes],
    values: dict[int, bytes],
    load_data: Callable[..., Any] = pickle.loads,
    load_value: Callable[[bytes], Any] = load,
) -> Any:
    """Load what `wrap_parts` was given."""
    token = substitutes.set({number: load_value(value) for number, value in values.items()})
    try:
        return load_data(data, buffers=buffers)
    finally:
        substitutes.reset(token)

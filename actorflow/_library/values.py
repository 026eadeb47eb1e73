"""Passing users' values through a process without unpickling them there, and keeping credentials out of them.

A process that only routes a value may lack the user's modules, or have older ones. So the sender seals the value, and
only its final receiver unseals it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from actorflow._api.core import get
from actorflow._format import secrets
from actorflow._format.secrets import Secret, Withheld
from actorflow._format.secrets import lend as lend_secrets
from actorflow._format.secrets import restore as restore_secrets
from actorflow._format.stored import as_pickle, enclose
from actorflow._model import runtime
from actorflow._model.objects import ObjectRef, pack, unpack, value_of

__all__ = [
    "Sealed",
    "Secret",
    "Withheld",
    "lend_secrets",
    "restore_secrets",
    "result_now",
    "seal",
    "seal_for_store",
    "unseal",
    "unseal_blocking",
    "unseal_stored",
    "until_ready",
    "withhold_secrets",
]

T = TypeVar("T")
# A pickle, or a ref to one that is large or has refs in it.
Sealed = bytes | ObjectRef[Any]
# Gives the named parts of a value, so that an error can say which of them cannot be pickled.
_Parts = Callable[[Any], Sequence[tuple[str, object]]]


def seal(value: object, what: str, parts: _Parts | None = None) -> Sealed:
    """Pickle a value. If that fails, the `SerializationError` calls it `what`."""
    payload = pack(value, what, parts)
    return payload if isinstance(payload, bytes) else runtime.current().put(payload)


async def unseal(sealed: Sealed) -> Any:
    """The value that was given to `seal`."""
    return unpack(sealed) if isinstance(sealed, bytes) else await sealed


def unseal_blocking(sealed: Sealed) -> Any:
    """`unseal`, for code that is not on an event loop."""
    return unpack(sealed) if isinstance(sealed, bytes) else get(sealed)


def seal_for_store(value: object, what: str, parts: _Parts | None = None) -> Sealed:
    """Like `seal`, but bytes are in the store's format. To store a ref, pass it to `stored.inline` first."""
    sealed = seal(value, what, parts)
    return enclose(sealed) if isinstance(sealed, bytes) else sealed


async def unseal_stored(sealed: Sealed) -> Any:
    """The value that was given to `seal_for_store`."""
    return await unseal(as_pickle(sealed) if isinstance(sealed, bytes) else sealed)


def until_ready(ref: ObjectRef[Any]) -> Awaitable[None]:
    """Wait until a ref has its value or its error, and unpickle neither."""
    return ref._done()


def result_now(ref: ObjectRef[T]) -> T:
    """The value of a ref that is ready, or else raise its error. It never waits, so any event loop may call it."""
    return cast(T, value_of(ref._outcome))


def withhold_secrets(data: bytes, taken: list[Secret]) -> Withheld | None:
    """`data` without the credentials of this process's environment, or None if it holds none.

    They are added to `taken`. `restore_secrets` puts them back in a process that has them in its own environment, or
    that has passed them to `lend_secrets`.
    """
    withheld = secrets.withhold(data)
    if withheld:
        taken.extend(secrets.any_in(data))
    return withheld

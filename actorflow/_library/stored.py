"""Values in the form that the store keeps, which every later release can read."""

from __future__ import annotations

from typing import Any

from actorflow._format.stored import enclose
from actorflow._format.stored import wrap_plain as encode_plain
from actorflow._model.objects import Failure, ObjectRef
from actorflow.workflow._stored import await_values, decode, encode, stored_error, value_behind

__all__ = ["decode", "encode", "encode_error", "encode_plain", "inline"]


def encode_error(error: BaseException) -> bytes:
    """Like `encode`, for an error. It masks credentials, and stores a description of what cannot be pickled."""
    _, data = stored_error(Failure.of(error))
    return data


async def inline(sealed: ObjectRef[Any], what: str) -> bytes:
    """Turn a ref from `seal_for_store` into bytes that hold its value, and those of the refs within that."""
    await await_values([sealed])
    return value_behind(sealed, what, enclose)

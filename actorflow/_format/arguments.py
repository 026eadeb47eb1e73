"""The fingerprint of a call's arguments, and how a later call's arguments differ from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from actorflow._format.fingerprint import fingerprint


def fingerprint_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """What to store with a call. The first 16 bytes identify its arguments, and the rest is for `difference`."""
    return fingerprint([args, kwargs] if kwargs else args)


def difference(recorded: bytes, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str] = ()) -> str | None:
    """A phrase that says how these arguments differ from the recorded ones, or None if they are equal."""
    return None if recorded == fingerprint_arguments(args, kwargs) else "the arguments differ"

"""Which fields of a loaded instance were not stored with it, and so were given their defaults."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from contextlib import suppress

_by_id: dict[int, tuple[weakref.ref[object], Collection[str]]] = {}


def note(instance: object, names: Collection[str]) -> None:
    """Remember an instance's missing fields while it lives. Nothing is kept if it takes no weak reference."""
    key = id(instance)
    forget = _by_id.pop  # Bound now, since the module's globals may be gone when the callback runs.
    if names:
        with suppress(TypeError):
            _by_id[key] = weakref.ref(instance, lambda _: forget(key, None)), names


def fields(instance: object) -> Collection[str]:
    """The names that `note` was given for this instance."""
    _, names = _by_id.get(id(instance), (None, ()))
    return names

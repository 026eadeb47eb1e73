"""Which fields of a loaded instance were not stored with it, and so were given their defaults."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from contextlib import suppress

_by_id: dict[int, tuple[weakref.ref[object], Collection[str]]] = {}


def note(instance: object, names: Collection[str]) -> None:
    """Remember them while the instance lives. Nothing is kept for one that takes no weak reference."""
    key, forget = id(instance), _by_id.pop
    if names:
        with suppress(TypeError):
            _by_id[key] = weakref.ref(instance, lambda _: forget(key, None)), names


def fields(instance: object) -> Collection[str]:
    return _by_id.get(id(instance), (None, ()))[1]

"""An instance as the store keeps it: its attributes by name, and nothing of its class, which may then be edited."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from actorflow.workflow._stored import decode, encode

if TYPE_CHECKING:
    from actorflow._durable.classes import DurableClass


def _has_own(instance: object, method: str) -> bool:
    """What `dataclass` adds for slots goes by position, which would not outlive an edit."""
    return getattr(getattr(type(instance), method, None), "__module__", "dataclasses") != "dataclasses"


def save(instance: object, what: str) -> bytes:
    own = type(instance).__getstate__ is not object.__getstate__ and _has_own(instance, "__getstate__")
    return encode(instance.__getstate__() if own else object.__getstate__(instance), what)


def restore(cls: DurableClass[Any], key: str, saved: bytes | None) -> Any:
    """The constructor runs each time, so that attributes added to the class since get their first values."""
    instance = cls.__wrapped__(**{"key": key} if cls._takes_key else {})
    if saved is None or (state := decode(saved)) is None:
        return instance
    if _has_own(instance, "__setstate__"):
        first = dict(getattr(instance, "__dict__", {}))
        instance.__setstate__(state)
        for name, value in first.items():
            vars(instance).setdefault(name, value)
        return instance
    for attributes in filter(None, state if isinstance(state, tuple) else [state]):
        for name, value in attributes.items():
            with suppress(AttributeError):  # Its slot was removed, or it is now a property.
                object.__setattr__(instance, name, value)
    return instance

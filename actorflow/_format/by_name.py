"""Deciding whether a class is pickled by its name, for the reader to import, or must be copied by value."""

from __future__ import annotations

from collections.abc import Sequence
from types import NoneType
from typing import Any, get_args

import cloudpickle

from actorflow._format.naming import find


def is_importable(module: str) -> bool:
    """Whether a reader is expected to import this module, and not to be sent its code."""
    return module != "__main__" and module.partition(".")[0] not in cloudpickle.list_registry_pickle_by_value()


def generic_parts(cls: type) -> tuple[type, tuple[Any, ...]] | None:
    """The class and the parameters of a pydantic model such as `Page[Item]`, which cannot be imported whole."""
    generic = vars(cls).get("__pydantic_generic_metadata__")
    return (generic["origin"], generic["args"]) if generic and generic["origin"] else None


def has_copies(types: Sequence[Any]) -> bool:
    """Whether a class that is copied by value is among these types, or within them."""
    return any(
        not goes_by_name(item)
        if isinstance(item, type)
        else has_copies(item if isinstance(item, tuple | list) else get_args(item))
        for item in types
    )


def goes_by_name(cls: type) -> bool:
    """Whether a reader can import this class, and any type parameters that it has."""
    if parts := generic_parts(cls):
        return not has_copies(parts)
    return cls is NoneType or (is_importable(cls.__module__) and find(cls.__module__, cls.__qualname__) is cls)

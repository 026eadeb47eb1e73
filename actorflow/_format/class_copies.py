"""Keeping what cloudpickle loses of a class that it copies by value, so that the copy behaves as the class does."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

Fill = Callable[[type, Any], object]
_MISSING_TYPE = getattr(dataclasses, "_MISSING_TYPE", None)
_OF_EVERY_MEMBER = ("_name_", "_value_", "_sort_order_", "_inverted_", "__objclass__")


def whole_enum(cls: enum.EnumType, arguments: tuple[Any, ...], fill: Fill, state: Any) -> tuple[Any, Fill, Any]:
    """cloudpickle's recipe for an enum, with its aliases, its flags of several bits and its members' attributes."""
    members: dict[str, Any] = dict(cls.__members__)
    values = {name: member._value_ for name, member in members.items()}
    attributes = {
        name: {key: item for key, item in vars(member).items() if key not in _OF_EVERY_MEMBER}
        for name, member in members.items()
    }
    namespace = {name: item for name, item in state[0].items() if name not in members}
    return (*arguments[:3], values, *arguments[4:]), fill_enum, (fill, (namespace, *state[1:]), attributes)


def fill_enum(cls: Any, state: tuple[Fill, Any, dict[str, dict[str, Any]]]) -> None:
    """Fill the empty copy of an enum with the state that `whole_enum` gave."""
    fill, of_class, attributes = state
    fill(cls, of_class)
    for name, of_member in attributes.items():
        vars(cls[name]).update(of_member)


def restore_sentinels(cls: type) -> None:
    """Give a copied dataclass's fields the real `MISSING`. Its copy would be taken for a default."""
    for field in vars(cls).get("__dataclass_fields__", {}).values():
        for name in ("default", "default_factory", "kw_only"):
            if type(getattr(field, name, None)) is _MISSING_TYPE:
                setattr(field, name, dataclasses.MISSING)

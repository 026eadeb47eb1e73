"""The named fields of users' classes: dataclasses, pydantic models, attrs classes and named tuples."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

_NONE: Any = dataclasses.MISSING
_EMPTY = (list, dict, set, frozenset, tuple, bytearray, str, bytes, collections.OrderedDict, collections.deque)


class Field(NamedTuple):
    """A field's name, and how to make its default if that is the same each time."""

    name: str
    make_default: Callable[[], Any] | None = None

    @property
    def has_default(self) -> bool:
        """Whether its default is a constant or an empty container. Any other factory could give a new value."""
        return self.make_default is not None

    def default(self) -> Any:
        if self.make_default is None:
            raise LookupError(f"the field {self.name} has no constant default")
        return self.make_default()


_known: weakref.WeakKeyDictionary[type, tuple[Field, ...] | None] = weakref.WeakKeyDictionary()


def fields_of(cls: type) -> tuple[Field, ...] | None:
    """The fields in the order of their definition, or None for any other kind of class."""
    try:
        return _known[cls]
    except KeyError:
        fields = _known[cls] = _read(cls)
        return fields
    except TypeError:  # Its metaclass makes it unhashable.
        return _read(cls)


def private_fields_of(cls: Any) -> list[Field]:
    """The private attributes of a pydantic model that start with a value. Any other class has none."""
    fields = []
    for name, attribute in getattr(cls, "__private_attributes__", {}).items():
        if attribute.default_factory:
            fields.append(_field(name, _NONE, attribute.default_factory))
        elif type(attribute.default).__name__ != "PydanticUndefinedType":
            fields.append(_field(name, attribute.default, _NONE, copied=True))
    return fields


def _read(cls: Any) -> tuple[Field, ...] | None:
    of_pydantic = getattr(cls, "__pydantic_fields__", None)
    if dataclasses.is_dataclass(cls):
        # In a pydantic dataclass, what `dataclasses` takes for the default may be a `pydantic.Field(...)`.
        return tuple(
            _pydantic_field(cls, field.name)
            if field.name in (of_pydantic or ())
            else _field(field.name, field.default, field.default_factory)
            for field in dataclasses.fields(cls)
        )
    if isinstance(of_pydantic, dict):
        return tuple(_pydantic_field(cls, name) for name in of_pydantic)
    if (attributes := getattr(cls, "__attrs_attrs__", None)) is not None:
        return tuple(_attrs_field(attribute) for attribute in attributes)
    if issubclass(cls, tuple) and isinstance(names := getattr(cls, "_fields", None), tuple):
        defaults = getattr(cls, "_field_defaults", {})
        return tuple(_field(name, defaults.get(name, _NONE), _NONE) for name in names)
    return None


def _field(name: str, constant: Any, factory: Any, *, copied: bool = False) -> Field:
    """A field with the `constant` or the `factory` as its default. Either may be `_NONE`."""
    if constant is _NONE:
        factory = getattr(factory, "__origin__", factory)  # As in `default_factory=list[str]`.
        return Field(name, factory if any(factory is kind for kind in _EMPTY) else None)
    return Field(name, functools.partial(copy.deepcopy, constant) if copied else lambda: constant)


def _pydantic_field(cls: Any, name: str) -> Field:
    info = cls.__pydantic_fields__[name]
    if info.is_required() or info.default_factory is not None:
        return _field(name, _NONE, info.default_factory)
    return _field(name, info.default, _NONE, copied=type(info.default).__hash__ is None)  # As pydantic does.


def _attrs_field(attribute: Any) -> Field:
    default, kind = attribute.default, type(attribute.default)
    if kind.__module__ != "attr._make":
        return _field(attribute.name, default, _NONE)
    is_plain_factory = kind.__name__ == "Factory" and not default.takes_self  # The other case is `NOTHING`.
    return _field(attribute.name, _NONE, default.factory if is_plain_factory else _NONE)

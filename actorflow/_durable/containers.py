"""What an instance holds outside its attributes, because its class is built on a type that is written in C."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple


class Contents(NamedTuple):
    """Reads and replaces a container's items, bypassing a subclass's methods, which may convert or refuse them."""

    read: Callable[[Any], Any]
    replace: Callable[[Any, Any], object]


def _of_mapping(base: Any) -> Contents:
    def replace(instance: Any, items: Any) -> None:
        base.clear(instance)
        for key, value in items:
            base.__setitem__(instance, key, value)

    return Contents(lambda instance: list(base.items(instance)), replace)


def _of_collection(base: Any) -> Contents:
    return Contents(lambda instance: list(base.__iter__(instance)), base.__init__)


# What an instance is rebuilt from, by the built-in type that holds it. A subclass comes before its base.
_CONTAINERS: dict[type, Contents] = {
    OrderedDict: _of_mapping(OrderedDict),
    dict: _of_mapping(dict),
    list: _of_collection(list),
    set: _of_collection(set),
    deque: Contents(
        lambda instance: (list(deque.__iter__(instance)), instance.maxlen),
        lambda instance, held: deque.__init__(instance, *held),
    ),
    bytearray: Contents(lambda instance: bytes(memoryview(instance)), bytearray.__init__),
}
_UNDERSTOOD = {*_CONTAINERS, defaultdict, SimpleNamespace, object}


def has_own(cls: type, method: str) -> bool:
    """Whether the class's author wrote this method. What `dataclass` adds goes by position, so edits break it."""
    return getattr(getattr(cls, method, None), "__module__", None) not in (None, "dataclasses")


def contents_of(cls: type) -> Contents | None:
    """How to store the items of a class's instances, if they have any. Refuses a class that would lose its state."""
    for base in cls.__mro__:
        if base not in _UNDERSTOOD and isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            own = cls.__mro__[: cls.__mro__.index(base)]
            if not all(any(name in vars(each) for each in own) for name in ("__getstate__", "__setstate__")):
                raise TypeError(
                    f"{cls.__name__} cannot be durable: it is built on {base.__name__}, whose state is not in "
                    "attributes. Keep that value in an attribute, or define __getstate__ and __setstate__"
                )
    return next((contents for base, contents in _CONTAINERS.items() if issubclass(cls, base)), None)

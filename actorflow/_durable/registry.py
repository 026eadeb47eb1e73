"""The durable classes that this process defines, and what the rest of the package needs of one."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from actorflow._format.naming import Address
from actorflow._model.specs import CallSpec


class ActorType(Protocol):
    """What `DurableClass` provides. The names are private, because its public ones are those of the user's class."""

    name: str  # Its instances' state is stored under this.
    __wrapped__: Any  # The user's class.
    _address: Address
    _takes_key: bool  # Whether the constructor has a `key` parameter.

    def _spec_of(self, method: str) -> CallSpec:
        """The spec that all calls of a method share."""

    @staticmethod
    def _restored(method: str | None = None) -> Any:
        """The function that a stored state calls to get the actor itself, or one of its methods."""


# By the name under which their state is stored.
defined: weakref.WeakValueDictionary[str, ActorType] = weakref.WeakValueDictionary()

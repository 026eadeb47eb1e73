"""Names for use inside and around actors."""

from actorflow._api.classes import ActorClass
from actorflow._api.core import exit_actor
from actorflow._api.handles import ActorHandle, ActorMethod, typed

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "typed"]

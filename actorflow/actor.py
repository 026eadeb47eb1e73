"""Names for use inside and around actors."""

from actorflow._core.api import exit_actor
from actorflow._core.classes import ActorClass
from actorflow._core.handles import ActorHandle, ActorMethod, typed

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "typed"]

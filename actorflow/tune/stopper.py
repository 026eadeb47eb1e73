"""The path from which Ray programs import `Stopper`."""

from actorflow.tune._hooks import Stopper

__all__ = ["Stopper"]

"""Where the calling code runs."""

from actorflow._api.context import RuntimeContext, get_runtime_context

__all__ = ["RuntimeContext", "get_runtime_context"]

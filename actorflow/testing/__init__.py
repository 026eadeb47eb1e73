"""A pytest plugin: a node on a temporary store, a clock that jumps, stubs for steps, and a proof of replay."""

from __future__ import annotations

from actorflow.testing._node import TestNode, crash_at_every_step

__all__ = ["TestNode", "crash_at_every_step"]
pytest_plugins = ["actorflow.testing._fixtures"]

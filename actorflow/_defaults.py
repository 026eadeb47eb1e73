"""How a call that needs a node, in a process that has none, gets one.

Only the package itself knows what a default node is made of, so it fills this in. This module imports nothing.
"""

from collections.abc import Callable


def _not_set() -> object:
    raise RuntimeError("actorflow is still being imported")


start_node: Callable[[], object] = _not_set

"""Where a detached manager's process begins.

A script's first run waits for the manager and then for its node. So the node's process is started before anything
slow is imported, and the two import side by side.
"""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress

from actorflow._manager.blank_node import WITH_NODE, BlankNode
from actorflow._system.interpreters import LAUNCH


def main() -> None:
    if os.fork():  # So that it is nobody's child.
        os._exit(0)
    os.setsid()
    answer, *options = sys.argv[1:]
    os.set_inheritable(int(answer), False)
    first_node = None
    if WITH_NODE in options:
        with suppress(OSError):
            first_node = BlankNode.like_this_process({k: v for k, v in os.environ.items() if k != LAUNCH})
    gc.disable()
    from actorflow._manager.serving import run_detached

    gc.freeze()
    gc.enable()
    run_detached(int(answer), first_node)

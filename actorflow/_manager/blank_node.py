"""A node's process that has been started, and is importing, but has not been told what it is for."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping, Sequence

from actorflow._system.interpreters import search_path, start_python

WITH_NODE = "with-node"  # The argument that has a new manager start one at once.


class BlankNode:
    """It waits for a `NodeLaunch` on `socket`, and exits if that closes. Raises `OSError` if it cannot be started."""

    def __init__(self, python: str, path: Sequence[str], folder: str, environment: Mapping[str, str]) -> None:
        self._started_with = python, search_path(path), folder, dict(environment)
        self.socket, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = start_python(
                    "actorflow._managed_node",
                    [str(theirs.fileno())],
                    python=python,
                    path=path,
                    cwd=folder,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                )
            except OSError:
                self.socket.close()
                raise

    @classmethod
    def like_this_process(cls, environment: Mapping[str, str]) -> BlankNode:
        return cls(sys.executable, sys.path, os.getcwd(), environment)

    def suits(self, python: str, path: Sequence[str], folder: str, environment: Mapping[str, str]) -> bool:
        return self._started_with == (python, search_path(path), folder, dict(environment))

    def discard(self) -> None:
        self.socket.close()
        self.process.kill()
        self.process.wait()

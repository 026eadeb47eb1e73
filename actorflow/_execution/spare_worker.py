"""A new node's first worker, which is forked from it, so that a script's first step waits for no new interpreter.

That is safe only at the node's very start, before it has a thread or has imported any of the user's code.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from actorflow._execution import worker_main
from actorflow._system import janitor

_MOST_DESCRIPTORS = 8


class SpareWorker:
    """A forked process that waits to be made a worker, and exits if its node ends first. It is a `janitor.Child`.

    `private` is a socket of the node's that it must not keep open.
    """

    returncode: int | None = None

    def __init__(self, private: socket.socket) -> None:
        janitor.raise_file_limit()
        self._socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            private.close()
            self._socket.close()
            _become_worker(theirs)
            sys.exit()
        theirs.close()
        janitor.private(self._socket)

    def start(self, variables: Mapping[str, str], descriptors: Sequence[int], stdout: int, stderr: int) -> bool:
        """Give it what a new worker would be started with. False if it has died meanwhile."""
        with self._socket, suppress(OSError):
            socket.send_fds(self._socket, [b"\0"], [stdout, stderr, *descriptors])
            self._socket.sendall(pickle.dumps((variables, [*map(os.path.abspath, sys.path)], os.getcwd())))
            return True
        self.wait()
        return False

    def wait(self) -> int:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def send_signal(self, number: int, /) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _become_worker(node: socket.socket) -> None:
    os.setsid()
    with node, node.makefile("rb") as stream:
        _, descriptors, *_ = socket.recv_fds(node, 1, _MOST_DESCRIPTORS)
        if not (settings := stream.read()):
            os._exit(0)
    variables, sys.path[:], folder = pickle.loads(settings)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    stdout, stderr, *inherited = descriptors
    for pipe, standard in (stdout, 1), (stderr, 2):
        os.dup2(pipe, standard)
        os.close(pipe)
    worker_main.serve(*inherited)

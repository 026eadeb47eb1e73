"""Starting a manager as a detached process."""

from __future__ import annotations

import os
import pickle
from contextlib import ExitStack

from actorflow._manager.blank_node import WITH_NODE
from actorflow._manager.protocol import ManagerSettings
from actorflow._store import location
from actorflow._system import janitor
from actorflow._system.interpreters import start_python
from actorflow.exceptions import NodeDiedError, StoreError


class StartingManager:
    """A manager's process that has just been started. `with_node` starts one for a node like this process too."""

    def __init__(self, settings: ManagerSettings, with_node: bool = False) -> None:
        self._log = location.manager_log(settings.storage)
        reading, writing = os.pipe()
        with ExitStack() as on_error, open(writing, "wb"):
            self._pipe = on_error.enter_context(open(reading, "rb"))
            with open(self._log, "ab") as log:
                self._log_start = log.tell()
                self._process = start_python(
                    "actorflow._manager.main",
                    [str(writing), *[WITH_NODE] * with_node],
                    env=os.environ | janitor.launch_variables(settings),
                    pass_fds=[writing],
                    stdout=log.fileno(),
                    stderr=log.fileno(),
                )
            on_error.pop_all()

    def wait(self) -> str:
        """Block until it serves. Gives its id, or "" if another manager has just been started."""
        with self._pipe:
            self._process.wait()  # It forks, and this is the parent.
            said = self._pipe.read()
        answer: str | Exception | None = pickle.loads(said) if said else None
        if isinstance(answer, str):
            return answer
        if isinstance(answer, StoreError):
            raise answer
        details = str(answer or self._log.read_bytes()[self._log_start :][-2000:].decode(errors="replace"))
        raise NodeDiedError(f"the manager could not start: {details.strip()} (its log is {self._log})")

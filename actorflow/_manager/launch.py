"""Starting a manager as a detached process."""

from __future__ import annotations

import os
import pickle

from actorflow._manager.protocol import ManagerSettings
from actorflow._store import location
from actorflow._system import janitor
from actorflow.exceptions import NodeDiedError, StoreError


def start_manager(settings: ManagerSettings) -> str:
    """Start a manager and wait until it serves. Gives its id, or "" if another has just been started."""
    path = location.manager_log(settings.storage)
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb"), open(path, "ab") as log:
            start = log.tell()
            process = janitor.start_python(
                "actorflow._manager.main",
                [str(writing)],
                env=os.environ | janitor.launch_variables(settings),
                pass_fds=[writing],
                stdout=log,
                stderr=log,
            )
        process.wait()  # It forks, so that the manager is nobody's child.
        said = pipe.read()
    answer: str | Exception | None = pickle.loads(said) if said else None
    if isinstance(answer, str):
        return answer
    if isinstance(answer, StoreError):
        raise answer
    details = str(answer or path.read_bytes()[start:][-2000:].decode(errors="replace"))
    raise NodeDiedError(f"the manager could not start: {details.strip()} (its log is {path})")

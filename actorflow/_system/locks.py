"""Locks on files, which the kernel lets go of when their process ends, however it ends."""

from __future__ import annotations

import fcntl
import os
from typing import BinaryIO

from actorflow._system.janitor import private


def try_lock(path: str | os.PathLike[str]) -> BinaryIO | None:
    """Lock a file for as long as what is returned stays open. None if it is held."""
    file = private(open(path, "ab+", buffering=0))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file

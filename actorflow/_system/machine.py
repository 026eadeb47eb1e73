"""What this machine has to hand out."""

from __future__ import annotations

import fcntl
import glob
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from actorflow._system.janitor import private
from actorflow._system.paths import user_folder


def count_cpus() -> int:
    """Honours CPU affinity and container quotas, which `os.cpu_count` does not."""
    from loky import cpu_count

    return int(cpu_count())


def find_gpus(count: float | None) -> list[str]:
    """The ids of the GPUs to hand out. A `count` is believed, since the user may know of devices that we cannot see."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(len(glob.glob("/dev/nvidia[0-9]*")) if count is None else int(count))]
    names = [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles")]
    if count is not None and count > len(names):
        raise ValueError(f"num_gpus is {count:g}, but CUDA_VISIBLE_DEVICES={visible!r} shows only {len(names)}")
    return names if count is None else names[: int(count)]


def count_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def try_lock(path: str) -> BinaryIO | None:
    """Lock a file for as long as what is returned stays open, which ends with the process. None if it is held."""
    file = private(open(path, "ab+", buffering=0))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class FileClaims:
    """Keeps two nodes from handing out the same thing: a GPU of the machine, or a resource of their one manager."""

    def __init__(self, manager: str | None) -> None:
        self._manager = manager
        self._held: dict[str, BinaryIO] = {}

    def take(self, name: str) -> bool:
        folder = "gpus" if name.startswith("GPU-") else self._manager
        if folder and name not in self._held:
            file = try_lock(os.path.join(user_folder(folder), hashlib.sha256(name.encode()).hexdigest()[:16]))
            if file is None:
                return False
            self._held[name] = file
        return True

    def drop(self, name: str) -> None:
        if file := self._held.pop(name, None):
            file.close()

    def close(self) -> None:
        for name in list(self._held):
            self.drop(name)

"""Refusing to make a SQLite store on a network file system."""

from __future__ import annotations

import re
from pathlib import Path

from actorflow.exceptions import StoreError

_MOUNT_TABLE = "/proc/self/mounts"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afpfs", "fuse.sshfs", "lustre", "glusterfs", "fuse.glusterfs", "ceph")


def _file_systems() -> dict[str, str]:
    """The type of file system at each mount point. Of two at one point, the later hides the earlier."""
    try:
        with open(_MOUNT_TABLE, errors="surrogateescape") as table:
            lines = table.readlines()
    except OSError:
        import psutil  # Only where there is no such table, since importing it takes longer than making a store.

        return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    found = {}
    for line in lines:
        _device, point, kind, *_ = line.split(" ")
        if "\\" in point:  # A space is written as \040.
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        found[point] = kind
    return found


def refuse_network_folder(folder: Path) -> None:
    kinds = _file_systems()
    kind = next((kinds[str(path)] for path in (folder, *folder.parents) if str(path) in kinds), "")
    if kind.startswith(_NETWORK_FILE_SYSTEMS):
        raise StoreError(
            f"{folder} is on a network file system ({kind}), where SQLite can lose data. "
            "Use a local folder, or a PostgreSQL URL to share a store between machines"
        )

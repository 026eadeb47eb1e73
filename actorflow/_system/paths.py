"""Paths that users type, and the folder where a user's processes find one another."""

from __future__ import annotations

import os
import re

_UNEXPANDED = re.compile(r"\$[{(]?[A-Za-z_]\w*[})]?|%[A-Za-z_]\w{2,}%|^~[^/]*")


def new_path(name: str, value: str | os.PathLike[str]) -> str:
    """The absolute path of something that may have to be made.

    Refuses a variable in it, which a shell would have replaced but a unit file or a Python string does not.
    """
    path = os.path.expanduser(value)
    if (found := _UNEXPANDED.search(path)) and not (os.path.isabs(path) and os.path.exists(path)):
        raise ValueError(f"{name} holds {found[0]}, which nothing has expanded; write the path out in full")
    return os.path.abspath(path)


def user_folder(*parts: str) -> str:
    """A folder that this user alone can enter, at a short path that is the same for all their processes."""
    root = f"/tmp/actorflow-{os.getuid()}"
    os.makedirs(root, 0o700, exist_ok=True)
    status = os.lstat(root)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} must be a folder that belongs to you and is closed to others")
    os.makedirs(path := os.path.join(root, *parts), exist_ok=True)
    return path

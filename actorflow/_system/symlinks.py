"""The symlinks through which a program was started, which a deploy may later point at another release."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from actorflow._format.releases import current_links


class Symlink(NamedTuple):
    path: str
    target: str

    def now(self) -> Symlink:
        """As it points now. One that is missing, as in the middle of a deploy, keeps its target."""
        return Symlink(self.path, os.path.realpath(self.path)) if os.path.isdir(self.path) else self


def _symlinks_along(paths: Iterable[str]) -> set[Path]:
    folders = {folder for path in paths for folder in (Path(path), *Path(path).parents)}
    links = (folder for folder in folders if os.path.islink(folder) and os.path.isdir(folder))
    return {Path(os.path.realpath(link.parent), link.name) for link in links}


def _working_directory_symlinks() -> set[Path]:
    """The system gives only the real folder. A shell leaves the path that was typed in `$PWD`; systemd does not."""
    with suppress(OSError):
        if os.path.isabs(typed := os.environ.get("PWD", "")) and os.path.samefile(typed, os.curdir):
            return _symlinks_along([typed])
    with suppress(OSError):
        here = Path.cwd()
        return {link for link in current_links(str(here)) if here.is_relative_to(os.path.realpath(link))}
    return set()


def find() -> tuple[Symlink, ...]:
    """Those that led to this process's working directory, script, interpreter and `sys.path`."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    paths = [script, sys.executable, *(entry for entry in sys.path if isinstance(entry, str))]
    if os.path.islink(script):
        paths.append(os.path.join(os.path.dirname(script), os.readlink(script)))
    links = _working_directory_symlinks() | _symlinks_along(filter(os.path.isabs, paths))
    return tuple(sorted(Symlink(str(link), os.path.realpath(link)) for link in links))


def rebase(path: str, folders: dict[str, str]) -> str:
    """Replace the deepest of these folders that `path` lies in."""
    for old in sorted(folders, key=len, reverse=True):
        if path == old or path.startswith(old + os.sep):
            return folders[old] + path.removeprefix(old)
    return path

"""Recognising a release behind a `current` symlink, so that its scripts keep their names from one to the next."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

_LINK, _RELEASES = "current", "releases"


def current_links(*paths: str) -> list[Path]:
    """The symlinks named `current` in the folders above these paths, nearest first."""
    candidates = (folder / _LINK for path in paths for folder in Path(path).parents)
    return [Path(os.path.realpath(link.parent), _LINK) for link in candidates if os.path.islink(link)]


class Layout(NamedTuple):
    """Where a folder in a release lies among the others."""

    shared: Path  # The folder that outlasts the releases.
    counterparts: list[Path]  # In each release, the same folder and those above it.


def layout_around(folder: Path) -> Layout | None:
    """Where a folder lies among releases. None unless it is in a release beside others."""
    for link in current_links(str(folder / _LINK)):
        releases = Path(os.path.realpath(link)).parent
        if releases.name == _RELEASES and releases in folder.parents:
            inner = Path(*folder.relative_to(releases).parts[1:])
            return Layout(link.parent, [one / path for one in releases.glob("*") for path in (inner, *inner.parents)])
    return None


def script_path(path: str) -> str:
    """One path for a script however it was reached: its real one, or through `current` if it is in a release.

    The release is what that link points to or, if that is in a folder named `releases`, any folder beside it.
    """
    real = Path(os.path.realpath(path))
    for link in current_links(str(real), path, os.environ.get("PWD", "")):
        target = Path(os.path.realpath(link))
        for release in real.parents:
            if release == target or (release.parent == target.parent and target.parent.name == _RELEASES):
                return str(link / real.relative_to(release))
    return str(real)

"""Starting a Python process of ours. This imports little, so that a new manager can start its first node at once."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

LAUNCH = "ACTORFLOW_LAUNCH"  # The variable that carries a new process's settings.
# It leaves no name in `__main__`, where one would be taken for a notebook's function of that name.
# Imports make no garbage, so the collector is kept from looking through what they load, then and later.
_BOOT = (
    "exec('import gc, sys, json; gc.disable(); sys.path[:] = json.loads(sys.argv.pop()); from {module} import main; "
    "gc.freeze(); gc.enable(); main()', dict())"
)


def search_path(path: Sequence[str]) -> list[str]:
    """The `sys.path` of a new process: these folders, and the one that holds this package."""
    entries = [os.path.abspath(entry) for entry in path]
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return entries if ours in entries else [*entries, ours]


def start_python(
    module: str,
    arguments: Sequence[str],
    *,
    python: str = "",
    path: Sequence[str] = (),
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    stdout: int | None = None,
    stderr: int | None = None,
) -> subprocess.Popen[bytes]:
    """Run `module.main()` in a fresh interpreter, in a session of its own so that Ctrl-C does not reach it."""
    boot = _BOOT.format(module=module)
    return subprocess.Popen(
        [python or sys.executable, "-P", "-c", boot, *arguments, json.dumps(search_path(path or sys.path))],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        cwd=cwd,
        env=env,
        pass_fds=pass_fds,
        start_new_session=True,
    )

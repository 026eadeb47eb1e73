"""A throw-away PostgreSQL server with default settings, reached over a unix socket."""

import contextlib
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path


def find_programs():
    """The folder of the server's programs, or None. Debian keeps them off the PATH."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in installed), key=lambda folder: float(folder.parent.name), default=None)


@contextlib.contextmanager
def server(log):
    """Yields the URL of an empty database."""
    programs = find_programs()
    # /var/tmp is on a disk, where /tmp may be in memory, and an unprivileged user can reach it.
    with tempfile.TemporaryDirectory(prefix="bench-postgres-", dir="/var/tmp") as folder:
        identity = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

        def run(program, *arguments):
            command = [programs / program, "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True, **identity)

        run("initdb", "--username=bench", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=server.log", f"--options=-k {folder} -c listen_addresses=''")
        try:
            yield f"postgresql://bench@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--silent", "--wait", "--mode=immediate")

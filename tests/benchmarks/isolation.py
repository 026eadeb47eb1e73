"""Keeps the peers from calling out. Our own side runs under the same conditions."""

import contextlib
import functools
import os
import subprocess
import tempfile
from pathlib import Path

WITH_LOOPBACK = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@functools.cache
def namespace_prefix():
    """What to put before a command to give it a network of only loopback; empty where the machine allows none."""
    for unshare in (("unshare", "--net"), ("unshare", "--map-root-user", "--net")):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*unshare, *WITH_LOOPBACK, "true"], check=True, capture_output=True)
            return (*unshare, *WITH_LOOPBACK)
    return ()


@contextlib.contextmanager
def quiet_environment():
    """Environment variables, with a throw-away home folder, under which no peer reports or probes."""
    # Ray makes its sockets under this folder, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without a cluster file Ray probes cloud metadata addresses, even when it sends no usage reports.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # A user's own settings could point a library at a real cluster or database.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "DBOS", "ACTORFLOW_"))
        }
        yield inherited | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Single-machine mode: otherwise Ray learns its own address by connecting to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

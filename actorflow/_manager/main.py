"""The manager's process. It imports no user code, and outlives the scripts that use it."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from actorflow._manager.contexts import Context, launched_with
from actorflow._model.settings import Settings
from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._system.machine import try_lock
from actorflow.exceptions import ActorflowError

IDLE_LIFE = 30.0
GRACE = 10.0
LOG_LIMIT = 10 << 20
log = logging.getLogger("actorflow")


async def manage(settings: Settings, app: str | None, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT or, for one that a script started, until it has been idle for a while."""
    from actorflow._cluster.links import Links
    from actorflow._manager.client import log_path
    from actorflow._manager.membership import Membership
    from actorflow._manager.pruning import keep_pruning
    from actorflow._manager.supervisor import Homes
    from actorflow._model import runtime
    from actorflow._transport.tls import Listener

    node, stop = LocalNode(settings), asyncio.Event()
    runtime.active = node
    for number in (signal.SIGTERM, signal.SIGINT):
        node.loop.add_signal_handler(number, stop.set)
    try:
        member, links, routes = node.part(Membership), node.part(Links), node.part(Homes)
        store = await member.access.open()
        await links.listen()
        await member.describe(app=app)
        if settings.address:
            await member.describe(address=node.part(Listener).address)
        await member.join()
        routes.start()
        if settings.retention is not None:
            node.spawn(keep_pruning(node, settings.retention))
        if app:
            context = Context.here(settings)._replace(app=app)
            await routes.ready_node(await routes.home_for(context._replace(path=(os.getcwd(), *context.path))))
        on_ready(node.node_id)
        busy_at = time.monotonic()
        while not stop.is_set() and time.monotonic() - busy_at < IDLE_LIFE:
            if settings.role == "server" or routes.homes or links.connections:
                busy_at = time.monotonic()
            if store.database.is_gone():
                return log.warning("the store has been removed, so its manager is leaving")
            _cap(log_path(settings.storage))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1)
    finally:
        await node.stop(GRACE)
    return None


def _cap(path: os.PathLike[str]) -> None:
    """Many processes append to the log, so it is emptied in place, with one copy kept."""
    with suppress(OSError):
        if os.path.getsize(path) > LOG_LIMIT:
            with suppress(OSError):
                shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.propagate = False


def run(settings: Settings, app: str | None, on_ready: Callable[[str], None]) -> None:
    import uvloop

    log_to_stderr()
    uvloop.run(manage(settings, app, on_ready))


def main() -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    settings, app = launched_with()
    with open(int(sys.argv[1]), "w") as answer:
        os.set_inheritable(answer.fileno(), False)

        def on_ready(node_id: str) -> None:
            with suppress(BrokenPipeError), answer:  # Whoever started it may have been killed meanwhile.
                answer.write(f"ready {node_id}")

        if settings.role == "manager":
            os.chdir("/")
            # Of the managers that scripts start at one moment, one gets this lock and the others leave.
            if not (lock := try_lock(str(location.side_folder(settings.storage) / "manager.lock"))):  # noqa: F841
                return on_ready("")
        try:
            return run(settings, app, on_ready)
        except ActorflowError as error:
            if not answer.closed:
                answer.write(str(error))
            raise

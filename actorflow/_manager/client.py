"""Finding a manager for this process's work, or starting one."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from actorflow._cluster.links import Connection, Links
from actorflow._manager.contexts import Context, launch_variables
from actorflow._model.calls import Call
from actorflow._model.settings import NodeKind, Settings
from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.queries import nodes
from actorflow._store.records import NodeRow
from actorflow._system import janitor
from actorflow.exceptions import NodeDiedError

MANAGERS = ("server", "manager")  # In order of preference.
_START_LIMIT = 60.0


class Attachment(NamedTuple):
    route: str
    node_id: str | None  # The node that serves it, if the caller asked to wait for one.


def log_path(url: str) -> Path:
    return location.side_folder(url) / "manager.log"


def managers_here(live: list[NodeRow]) -> list[NodeRow]:
    here = [node for node in live if node.role in MANAGERS and node.host == socket.gethostname()]
    return sorted(here, key=lambda node: MANAGERS.index(node.role))


def start_manager(settings: Settings, app: str | None = None) -> str:
    """Start a detached manager and wait until it serves. Gives its id, or "" if another has just been started."""
    reading, writing = os.pipe()
    path = log_path(settings.storage)
    with open(reading, "rb") as answer:
        with open(path, "ab") as log, open(writing, "wb"):
            start = log.tell()
            process = janitor.start_python(
                "actorflow._manager.main",
                [str(writing)],
                env=os.environ | launch_variables(settings, app),
                pass_fds=[writing],
                stdout=log,
                stderr=log,
            )
        process.wait()  # It forks, so that the manager is nobody's child.
        said = answer.read().decode()
    if said.startswith("ready "):
        return said.removeprefix("ready ")
    details = said or path.read_bytes()[start:][-2000:].decode(errors="replace")
    raise NodeDiedError(f"the manager could not start: {details.strip()} (its log is {path})")


async def _attach(node: LocalNode, request: Call, context: Context, wait: bool) -> tuple[str, str | None]:
    from actorflow._manager.supervisor import Homes

    client = request.caller
    assert isinstance(client, Connection)
    return await node.part(Homes).attach(client, context.received(client.local), wait)


class Launcher:
    def __init__(self, node: LocalNode) -> None:
        self.node, self.access, self.links = node, node.storage, node.part(Links)
        self._manager: Connection | None = None
        self._finding = asyncio.Lock()

    async def attach(self, context: Context, wait: bool = False) -> Attachment:
        """A home for runs in this context. The manager keeps it while this process lives or it has work."""
        deadline = time.monotonic() + _START_LIMIT
        while True:
            manager = await self._find(deadline)
            try:
                async with asyncio.timeout(_START_LIMIT):
                    return Attachment(*await manager.ask(_attach, context.sent(manager.local), wait))
            except TimeoutError:
                raise self._no_answer() from None
            except NodeDiedError:
                if not manager.link.closed or time.monotonic() > deadline or "runs actorflow" in manager._why:
                    raise
                await asyncio.sleep(0.05)  # It was just leaving.

    def _no_answer(self) -> Exception:
        return NodeDiedError(f"no manager answers; see {log_path(self.access.url)}, or run `actorflow stop`")

    def is_connected(self) -> bool:
        return self._manager is not None and not self._manager.link.closed

    async def _find(self, deadline: float) -> Connection:
        async with self._finding:
            store = await self.access.open()
            while not (self._manager and self.is_connected()):
                candidates = managers_here(live := (await store.read(nodes.list_nodes))[0])
                if self.node.settings.joined:  # The cluster's nodes, even if none is on this machine.
                    candidates[:0] = [row for row in (*candidates, *live) if row.role == "server"]
                for candidate in candidates:
                    with suppress(NodeDiedError):
                        self._manager = await self.links.to(candidate.id, candidate)
                        break
                else:
                    if time.monotonic() > deadline:
                        raise self._no_answer()
                    own = self.node.settings
                    settings = Settings(
                        own.job, NodeKind.STANDALONE, num_cpus=own.num_cpus, storage=own.storage, role="manager"
                    )
                    if not await asyncio.to_thread(start_manager, dataclasses.replace(settings, temp_dir=own.temp_dir)):
                        await asyncio.sleep(0.1)
            return self._manager

    async def stop(self, grace: float) -> None:
        """The link closes with the others."""

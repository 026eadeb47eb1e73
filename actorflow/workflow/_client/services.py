"""What a client has on its event loop: a connection to the store, and the operations on that."""

from __future__ import annotations

from actorflow._manager.contexts import Context
from actorflow._store.connection import StoreConnection
from actorflow._store.driver.store import Store
from actorflow._store.queries import nodes
from actorflow._store.queries.moves import Destination
from actorflow._store.records import APP_ROUTE, RunRow
from actorflow._system.tasks import TaskSupervisor
from actorflow.exceptions import StoreError, WorkflowConflictError
from actorflow.workflow._client.starting import NamedStarter
from actorflow.workflow._runs.host import Manager, details_of, warn_of_edits
from actorflow.workflow._runs.stored_runs import StoredRuns

STORE_TIMEOUT = 60.0


class Services:
    """A client's `Host` for `runs`. Without a `manager` it cannot let a script's run go on."""

    def __init__(self, url: str, manager: Manager | None = None) -> None:
        self._manager = manager
        self._tasks = TaskSupervisor(self._fail)
        self._connection = StoreConnection(url, STORE_TIMEOUT)
        self.runs = StoredRuns(self._connection, self._tasks, self)
        self.starter = NamedStarter(self._connection)
        self.has_failed = False

    def _fail(self, cause: str) -> None:
        self.has_failed = True
        self.runs.waiters.fail_all(StoreError(f"the client gave up, because {cause}"))

    def is_loaded(self, key: int) -> bool:
        return False

    def serves(self, route: str) -> bool:
        return False

    async def release_dead_nodes(self, store: Store) -> None:
        """Release only those whose death is certain. A client has not watched the store enough to trust leases."""
        _, dead = await store.read(nodes.list_nodes)
        for node_id, is_certain in dead.items():
            if is_certain:
                await store.write(nodes.release_node, node_id, True, True)
                nodes.lock_path(self._connection.url, node_id).unlink(missing_ok=True)

    async def destination_of(self, row: RunRow) -> Destination:
        """An application's run is left to its application, and a script's goes to a manager with its saved code."""
        if row.route.startswith(APP_ROUTE):
            return Destination(row.route, row.code)
        details = await details_of(await self._connection.open(), row.code)
        if not (self._manager and details.context):
            raise WorkflowConflictError(
                row.id,
                "was started by a script, and needs a manager to go on; use `actorflow workflow resume` or `fork`",
            )
        warn_of_edits(row.id, details)
        return Destination(await self._manager.route_for(Context.revived(details.context)), row.code)

    def follow_output(self, key: int, epoch: int) -> None:
        """A client shows no output."""

    async def flush_output(self, keys: set[int]) -> None:
        """A client shows no output."""

    async def close(self) -> None:
        await self._tasks.stop()
        await self._connection.close()

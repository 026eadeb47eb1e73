"""A server's side of a job that runs on many servers: which of its code contexts is that job's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from actorflow._manager.contexts import Context
from actorflow._model.calls import Call
from actorflow._node.node import LocalNode

if TYPE_CHECKING:
    from actorflow._manager.supervisor import Home


class Jobs:
    def __init__(self, node: LocalNode) -> None:
        from actorflow._manager.supervisor import Homes

        self.homes = node.part(Homes)
        self._by_job: dict[str, Home] = {}

    def current(self) -> dict[str, Home]:
        """The nodes that serve one `--app` count as one job, or each would start a node under every other server."""
        homes = self.homes.homes
        self._by_job = {job: home for job, home in self._by_job.items() if home.id in homes}
        self._by_job |= {f"app {home.context.app}": home for home in homes.values() if home.context.app}
        return self._by_job

    async def stop(self, grace: float) -> None:
        """The homes end their own nodes."""


async def node_for(node: LocalNode, request: Call, job: str, context: Context, start: bool) -> str | None:
    """The id of the job's node here. Whoever comes first decides its context, since only some know the variables."""
    jobs = node.part(Jobs)
    home = jobs.current().get(job)
    if not start:
        return home.child.node_id if home and home.child and home.child.ready.done() else None
    client: Any = request.caller
    home_id, node_id = await jobs.homes.attach(client, home.context if home else context.received(client.local), True)
    jobs.current()[job] = jobs.homes.homes[home_id]
    return node_id


def context_of(node: LocalNode, request: Call, node_id: str, job: str) -> tuple[str, Context]:
    """The job and the context of one of this server's own nodes."""
    jobs = node.part(Jobs)
    home = next(home for home in jobs.homes.homes.values() if any(c.node_id == node_id for c in home.children))
    job = next((name for name, known in jobs.current().items() if known is home), job)
    jobs.current().setdefault(job, home)
    return job, next(child.context for child in home.children if child.node_id == node_id)

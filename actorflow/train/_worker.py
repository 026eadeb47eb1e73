"""One worker of a training group: it learns its ranks, runs the user's loop, and tells of its failure."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from actorflow._model import runtime
from actorflow._model.objects import ObjectRef
from actorflow._trials import session
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.session import Context, Session, Stopped
from actorflow._trials.values import Fault
from actorflow.train._config import BackendConfig

GATHER, FAILED = "gather", "failed"


class Member(Session):
    hosts: list[str]  # By rank.

    def gather(self, value: Any) -> list[Any]:
        """Wait for every worker's value."""
        return self.send(GATHER, value)  # type: ignore[no-any-return]

    def meet(self) -> None:
        context, here = self.context, runtime.current().node_id
        places = self.gather((here, socket.gethostname()))
        nodes, self.hosts = [node for node, _ in places], [host for _, host in places]
        context.local_rank, context.local_world_size = nodes[: context.world_rank].count(here), nodes.count(here)
        context.node_rank = list(dict.fromkeys(nodes)).index(here)
        ranks = {"RANK": context.world_rank, "LOCAL_RANK": context.local_rank, "NODE_RANK": context.node_rank}
        sizes = {"WORLD_SIZE": context.world_size, "LOCAL_WORLD_SIZE": context.local_world_size}
        os.environ.update({name: str(value) for name, value in (ranks | sizes).items()})


def train_worker(
    line: list[ObjectRef[None]],
    context: Context,
    checkpoint: Checkpoint | None,
    backend: BackendConfig,
    work: tuple[Callable[..., Any], tuple[Any, ...]],
) -> None:
    with suppress(Stopped), (member := Member(line[0], context.world_rank, context, checkpoint)):
        try:
            member.meet()
            with backend._joined(member):
                session.call(work[0], *work[1])
        except (Exception, SystemExit) as error:
            # It stays until it is killed. If it left, its peers would fail too, and one might be heard first.
            member.send(FAILED, Fault.of(error))

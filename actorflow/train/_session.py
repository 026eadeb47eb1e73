"""A training worker's session: its ranks, and exchanging values with the rest of its group."""

from __future__ import annotations

import os
import socket
from typing import TypeVar, cast

from actorflow._library.node import node_id
from actorflow._trials.session import Gather, Session

T = TypeVar("T")


class WorkerSession(Session):
    """The session of one worker in a training group."""

    hosts: list[str]  # By rank.

    def gather(self, value: T) -> list[T]:
        """Offer a value, and wait for every worker's. They come in the order of their ranks."""
        return cast(list[T], self.send(Gather(value)))

    def learn_ranks(self) -> None:
        """Find out where the other workers are, and put the local ranks in the context and in the environment."""
        context = self.context
        here = node_id()
        places = self.gather((here, socket.gethostname()))
        nodes = [node for node, _ in places]
        self.hosts = [host for _, host in places]
        context.local_rank = nodes[: context.world_rank].count(here)
        context.local_world_size = nodes.count(here)
        context.node_rank = list(dict.fromkeys(nodes)).index(here)
        ranks = {"RANK": context.world_rank, "LOCAL_RANK": context.local_rank, "NODE_RANK": context.node_rank}
        sizes = {"WORLD_SIZE": context.world_size, "LOCAL_WORLD_SIZE": context.local_world_size}
        os.environ.update({name: str(value) for name, value in (ranks | sizes).items()})

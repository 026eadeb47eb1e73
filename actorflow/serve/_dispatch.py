"""A request that holds a slot on a replica."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from actorflow.exceptions import ActorDiedError, ActorflowError, NodeDiedError
from actorflow.serve._router import Replica, Router

_numbers = itertools.count()
_aborting: set[asyncio.Task[None]] = set()


class RoutedRequest:
    """A context manager that gives the slot back.

    If its block ends with an error, the request is cancelled, and keeps its slot until it has really stopped.
    """

    __slots__ = ("_replica", "_router", "actor", "is_dropped", "number")

    def __init__(self, router: Router, replica: Replica) -> None:
        self._router = router
        self._replica = replica
        self.actor = replica.actor
        self.number = next(_numbers)  # By which the replica knows it.
        self.is_dropped = False  # Set to cancel the request without an error.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, ActorDiedError | NodeDiedError):
            self._router.lose(self._replica)
            self._router.release(self._replica)
            raise ActorDiedError(f"a replica of {self._router.name} was lost during the request: {error}") from None
        if error is None and not self.is_dropped:
            self._router.release(self._replica)
        else:
            _aborting.add(task := asyncio.create_task(self._abort()))
            task.add_done_callback(_aborting.discard)

    async def _abort(self) -> None:
        try:
            with suppress(ActorflowError):
                await self.actor.abort.remote(self.number)
        finally:
            self._router.release(self._replica)

    async def pull(self) -> tuple[list[Any], bool]:
        """What a streaming request has made since the last pull, and whether more will come."""
        batch: tuple[list[Any], bool] = await self.actor.pull.remote(self.number)
        return batch

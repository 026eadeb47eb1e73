"""The task that each worker of a training group runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from actorflow._library import public as af
from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.session import Context, Failed, Stopped, call
from actorflow._trials.values import Fault
from actorflow.train._config import BackendConfig
from actorflow.train._session import WorkerSession


class Assignment(NamedTuple):
    """All that one worker is given. As one argument, so that the refs in it stay refs."""

    mailbox: af.ObjectRef[None]
    context: Context
    checkpoint: Checkpoint | None
    backend: BackendConfig
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def train_worker(given: Assignment) -> None:
    """Learn this worker's ranks, set up the framework and run the user's loop. An error is sent to the driver."""
    session = WorkerSession(given.mailbox, given.context.world_rank, given.context, given.checkpoint)
    with suppress(Stopped), session:
        try:
            session.learn_ranks()
            with given.backend._joined(session):
                call(given.function, *given.arguments)
        except (Exception, SystemExit) as error:
            # It stays until it is killed. If it left, its peers would fail too, and one might be heard first.
            session.send(Failed(Fault.of(error)))

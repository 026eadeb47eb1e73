"""One deployment's queue. All its requests pass through here, so the counts and limits are exact."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from actorflow._library import public as af
from actorflow.serve._specs import DeploymentSpec, Settings
from actorflow.serve.exceptions import BackPressureError, DeploymentUnavailableError
from actorflow.serve.schema import ReplicaState


class Replica:
    """What the controller and the router know of one replica."""

    actor: af.ActorHandle[Any]  # Set once it `has_actor`.
    has_actor = False
    state = ReplicaState.STARTING
    placed = False  # It has its resources and its process.
    stuck_at = ""  # The stack of a start that is slow.
    has_run = reconfiguring = False
    ongoing = 0  # The requests that hold a slot on it.
    last_request = 0  # The router's count of requests when it last got one.

    def __init__(self, spec: DeploymentSpec, now: float, failed_tries: int) -> None:
        self.spec = spec
        self.version = spec.version
        self.user_config = spec.user_config
        self.began = now
        self.since = now  # When it began to run, or to wait for resources.
        self.failed_tries = failed_tries  # Of those that it replaces.

    def waiting_for(self) -> str:
        """What a replica that is starting is waiting for."""
        if not self.placed:
            return str(self.spec.reserved() or "a process")
        where = f", which is at:\n{self.stuck_at}" if self.stuck_at else ""
        return f"a replica's constructor{where}"


class Router:
    """Gives each request a slot on a replica, which has `max_ongoing_requests` of them, or queues it."""

    def __init__(self, name: str, on_change: Callable[[], None]) -> None:
        self.name, self._on_change = name, on_change
        self.settings = Settings()
        self.replicas: list[Replica] = []  # Those that take requests.
        self.waiting: OrderedDict[asyncio.Future[Replica], None] = OrderedDict()
        self.requests = 0
        self._refusal: str | None = None

    def update(self, replicas: list[Replica], settings: Settings, refusal: str | None) -> None:
        """Route to these replicas from now on. With a `refusal`, requests that find none fail with that message."""
        self.replicas, self.settings, self._refusal = replicas, settings, refusal
        self._hand_out()
        while refusal and self.waiting:
            if not (turn := self.waiting.popitem(last=False)[0]).done():
                turn.set_exception(DeploymentUnavailableError(refusal))

    def take(self) -> Replica | None:
        """Take a slot on the least busy replica, if any has one free. Equals take turns."""
        best, least = None, self.settings.max_ongoing_requests
        for replica in self.replicas:
            if replica.ongoing < least or (
                best and replica.ongoing == least and replica.last_request < best.last_request
            ):
                best, least = replica, replica.ongoing
        if best:
            best.ongoing += 1
            best.last_request = self.requests = self.requests + 1
        return best

    async def queue(self) -> Replica:
        """Wait for a slot, after `take` has found none."""
        if self._refusal:
            raise DeploymentUnavailableError(self._refusal)
        if not self.replicas:
            self._on_change()  # It may have been scaled to nothing.
        # With no replica the first request may always wait, or else nothing would call for one.
        if 0 <= (limit := self.settings.max_queued_requests) <= len(self.waiting) and (self.replicas or self.waiting):
            raise BackPressureError(f"{self.name} is busy, and its max_queued_requests of {limit} are already waiting")
        turn: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self.waiting[turn] = None
        try:
            return await turn
        except asyncio.CancelledError:
            self.waiting.pop(turn, None)
            if not turn.cancelled() and not turn.exception():
                self.release(turn.result())
            raise

    def release(self, replica: Replica) -> None:
        """Give a slot back."""
        replica.ongoing -= 1
        if self.waiting:
            self._hand_out()

    def lose(self, replica: Replica) -> None:
        """Stop routing to a replica that a request found dead.

        The controller will hear too, but too late for the requests that wait.
        """
        self.replicas = [other for other in self.replicas if other is not replica]

    def _hand_out(self) -> None:
        while self.waiting and (replica := self.take()):
            if (turn := self.waiting.popitem(last=False)[0]).done():
                replica.ongoing -= 1
            else:
                turn.set_result(replica)

"""Deciding which replicas of a deployment to start and stop. There is no I/O here, and the time is an argument.

Events come in as method calls, and `plan` returns the actions that follow from them. The rules:

- A replica goes from STARTING to RUNNING to STOPPING, and takes requests only while RUNNING.
- Each replica that is needed gets `max_constructor_retry_count` tries in a row. Then the deployment starts no more.
- In an update, no old replica stops until every deployment has a new one running, and then one for each new one.
  The exception is a new replica that cannot get its resources.
"""

from __future__ import annotations

import math
from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from actorflow._library.node import back_off
from actorflow.serve._autoscaling import Autoscaler
from actorflow.serve._router import Replica, Router
from actorflow.serve._specs import DeploymentSpec
from actorflow.serve.schema import (
    DeploymentStatus,
    DeploymentStatusOverview,
    ReplicaState,
)

STARTING, RUNNING, STOPPING = ReplicaState.STARTING, ReplicaState.RUNNING, ReplicaState.STOPPING
FIRST_DELAY, LONGEST_DELAY = 0.2, 30.0
SHORT_LIFE = 10.0  # Replicas that keep ending sooner than this are replaced more and more slowly.
RESOURCE_TIMEOUT = 3.0  # After this long without resources for a new replica, an old one is stopped to free some.
_INVALID = -1  # The version of a replica that may have taken half of a user_config.


class ActionKind(Enum):
    START = auto()
    RECONFIGURE = auto()
    STOP = auto()


class Action(NamedTuple):
    """Something to do to a replica."""

    kind: ActionKind
    state: DeploymentState
    replica: Replica


class _Retry(NamedTuple):
    due: float
    failed_tries: int


class DeploymentState:
    """The spec and the replicas of one deployment. A replica is current if it has the spec's version, and else old."""

    spec: DeploymentSpec
    target = 0
    failure: str | None = None  # Why it has given up.
    last_problem = ""  # The last thing that went wrong, until enough replicas run again.
    retired_at: float | None = None  # Since when nothing needs it.
    autoscaler: Autoscaler | None = None

    def __init__(self, spec: DeploymentSpec, router: Router) -> None:
        self.router = router
        self.replicas: list[Replica] = []
        self._retries: list[_Retry] = []
        self._short_lives = 0
        self.set_spec(spec)

    def set_spec(self, spec: DeploymentSpec) -> None:
        """Aim for this spec from now on, and forget earlier failures."""
        self.spec = spec
        self.failure = None
        self.last_problem = ""
        self.retired_at = None
        self._retries = []
        if config := spec.settings.autoscaling_config:
            self.autoscaler = Autoscaler(config)
            self.target = self.autoscaler.bounded(self.target or config.initial_replicas or 0)
        else:
            self.autoscaler = None
            self.target = spec.settings.num_replicas

    def started(self, replica: Replica, now: float) -> None:
        replica.state = RUNNING
        replica.since = now
        replica.has_run = True

    def failed_to_start(self, replica: Replica, why: str, now: float) -> None:
        replica.state = STOPPING
        tries = replica.failed_tries + 1
        if replica.version != self.spec.version:
            return
        self.last_problem = f"a replica of {self.spec.name} failed to start:\n{why}"
        if tries < self.spec.settings.max_constructor_retry_count:
            self._retries.append(_Retry(now + back_off(FIRST_DELAY, LONGEST_DELAY, tries), tries))
        else:
            count = "once" if tries == 1 else f"{tries} times in a row"
            self.failure = f"a replica of {self.spec.name} failed to start {count}:\n{why}"

    def reconfigured(self, replica: Replica, config: bytes | None, error: str | None) -> None:
        """Note that a replica has taken a user_config or, with an `error`, has failed to."""
        replica.reconfiguring = False
        replica.user_config = config
        if error is None:
            return
        wanted = (replica.version, config) == (self.spec.version, self.spec.user_config)
        replica.version = _INVALID
        if wanted:
            self.failure = f"a replica of {self.spec.name} failed to take its user_config:\n{error}"

    def lost(self, replica: Replica, why: str, now: float) -> None:
        """Note that a running replica has died or is unhealthy."""
        replica.state = STOPPING
        self.last_problem = why
        self._short_lives = self._short_lives + 1 if now - replica.since < SHORT_LIFE else 0
        if self._short_lives > 1:
            self._retries.append(_Retry(now + back_off(FIRST_DELAY, LONGEST_DELAY, self._short_lives - 1), 0))

    def gone(self, replica: Replica) -> None:
        """Note that a stopping replica's actor has been killed."""
        self.replicas.remove(replica)

    def _replicas(self, state: ReplicaState, current: bool) -> list[Replica]:
        return [one for one in self.replicas if one.state is state and (one.version == self.spec.version) == current]

    def has_current_replica(self) -> bool:
        return bool(self._replicas(RUNNING, True))

    def is_ready(self) -> bool:
        """Whether enough current replicas run with the current user_config, and no old ones."""
        running = self._replicas(RUNNING, True)
        configured = all(one.user_config == self.spec.user_config and not one.reconfiguring for one in running)
        return configured and len(running) >= max(self.target, 1) and not self._replicas(RUNNING, False)

    def needs_time(self) -> bool:
        """Whether the passing of time alone could lead to an action."""
        if self.retired_at is not None:
            return bool(self.replicas)
        return bool(self.autoscaler or (self._retries and not self.failure) or self._replicas(STARTING, True))

    def _wanted(self, deploying: bool, now: float) -> int:
        """How many replicas should run. A retired deployment keeps its own while requests still wait for them."""
        if self.retired_at is not None:
            in_time = now - self.retired_at < self.spec.settings.graceful_shutdown_timeout_s
            return len(self.router.replicas) if self.router.waiting and in_time else 0
        if self.autoscaler and not deploying:
            load = len(self.router.waiting) + sum(replica.ongoing for replica in self.replicas)
            self.target = self.autoscaler.decide(self.target, load, self.router.requests, now)
        return max(self.target, deploying)  # Only a replica that has started shows that the code works.

    def plan(self, now: float, deploying: bool, rolling: bool) -> list[Action]:
        """The actions to take now. It also updates the router. With `rolling`, new replicas may replace old ones."""
        wanted = self._wanted(deploying, now)
        actions = [Action(ActionKind.STOP, self, replica) for replica in self._surplus(wanted, rolling, now)]
        for action in actions:
            action.replica.state = STOPPING
        new, old = self._replicas(RUNNING, True), self._replicas(RUNNING, False)
        if not self.failure and self.retired_at is None:
            actions += self._starts(wanted, len(new), len(old), rolling, now)
            behind = [replica for replica in new if replica.user_config != self.spec.user_config]
            if behind and not any(replica.reconfiguring for replica in new):
                behind[0].reconfiguring = True
                actions.append(Action(ActionKind.RECONFIGURE, self, behind[0]))
        if len(new) >= wanted:
            self.last_problem = ""
        serving = old + new if rolling or not old else old
        unavailable = self.retired_at is not None or (self.failure and not self._replicas(STARTING, True))
        refusal = f"{self.spec.name} has no replica; see `serve.status()`" if unavailable and not serving else None
        self.router.update(serving, self.spec.settings, refusal)
        return actions

    def _surplus(self, wanted: int, rolling: bool, now: float) -> list[Replica]:
        """The replicas to stop now, the least busy first."""
        new, old = (sorted(self._replicas(RUNNING, current), key=lambda one: one.ongoing) for current in (True, False))
        starting = self._replicas(STARTING, True)
        surplus = self._replicas(STARTING, False) + (starting + new)[: max(len(starting) + len(new) - wanted, 0)]
        surplus += [replica for replica in old if replica.version == _INVALID]
        old = [replica for replica in old if replica.version != _INVALID]
        if rolling or not wanted:
            surplus += old[: max(len(old) + len(new) - wanted, 0)]
        unplaced = [one for one in starting if not one.placed and now - one.since > RESOURCE_TIMEOUT]
        holders = [one for one in old if one.spec.reserved()]
        stopping = surplus or any(replica.state is STOPPING for replica in self.replicas)
        if unplaced and holders and self.spec.reserved() and not stopping:
            surplus.append(holders[0])
        for replica in unplaced if surplus or stopping else ():
            replica.since = now  # The resources that are being freed may be enough.
        return surplus

    def _starts(self, wanted: int, new: int, old: int, rolling: bool, now: float) -> list[Action]:
        """Add the replicas to start now, given how many `new` and `old` ones run, and the retries that are not due."""
        starting = len(self._replicas(STARTING, True))
        missing = wanted - new - starting
        if old:
            at_once = max(math.ceil(wanted * self.spec.settings.rolling_update_percentage), wanted - new - old)
            missing = min(missing, at_once - starting - (0 if rolling else new))
        retries = self._retries[: max(missing, 0)]
        due = [retry.failed_tries for retry in retries if retry.due <= now] + [0] * (missing - len(retries))
        self._retries = [retry for retry in retries if retry.due > now]
        replicas = [Replica(self.spec, now, failed_tries) for failed_tries in due]
        self.replicas += replicas
        return [Action(ActionKind.START, self, replica) for replica in replicas]

    def overview(self, deploying: bool) -> DeploymentStatusOverview:
        status, message = DeploymentStatus.HEALTHY, self.failure or self.last_problem
        if not message and (starting := self._replicas(STARTING, True)):
            message = f"waiting for {min(starting, key=lambda replica: replica.placed).waiting_for()}"
        if self.failure:
            status = DeploymentStatus.UNHEALTHY if self.retired_at is None else DeploymentStatus.DEPLOY_FAILED
        elif self.retired_at is not None or (deploying and not self.is_ready()) or self._replicas(RUNNING, False):
            status = DeploymentStatus.UPDATING
        elif len(self._replicas(RUNNING, True)) < self.target:
            status = DeploymentStatus.UNHEALTHY if self.last_problem else DeploymentStatus.UPSCALING
        states = dict(Counter(replica.state for replica in self.replicas))
        ongoing = sum(replica.ongoing for replica in self.replicas)
        return DeploymentStatusOverview(status, message, states, self.target, ongoing, len(self.router.waiting))

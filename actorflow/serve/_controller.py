"""What to start and stop, so that what runs becomes what is wanted. There is no I/O here, and the time is an argument.

Events come in as method calls, and `plan` gives the orders that follow from them. The rules:

- A replica goes from STARTING to RUNNING to STOPPING, and takes requests only while RUNNING.
- Each place in a deployment gets `max_constructor_retry_count` tries in a row. Then the deployment starts no more.
- In an update, no old replica stops until every deployment has a new one running, and then one for each new one.
  The exception is a new replica that cannot get its resources.
- An update that fails turns into an update back to the last version that was ready.
- A deployment that is no longer wanted stays while any replica has its handle.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from actorflow._library.node import back_off
from actorflow.serve._autoscaling import Autoscaler
from actorflow.serve._router import Replica, Router
from actorflow.serve._specs import AppSpec, DeploymentSpec
from actorflow.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
    ReplicaState,
)

STARTING, RUNNING, STOPPING = ReplicaState.STARTING, ReplicaState.RUNNING, ReplicaState.STOPPING
FIRST_DELAY, LONGEST_DELAY = 0.2, 30.0
SHORT_LIFE = 10.0  # Replicas that keep ending sooner than this are replaced more and more slowly.
ROOM_PATIENCE = 3.0
_SPOILED = -1  # The version of a replica that may have taken half of a user_config.
Verb = Enum("Verb", "START RECONFIGURE STOP")


class Order(NamedTuple):
    verb: Verb
    pool: Pool
    replica: Replica


class _Retry(NamedTuple):
    due: float
    failed_tries: int


class Pool:
    """The replicas of one deployment."""

    spec: DeploymentSpec
    target = 0
    failure: str | None = None  # Why it has given up.
    trouble = ""  # The last thing that went wrong, until it is made good.
    retired_at: float | None = None  # Since when nothing needs it.
    autoscaler: Autoscaler | None = None

    def __init__(self, spec: DeploymentSpec, router: Router) -> None:
        self.router = router
        self.replicas: list[Replica] = []
        self._retries: list[_Retry] = []
        self._short_lives = 0
        self.want(spec)

    def want(self, spec: DeploymentSpec) -> None:
        self.spec, self.failure, self.trouble, self.retired_at, self._retries = spec, None, "", None, []
        if config := spec.settings.autoscaling_config:
            self.autoscaler = Autoscaler(config)
            self.target = self.autoscaler.bounded(self.target or config.initial_replicas or 0)
        else:
            self.autoscaler, self.target = None, spec.settings.num_replicas

    def started(self, replica: Replica, now: float) -> None:
        replica.state, replica.since, replica.has_run = RUNNING, now, True

    def failed_to_start(self, replica: Replica, why: str, now: float) -> None:
        replica.state, tries = STOPPING, replica.failed_tries + 1
        if replica.version != self.spec.version:
            return
        self.trouble = f"a replica of {self.spec.name} failed to start:\n{why}"
        if tries < self.spec.settings.max_constructor_retry_count:
            self._retries.append(_Retry(now + back_off(FIRST_DELAY, LONGEST_DELAY, tries), tries))
        else:
            count = "once" if tries == 1 else f"{tries} times in a row"
            self.failure = f"a replica of {self.spec.name} failed to start {count}:\n{why}"

    def reconfigured(self, replica: Replica, config: bytes | None, why_not: str | None) -> None:
        replica.reconfiguring, replica.user_config = False, config
        if why_not is None:
            return
        wanted = (replica.version, config) == (self.spec.version, self.spec.user_config)
        replica.version = _SPOILED
        if wanted:
            self.failure = f"a replica of {self.spec.name} failed to take its user_config:\n{why_not}"

    def lost(self, replica: Replica, why: str, now: float) -> None:
        """It died or is unhealthy."""
        replica.state, self.trouble = STOPPING, why
        self._short_lives = self._short_lives + 1 if now - replica.since < SHORT_LIFE else 0
        if self._short_lives > 1:
            self._retries.append(_Retry(now + back_off(FIRST_DELAY, LONGEST_DELAY, self._short_lives - 1), 0))

    def gone(self, replica: Replica) -> None:
        self.replicas.remove(replica)

    def _those(self, state: ReplicaState, current: bool) -> list[Replica]:
        return [one for one in self.replicas if one.state is state and (one.version == self.spec.version) == current]

    def is_proven(self) -> bool:
        return bool(self._those(RUNNING, True))

    def is_ready(self) -> bool:
        running = self._those(RUNNING, True)
        configured = all(one.user_config == self.spec.user_config and not one.reconfiguring for one in running)
        return configured and len(running) >= max(self.target, 1) and not self._those(RUNNING, False)

    def needs_time(self) -> bool:
        if self.retired_at is not None:
            return bool(self.replicas)
        return bool(self.autoscaler or (self._retries and not self.failure) or self._those(STARTING, True))

    def _wanted(self, deploying: bool, now: float) -> int:
        if self.retired_at is not None:
            in_time = now - self.retired_at < self.spec.settings.graceful_shutdown_timeout_s
            return len(self.router.replicas) if self.router.waiting and in_time else 0
        if self.autoscaler and not deploying:
            load = len(self.router.waiting) + sum(replica.ongoing for replica in self.replicas)
            self.target = self.autoscaler.decide(self.target, load, self.router.requests, now)
        return max(self.target, deploying)  # Only a replica that has started shows that the code works.

    def plan(self, now: float, deploying: bool, rolling: bool) -> list[Order]:
        """`rolling` says that new replicas may take over from old ones."""
        wanted = self._wanted(deploying, now)
        orders = [Order(Verb.STOP, self, replica) for replica in self._surplus(wanted, rolling, now)]
        for order in orders:
            order.replica.state = STOPPING
        new, old = self._those(RUNNING, True), self._those(RUNNING, False)
        if not self.failure and self.retired_at is None:
            orders += self._starts(wanted, len(new), len(old), rolling, now)
            behind = [replica for replica in new if replica.user_config != self.spec.user_config]
            if behind and not any(replica.reconfiguring for replica in new):
                behind[0].reconfiguring = True
                orders.append(Order(Verb.RECONFIGURE, self, behind[0]))
        if len(new) >= wanted:
            self.trouble = ""
        serving = old + new if rolling or not old else old
        hopeless = self.retired_at is not None or (self.failure and not self._those(STARTING, True))
        refusal = f"{self.spec.name} has no replica; see `serve.status()`" if hopeless and not serving else None
        self.router.update(serving, self.spec.settings, refusal)
        return orders

    def _surplus(self, wanted: int, rolling: bool, now: float) -> list[Replica]:
        new, old = (sorted(self._those(RUNNING, current), key=lambda one: one.ongoing) for current in (True, False))
        starting = self._those(STARTING, True)
        surplus = self._those(STARTING, False) + (starting + new)[: max(len(starting) + len(new) - wanted, 0)]
        surplus += [replica for replica in old if replica.version == _SPOILED]
        old = [replica for replica in old if replica.version != _SPOILED]
        if rolling or not wanted:
            surplus += old[: max(len(old) + len(new) - wanted, 0)]
        cramped = [one for one in starting if not one.placed and now - one.since > ROOM_PATIENCE]
        holders = [one for one in old if one.spec.reserved()]
        stopping = surplus or any(replica.state is STOPPING for replica in self.replicas)
        if cramped and holders and self.spec.reserved() and not stopping:
            surplus.append(holders[0])
        for replica in cramped if surplus or stopping else ():
            replica.since = now  # The room that is being made may be enough.
        return surplus

    def _starts(self, wanted: int, new: int, old: int, rolling: bool, now: float) -> list[Order]:
        starting = len(self._those(STARTING, True))
        places = wanted - new - starting
        if old:
            at_once = max(math.ceil(wanted * self.spec.settings.rolling_update_percentage), wanted - new - old)
            places = min(places, at_once - starting - (0 if rolling else new))
        retries = self._retries[: max(places, 0)]
        due = [retry.failed_tries for retry in retries if retry.due <= now] + [0] * (places - len(retries))
        self._retries = [retry for retry in retries if retry.due > now]
        self.replicas += (replicas := [Replica(self.spec, now, failed_tries) for failed_tries in due])
        return [Order(Verb.START, self, replica) for replica in replicas]

    def overview(self, deploying: bool) -> DeploymentStatusOverview:
        status, message = DeploymentStatus.HEALTHY, self.failure or self.trouble
        if not message and (starting := self._those(STARTING, True)):
            message = f"waiting for {min(starting, key=lambda replica: replica.placed).awaited()}"
        if self.failure:
            status = DeploymentStatus.UNHEALTHY if self.retired_at is None else DeploymentStatus.DEPLOY_FAILED
        elif self.retired_at is not None or (deploying and not self.is_ready()) or self._those(RUNNING, False):
            status = DeploymentStatus.UPDATING
        elif len(self._those(RUNNING, True)) < self.target:
            status = DeploymentStatus.UNHEALTHY if self.trouble else DeploymentStatus.UPSCALING
        states = dict(Counter(replica.state for replica in self.replicas))
        ongoing = sum(replica.ongoing for replica in self.replicas)
        return DeploymentStatusOverview(status, message, states, self.target, ongoing, len(self.router.waiting))


class App:
    status = ApplicationStatus.DEPLOYING
    message = ""
    good: AppSpec | None = None  # The last version that was ready.

    def __init__(self, spec: AppSpec, clock_time: float, on_change: Callable[[], None]) -> None:
        self.pools: dict[str, Pool] = {}
        self._on_change, self._versions = on_change, itertools.count(1)
        self.deploy(spec, clock_time)

    @property
    def live(self) -> AppSpec:
        """The version whose route and ingress hold."""
        return self.good or self.spec

    @property
    def is_deploying(self) -> bool:
        return self.status is ApplicationStatus.DEPLOYING

    def deploy(self, spec: AppSpec, clock_time: float) -> None:
        """Replicas stay if only their settings differ. Deploying with no difference at all replaces them."""
        old = self.good.deployments if self.good else {}
        again = self.good is not None and _essence(self.good) == _essence(spec)

        def versioned(new: DeploymentSpec) -> DeploymentSpec:
            last = old.get(new.name)
            if last and not again and last.digest == new.digest and (new.user_config or not last.user_config):
                return new._replace(version=last.version)
            return new._replace(version=next(self._versions))

        self._want(spec._replace(deployments={name: versioned(new) for name, new in spec.deployments.items()}))
        self.status, self.message, self.deployed_at = ApplicationStatus.DEPLOYING, "", clock_time

    def _want(self, spec: AppSpec) -> None:
        self.spec = spec
        for name, wanted in spec.deployments.items():
            if name in self.pools:
                self.pools[name].want(wanted)
            else:
                self.pools[name] = Pool(wanted, Router(name, self._on_change))

    def delete(self) -> None:
        self.status, self.message, self.good = ApplicationStatus.DELETING, "", None

    def is_gone(self) -> bool:
        return self.status is ApplicationStatus.DELETING and not any(pool.replicas for pool in self.pools.values())

    def needs_time(self) -> bool:
        """Whether the passing of time alone could lead to an order."""
        return any(pool.needs_time() for pool in self.pools.values())

    def plan(self, now: float) -> list[Order]:
        if self.is_deploying and (failure := next(filter(None, (pool.failure for pool in self._current())), None)):
            self._fail(failure)
        orders = self._plan_pools(now)
        if self.is_deploying and all(pool.is_ready() for pool in self._current()):
            self.status, self.good = ApplicationStatus.RUNNING, self.spec
            orders += self._plan_pools(now)
        return orders

    def _current(self) -> list[Pool]:
        return [self.pools[name] for name in self.spec.deployments]

    def _fail(self, failure: str) -> None:
        self.status, self.message = ApplicationStatus.DEPLOY_FAILED, failure
        if self.good and self.good is not self.spec:
            self.message = f"the earlier version goes on serving, because {failure}"
            self._want(self.good)

    def _needed(self) -> set[str]:
        needed = {*(self.spec.deployments if self.is_deploying else ()), *(self.good.deployments if self.good else ())}
        calls = {
            name: {other for one in pool.replicas for other in one.spec.calls} for name, pool in self.pools.items()
        }
        # Only from the top down: two versions may call each other's deployments in a circle, which must not keep them.
        callers = list(needed | calls.keys() - set().union(*calls.values()))
        while callers:
            callers += (called := calls.get(callers.pop(), set()) - needed)
            needed |= called
        return needed

    def _plan_pools(self, now: float) -> list[Order]:
        needed = self._needed()
        rolling = not self.is_deploying or all(pool.is_proven() for pool in self._current())
        orders = []
        for name, pool in list(self.pools.items()):
            if name not in needed and pool.retired_at is None:
                pool.retired_at = now
            orders += pool.plan(now, self.is_deploying and name in self.spec.deployments, rolling)
            if name not in needed and name not in self.spec.deployments and not pool.replicas:
                del self.pools[name]
        return orders

    def overview(self) -> ApplicationStatusOverview:
        deployments = {name: pool.overview(self.is_deploying) for name, pool in self.pools.items()}
        status, message = self.status, self.message
        sick = [one.message for one in deployments.values() if one.status is DeploymentStatus.UNHEALTHY]
        if sick and status is ApplicationStatus.RUNNING:
            status, message = ApplicationStatus.UNHEALTHY, sick[0]
        return ApplicationStatusOverview(status, message, self.live.route_prefix, self.deployed_at, deployments)


def _essence(spec: AppSpec) -> object:
    return spec.route_prefix, {
        name: (one.digest, one.settings, one.user_config) for name, one in spec.deployments.items()
    }

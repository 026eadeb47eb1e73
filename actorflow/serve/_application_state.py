"""Updating an application's deployments together. There is no I/O here, and the time is an argument.

- New replicas replace old ones only once every deployment has a new one running.
- An update that fails turns into an update back to the last version that was ready.
- A deployment that the application no longer has stays while any replica has its handle.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from actorflow.serve._deployment_state import Action, DeploymentState
from actorflow.serve._router import Router
from actorflow.serve._specs import AppSpec, DeploymentSpec
from actorflow.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
)


class ApplicationState:
    """One application: `spec` is the version that it aims for. `on_change` is called when it needs a new plan."""

    status = ApplicationStatus.DEPLOYING
    message = ""
    last_ready: AppSpec | None = None  # The last version that was ready.

    def __init__(self, spec: AppSpec, clock_time: float, on_change: Callable[[], None]) -> None:
        self.deployments: dict[str, DeploymentState] = {}
        self._on_change, self._versions = on_change, itertools.count(1)
        self.deploy(spec, clock_time)

    @property
    def live(self) -> AppSpec:
        """The version whose route and ingress hold."""
        return self.last_ready or self.spec

    @property
    def is_deploying(self) -> bool:
        return self.status is ApplicationStatus.DEPLOYING

    def deploy(self, spec: AppSpec, clock_time: float) -> None:
        """Begin an update. Replicas stay if only their settings differ, but no difference at all replaces them."""
        old = self.last_ready.deployments if self.last_ready else {}
        again = self.last_ready is not None and _comparable(self.last_ready) == _comparable(spec)

        def versioned(new: DeploymentSpec) -> DeploymentSpec:
            last = old.get(new.name)
            if last and not again and last.digest == new.digest and (new.user_config or not last.user_config):
                return new._replace(version=last.version)
            return new._replace(version=next(self._versions))

        self._set_spec(spec._replace(deployments={name: versioned(new) for name, new in spec.deployments.items()}))
        self.status = ApplicationStatus.DEPLOYING
        self.message = ""
        self.deployed_at = clock_time

    def _set_spec(self, spec: AppSpec) -> None:
        self.spec = spec
        for name, wanted in spec.deployments.items():
            if name in self.deployments:
                self.deployments[name].set_spec(wanted)
            else:
                self.deployments[name] = DeploymentState(wanted, Router(name, self._on_change))

    def delete(self) -> None:
        self.status = ApplicationStatus.DELETING
        self.message = ""
        self.last_ready = None

    def is_gone(self) -> bool:
        return self.status is ApplicationStatus.DELETING and not any(
            state.replicas for state in self.deployments.values()
        )

    def needs_time(self) -> bool:
        """Whether the passing of time alone could lead to an action."""
        return any(state.needs_time() for state in self.deployments.values())

    def plan(self, now: float) -> list[Action]:
        """The actions to take now. It also ends an update that has failed or is complete."""
        if self.is_deploying:
            failures = [state.failure for state in self._current() if state.failure]
            if failures:
                self._fail(failures[0])
        actions = self._plan_deployments(now)
        if self.is_deploying and all(state.is_ready() for state in self._current()):
            self.status, self.last_ready = ApplicationStatus.RUNNING, self.spec
            actions += self._plan_deployments(now)
        return actions

    def _current(self) -> list[DeploymentState]:
        return [self.deployments[name] for name in self.spec.deployments]

    def _fail(self, failure: str) -> None:
        self.status, self.message = ApplicationStatus.DEPLOY_FAILED, failure
        if self.last_ready and self.last_ready is not self.spec:
            self.message = f"the earlier version goes on serving, because {failure}"
            self._set_spec(self.last_ready)

    def _needed(self) -> set[str]:
        """The names of the deployments to keep: those of the versions in use, and those that replicas still call."""
        needed = {
            *(self.spec.deployments if self.is_deploying else ()),
            *(self.last_ready.deployments if self.last_ready else ()),
        }
        calls = {
            name: {other for one in state.replicas for other in one.spec.calls}
            for name, state in self.deployments.items()
        }
        # Only from the top down: two versions may call each other's deployments in a cycle, which must not keep them.
        callers = list(needed | calls.keys() - set().union(*calls.values()))
        while callers:
            called = calls.get(callers.pop(), set()) - needed
            callers += called
            needed |= called
        return needed

    def _plan_deployments(self, now: float) -> list[Action]:
        needed = self._needed()
        rolling = not self.is_deploying or all(state.has_current_replica() for state in self._current())
        actions = []
        for name, state in list(self.deployments.items()):
            if name not in needed and state.retired_at is None:
                state.retired_at = now
            actions += state.plan(now, self.is_deploying and name in self.spec.deployments, rolling)
            if name not in needed and name not in self.spec.deployments and not state.replicas:
                del self.deployments[name]
        return actions

    def overview(self) -> ApplicationStatusOverview:
        deployments = {name: state.overview(self.is_deploying) for name, state in self.deployments.items()}
        status, message = self.status, self.message
        unhealthy = [one.message for one in deployments.values() if one.status is DeploymentStatus.UNHEALTHY]
        if unhealthy and status is ApplicationStatus.RUNNING:
            status, message = ApplicationStatus.UNHEALTHY, unhealthy[0]
        return ApplicationStatusOverview(status, message, self.live.route_prefix, self.deployed_at, deployments)


def _comparable(spec: AppSpec) -> object:
    """A value that is equal for two specs if deploying one over the other would change nothing."""
    return spec.route_prefix, {
        name: (one.digest, one.settings, one.user_config) for name, one in spec.deployments.items()
    }

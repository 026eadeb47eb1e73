"""What `serve.status()` gives."""

from __future__ import annotations

import dataclasses
from enum import StrEnum

__all__ = [
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "ReplicaState",
    "ServeStatus",
]


class ApplicationStatus(StrEnum):
    DEPLOYING = "DEPLOYING"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    DELETING = "DELETING"


class DeploymentStatus(StrEnum):
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UPSCALING = "UPSCALING"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"


class ReplicaState(StrEnum):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"


@dataclasses.dataclass(frozen=True)
class DeploymentStatusOverview:
    status: DeploymentStatus
    message: str
    replica_states: dict[ReplicaState, int]
    target_num_replicas: int
    ongoing_requests: int
    queued_requests: int

    @property
    def replicas(self) -> str:
        """How many run, of how many are wanted."""
        return f"{self.replica_states.get(ReplicaState.RUNNING, 0)}/{self.target_num_replicas}"


@dataclasses.dataclass(frozen=True)
class ApplicationStatusOverview:
    status: ApplicationStatus
    message: str
    route_prefix: str | None
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]

    @property
    def messages(self) -> list[str]:
        """Its own message and those of its deployments, each once."""
        return list(filter(None, dict.fromkeys([self.message, *(one.message for one in self.deployments.values())])))


@dataclasses.dataclass(frozen=True)
class ServeStatus:
    """`url` is where the HTTP proxy listens, or None if Serve is not running."""

    url: str | None = None
    applications: dict[str, ApplicationStatusOverview] = dataclasses.field(default_factory=dict)

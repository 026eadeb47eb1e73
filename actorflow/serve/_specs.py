"""What is wanted, and what is asked: plain data in which the user's code and values stay pickled.

The process that routes requests may lack the user's modules or have older ones, so it never opens what is sealed.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorflow._format import secrets
from actorflow._format.stored import as_pickle, enclose
from actorflow._model import runtime
from actorflow._model.objects import ObjectRef, pack, unpack
from actorflow.serve.config import AutoscalingConfig, HTTPOptions

Sealed = bytes | ObjectRef[Any]
# Whether a handler returned or raised, and its value or error.
Outcome = tuple[bool, Sealed]


def seal(value: object, what: str, parts: Callable[[Any], Sequence[tuple[str, object]]] | None = None) -> Sealed:
    payload = pack(value, what, parts)
    return payload if isinstance(payload, bytes) else runtime.current().put(payload)


async def unseal(sealed: Sealed) -> Any:
    return unpack(sealed) if isinstance(sealed, bytes) else await sealed


def seal_for_store(
    value: object, what: str, parts: Callable[[Any], Sequence[tuple[str, object]]] | None = None
) -> Sealed:
    """Like `seal`, for a part of the wanted state. That may be stored, so its bytes are a stored value."""
    sealed = seal(value, what, parts)
    return enclose(sealed) if isinstance(sealed, bytes) else sealed


async def unseal_stored(sealed: Sealed) -> Any:
    return await unseal(as_pickle(sealed) if isinstance(sealed, bytes) else sealed)


async def opened(outcome: Outcome) -> Any:
    returned, value = outcome[0], await unseal(outcome[1])
    if returned:
        return value
    raise value


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that can change while a replica lives."""

    num_replicas: int = 1
    autoscaling_config: AutoscalingConfig | None = None
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1
    max_constructor_retry_count: int = 3
    startup_timeout_s: float = 300
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    graceful_shutdown_timeout_s: float = 20
    rolling_update_percentage: float = 0.2


class DeploymentSpec(NamedTuple):
    """On a cluster, its code, user_config and variables may each be `Withheld` until a replica is given them."""

    name: str
    code: Sealed  # The class or function, with its arguments.
    digest: bytes  # Of all that a running replica cannot change.
    settings: Settings
    user_config: bytes | None = None
    actor_options: dict[str, Any] = {}  # noqa: RUF012
    calls: frozenset[str] = frozenset()  # The deployments whose handles are among its arguments.
    path: tuple[str, ...] = ()
    folder: str = ""
    version: int = 0  # Given by the controller. Replicas of another version are replaced.

    def reserved(self) -> dict[str, Any]:
        names = ("num_cpus", "num_gpus", "memory", "resources")
        return {name: self.actor_options[name] for name in names if self.actor_options.get(name)}

    def without_secrets(self) -> tuple[DeploymentSpec, list[secrets.Secret]]:
        """A form that may be stored, and the credentials of this process's environment that were taken out of it."""
        taken: list[secrets.Secret] = []

        def withhold(part: Any) -> Any:
            if part is None or not (withheld := secrets.withhold(data := os.fsencode(part))):
                return part
            taken.extend(secrets.any_in(data))
            return withheld

        return self._changed(withhold, withhold), taken

    def with_secrets(self) -> DeploymentSpec:
        """Undo `without_secrets`. Raises `SerializationError`, naming the variable, if one is not to be had."""

        def restore(part: Any) -> Any:
            return secrets.restore(part) if isinstance(part, secrets.Withheld) else part

        return self._changed(restore, lambda value: os.fsdecode(restore(value)))

    def _changed(self, sealed: Callable[[Any], Any], variable: Callable[[Any], Any]) -> DeploymentSpec:
        options = self.actor_options
        if env := options.get("runtime_env"):
            variables = {name: variable(value) for name, value in env["env_vars"].items()}
            options = options | {"runtime_env": env | {"env_vars": variables}}
        return self._replace(code=sealed(self.code), user_config=sealed(self.user_config), actor_options=options)


class AppSpec(NamedTuple):
    name: str
    route_prefix: str | None
    ingress: str
    deployments: dict[str, DeploymentSpec]


class DesiredState(NamedTuple):
    """All that it takes to bring Serve back."""

    http: HTTPOptions
    apps: Sequence[AppSpec] = ()
    serial: int = 0


class Target(NamedTuple):
    app: str
    deployment: str | None = None  # None is the application's ingress.
    method: str = "__call__"


class Invocation(NamedTuple):
    target: Target
    arguments: Sealed
    # Arguments that are still to come: the place of each, its ref, and whether that holds an `Outcome`.
    pending: Sequence[tuple[int | str, ObjectRef[Any], bool]]

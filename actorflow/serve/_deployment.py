"""`@serve.deployment`, the applications that `.bind` makes of deployments, and turning one into its spec."""

from __future__ import annotations

import dataclasses
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any, Self, overload

from actorflow._library import checks
from actorflow._library.checks import Definition
from actorflow._library.node import resolve_runtime_env
from actorflow._library.values import Sealed, seal_for_store
from actorflow.serve._batching import Batched
from actorflow.serve._deploying import deploy
from actorflow.serve._ingress import make_portable
from actorflow.serve._specs import AppSpec, DeploymentSpec, Settings, Target
from actorflow.serve.config import AutoscalingConfig, as_config, positive
from actorflow.serve.handle import DeploymentHandle

_ACTOR_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "runtime_env", "scheduling_strategy", "mode")
_AUTO = {"max_replicas": 100}
_PREFIX = re.compile(r"/|(/[^/{}?#]+)+")
log = logging.getLogger("actorflow.serve")


def _actor_options(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {value!r}")
    checks.actor_options(name, {"mode": "process", **value}, _ACTOR_OPTIONS, modes=("process", "loop"))
    return {option: given for option, given in value.items() if given is not None}


def _autoscaling(name: str, value: Any) -> Any:
    as_config(AutoscalingConfig, name, _AUTO | dict(value) if isinstance(value, Mapping) else value)
    return value  # As given, since what a dict leaves unsaid depends on num_replicas.


def _fraction(name: str, value: Any) -> float:
    if (fraction := positive(name, value)) > 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
    return fraction


_CHECKS: dict[str, checks.Check] = {
    "name": checks.text,
    "num_replicas": lambda name, value: value if value == "auto" else checks.whole(1)(name, value),
    "autoscaling_config": _autoscaling,
    "max_ongoing_requests": checks.whole(1),
    "max_queued_requests": checks.whole(-1),
    "user_config": lambda name, value: value,
    "ray_actor_options": _actor_options,
    "actor_options": _actor_options,
    "max_constructor_retry_count": checks.whole(1),
    "startup_timeout_s": positive,
    "health_check_period_s": positive,
    "health_check_timeout_s": positive,
    "graceful_shutdown_timeout_s": checks.seconds,
    "rolling_update_percentage": _fraction,
}


class Deployment(Definition):
    """A function or class that Serve can run. `.bind(...)` gives it its arguments, and `serve.run` runs that."""

    def __init__(self, target: Any, given: dict[str, Any]) -> None:
        if isinstance(target, Definition) and not isinstance(target, Batched):
            raise TypeError(f"@serve.deployment goes on a plain function or class, not on {target!r}")
        if not callable(target):
            raise TypeError(f"@serve.deployment goes on a function or class, with options by name; got {target!r}")
        super().__init__(target)
        # An imported class pickles the same after an edit, so this tells one loading of it from the next.
        self._loading = os.urandom(8)
        self._given: dict[str, Any] = {}
        self._configure(given)

    def _configure(self, given: dict[str, Any]) -> None:
        """Check these options, lay them over the earlier ones, and work out the settings."""
        given = checks.checked(given, _CHECKS, "a deployment")
        if "ray_actor_options" in given:
            if "actor_options" in given:
                raise ValueError("actor_options is another name for ray_actor_options; give one of them")
            given["actor_options"] = given.pop("ray_actor_options")
        if isinstance(given.get("num_replicas"), int):
            if given.get("autoscaling_config") is not None:
                raise ValueError("a fixed num_replicas cannot go with autoscaling_config")
            given["autoscaling_config"] = None
        merged = self._given = {name: value for name, value in (self._given | given).items() if value is not None}
        if "user_config" in merged and not (
            inspect.isclass(self.__wrapped__) and hasattr(self.__wrapped__, "reconfigure")
        ):
            raise ValueError(f"user_config is given to the method `reconfigure`, which {self.__name__} lacks")
        fields = {name: value for name, value in merged.items() if name in Settings.__annotations__}
        scaling = fields.get("autoscaling_config")
        if fields.get("num_replicas") == "auto":
            del fields["num_replicas"]
            scaling = scaling if isinstance(scaling, AutoscalingConfig) else _AUTO | dict(scaling or {})
        if scaling is not None:
            fields["autoscaling_config"] = as_config(AutoscalingConfig, "autoscaling_config", scaling)
        self._settings = Settings(**fields)

    @property
    def name(self) -> str:
        return str(self._given.get("name", self.__name__))

    @property
    def func_or_class(self) -> Any:
        return self.__wrapped__

    def options(self, **options: Any) -> Self:
        """The same deployment with other options."""
        variant = self._varied()
        variant._configure(options)
        return variant

    def bind(self, *args: Any, **kwargs: Any) -> Application:
        """Give the constructor its arguments. Applications among them arrive as handles."""
        if inspect.isclass(self.__wrapped__):
            checks.arguments(self.__name__, self.__wrapped__, args, kwargs)
        elif args or kwargs:
            raise TypeError(f"{self.__name__} is a function, which has no constructor for the arguments of .bind()")
        return Application(self, args, kwargs)

    def deploy(self, *args: Any, **kwargs: Any) -> DeploymentHandle:
        """Run this deployment alone, as the application `<name>` at `/<name>`."""
        return deploy(spec_of(self.bind(*args, **kwargs), self.name, f"/{self.name}"))

    def get_handle(self) -> DeploymentHandle:
        """The handle of what `deploy` runs."""
        return DeploymentHandle(Target(self.name, self.name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.__name__} is a deployment: write serve.run({self.__name__}.bind(...)) to run it")

    def __getattr__(self, name: str) -> Any:
        """Its options, and the class's constants and static methods, which its own code reaches through this name."""
        if name in Settings.__annotations__:
            return getattr(self._settings, name)
        if name.startswith("__") or not hasattr(self.__wrapped__, name):
            raise AttributeError(f"the deployment has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        raise TypeError(f"{self.__name__} is a deployment; inherit from {self.__name__}.func_or_class, the plain class")

    def __repr__(self) -> str:
        return f"<deployment {self.name}>"


@overload
def deployment(target: Callable[..., Any], /, **options: Any) -> Deployment: ...
@overload
def deployment(**options: Any) -> Callable[[Callable[..., Any]], Deployment]: ...
def deployment(target: Any = None, /, **options: Any) -> Any:
    """Make a deployment of a function or class. Use it bare, or with options such as `num_replicas`."""
    return (lambda target: Deployment(target, options)) if target is None else Deployment(target, options)


@dataclasses.dataclass(eq=False, repr=False)
class Application:
    """A deployment with its arguments, and so with the deployments that it calls."""

    deployment: Deployment
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{self!r} becomes a handle only as an argument of .bind(), alone or in lists, tuples and dicts"
        )

    def __repr__(self) -> str:
        return f"{self.deployment.__name__}.bind(...)"


def spec_of(root: Application, name: str, route_prefix: str | None) -> AppSpec:
    """Describe an application as plain data: a spec for each deployment that `root` reaches through its arguments."""
    if not isinstance(root, Application):
        hint = f"; write {root.__name__}.bind(...)" if isinstance(root, Deployment) else ""
        raise TypeError(f"serve.run takes what a deployment's .bind() gives, not {root!r}{hint}")
    checks.text("name", name)
    if route_prefix is not None and not _PREFIX.fullmatch(checks.text("route_prefix", route_prefix)):
        raise ValueError(f"route_prefix must be '/' or a path such as '/api', with no '/' at its end: {route_prefix!r}")
    names: dict[Application, str] = {}
    specs: dict[str, DeploymentSpec] = {}

    def add(app: Application) -> str:
        """Add its spec, after those of the applications in its arguments, and return the name that it gets."""
        calls: set[str] = set()

        def with_handles(value: Any) -> Any:
            if isinstance(value, Application):
                called = names.get(value) or add(value)
                calls.add(called)
                return DeploymentHandle(Target(name, called))
            if type(value) is dict:
                return {key: with_handles(item) for key, item in value.items()}
            return type(value)(map(with_handles, value)) if type(value) in (list, tuple) else value

        args, kwargs = with_handles((app.args, app.kwargs))
        own, copies = app.deployment.name, 0
        while own in specs:
            copies += 1
            own = f"{app.deployment.name}_{copies}"
        target = app.deployment.__wrapped__
        make_portable(target)
        parts = [(own, target), *((f"argument {n + 1}", value) for n, value in enumerate(args)), *kwargs.items()]
        code = seal_for_store((target, args, kwargs), f"the deployment {own}", lambda _: parts)
        names[app] = own
        specs[own] = _deployment_spec(app.deployment, own, code, frozenset(calls))
        return own

    return AppSpec(name, route_prefix, add(root), specs)


def _deployment_spec(deployment: Deployment, name: str, code: Sealed, calls: frozenset[str]) -> DeploymentSpec:
    given, settings = deployment._given, deployment._settings
    config = None if "user_config" not in given else seal_for_store(given["user_config"], f"the user_config of {name}")
    if not isinstance(config, bytes | None):
        raise ValueError(f"the user_config of {name} must be plain data of under 1 MB; give more to .bind()")
    for method, member in inspect.getmembers_static(deployment.__wrapped__, lambda item: isinstance(item, Batched)):
        if member.max_batch_size > settings.max_ongoing_requests and not member.batch_size_fn:
            log.warning(
                "a batch of %s.%s can never fill: raise max_ongoing_requests from %d to its max_batch_size of %d",
                *(name, method, settings.max_ongoing_requests, member.max_batch_size),
            )
    options = {"mode": "process", **given.get("actor_options", {})}
    if options["mode"] == "process":
        options.setdefault("scheduling_strategy", "SPREAD")  # So that the loss of a node costs only some replicas.
    # The controller may run in another folder and under another job, so both are settled here.
    options["runtime_env"] = None if options["mode"] == "loop" else resolve_runtime_env(options.get("runtime_env"))
    whole = code if isinstance(code, bytes) else os.urandom(16)
    digest = blake2b(deployment._loading + repr(options).encode() + whole, digest_size=16).digest()
    path = tuple(map(os.path.abspath, sys.path))
    return DeploymentSpec(name, code, digest, settings, config, options, calls, path, os.getcwd())

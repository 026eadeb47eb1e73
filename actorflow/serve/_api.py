"""Starting, changing and stopping Serve. Each function blocks, and has an `_async` form for code on an event loop."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actorflow._library import checks
from actorflow._library import public as af
from actorflow._library.reporting import hide_frames, printable
from actorflow._model import runtime
from actorflow.exceptions import ActorDiedError, ActorflowError, NodeDiedError
from actorflow.serve import _replica
from actorflow.serve._deployment import Application, spec_of
from actorflow.serve._hosting import CLUSTER, Hosting, load, on_node, require_hub
from actorflow.serve._specs import AppSpec, Target
from actorflow.serve.config import HTTPOptions, built
from actorflow.serve.exceptions import ServeError
from actorflow.serve.handle import DeploymentHandle
from actorflow.serve.schema import ServeStatus
from actorflow.util._common import refuse_in_body

DEFAULT_APP = "default"
_SAY_AFTER = 15.0
_LOOKS = 10
log = logging.getLogger("actorflow.serve")


@on_node
async def start_serve(http: HTTPOptions, insisted: list[str], announce: bool) -> str:
    running, url = await (await Hosting.here().start(http, announce)).address.remote()
    for name in insisted:
        if getattr(http, name) != getattr(running, name) and (name != "port" or http.port):
            raise ValueError(f"Serve already runs with {name}={getattr(running, name)!r}; shut it down to change that")
    return url  # type: ignore[no-any-return]


@on_node
async def _deploy(spec: AppSpec) -> str:
    hub = await Hosting.here().start(HTTPOptions())
    secrets = []
    for name, deployment in spec.deployments.items() if hub._namespace == CLUSTER else ():
        if isinstance(code := deployment.code, af.ObjectRef):
            deployment = deployment._replace(code=await (await load("_persistence")).storable(code, name))
        spec.deployments[name], taken = deployment.without_secrets()
        secrets += taken
    telling = asyncio.create_task(_tell_of_delays(hub, spec.name))
    try:
        return await hub.deploy.remote(spec, secrets)  # type: ignore[no-any-return]
    finally:
        telling.cancel()


async def _tell_of_delays(hub: Any, app: str) -> None:
    """Here, since a cluster's controller logs where the caller does not look. Each thing once, and ever more seldom."""
    told, pause = set[str](), _SAY_AFTER
    with suppress(ActorflowError):
        while True:
            await asyncio.sleep(pause)
            for wait in await hub.waits.remote(app, _SAY_AFTER / 2):
                if wait not in told:
                    told.add(wait)
                    log.warning("%s", printable(wait))
            pause *= 2


@on_node
async def _delete(name: str) -> None:
    if hub := await Hosting.here().own():
        await hub.delete.remote(name)


@on_node
async def shut_down(anywhere: bool) -> bool:
    return await Hosting.here().shut_down(anywhere)


@on_node
async def _status() -> ServeStatus:
    """A cluster's controller that is lost during the call comes back, so that is no reason to say there is none."""
    for _ in range(_LOOKS):
        Hosting.here().forget()
        with suppress(ActorDiedError, NodeDiedError):
            hub = await Hosting.here().find()
            return await hub.status.remote() if hub else ServeStatus()
        await asyncio.sleep(0.1)
    raise ServeError("Serve's controller does not answer; see `actorflow status`")


@on_node
async def _require(app: str, deployment: str | None) -> None:
    await (await require_hub()).require.remote(app, deployment)


@on_node
async def _outlive() -> None:
    """Returns when Serve has been shut down."""
    with suppress(ActorDiedError, NodeDiedError, ServeError):
        await (await require_hub()).live.remote()


def _blocking(name: str, task: Any, *args: Any) -> Any:
    refuse_in_body(f"serve.{name}")
    runtime.refuse_on_loop(f"serve.{name}()", f"await serve.{name}_async(...)")
    try:
        return af.get(task.remote(*args))
    except Exception as error:
        hide_frames(error)
        raise


def _http(given: HTTPOptions | Mapping[str, Any] | None, others: dict[str, Any]) -> tuple[HTTPOptions, list[str], bool]:
    checks.refuse_unknown(
        [name for name, value in others.items() if value is not None], ["http_options"], "serve.start"
    )
    http = built(HTTPOptions, "http_options", given or {})
    return http, list(dataclasses.asdict(http) if given is http else given or ()), False  # type: ignore[arg-type]


def start(*, http_options: HTTPOptions | Mapping[str, Any] | None = None, **others: Any) -> str:
    """Start the front end, and give its URL. `run` does so too, on 127.0.0.1:8000."""
    return _blocking("start", start_serve, *_http(http_options, others))  # type: ignore[no-any-return]


async def start_async(*, http_options: HTTPOptions | Mapping[str, Any] | None = None, **others: Any) -> str:
    """`start`, for code on an event loop."""
    refuse_in_body("serve.start_async")
    return await start_serve.remote(*_http(http_options, others))


def _announced(spec: AppSpec, url: str) -> DeploymentHandle:
    where = f" at {url}{spec.route_prefix}" if spec.route_prefix else ""
    print(printable(f"The application {spec.name!r} is ready{where}"), file=sys.stderr, flush=True)
    return DeploymentHandle(Target(spec.name))


def run(
    target: Application, blocking: bool = False, name: str = DEFAULT_APP, route_prefix: str | None = "/"
) -> DeploymentHandle:
    """Run an application, or update the one of this name, and give its handle once all its replicas have started.

    Raises `DeploymentFailedError` if they do not, and then an earlier version goes on serving. With `route_prefix=None`
    it takes no HTTP requests. With `blocking`, this returns only on Ctrl-C, which deletes it, or when Serve shuts down.
    """
    spec = spec_of(target, name, route_prefix)
    url = _blocking("run", _deploy, spec)
    handle = _announced(spec, url)
    if blocking:
        try:
            af.get(_outlive.remote())
        except KeyboardInterrupt:
            delete(name)
    return handle


async def run_async(target: Application, name: str = DEFAULT_APP, route_prefix: str | None = "/") -> DeploymentHandle:
    """`run`, for code on an event loop."""
    refuse_in_body("serve.run_async")
    return _announced(spec := spec_of(target, name, route_prefix), await _deploy.remote(spec))


def status() -> ServeStatus:
    """The front end's URL, and the state of each application and its deployments."""
    return _blocking("status", _status)  # type: ignore[no-any-return]


async def status_async() -> ServeStatus:
    """`status`, for code on an event loop."""
    return await _status.remote()


def delete(name: str) -> None:
    """Remove an application, if it exists, once the requests that it has taken are answered."""
    _blocking("delete", _delete, checks.text("name", name))


async def delete_async(name: str) -> None:
    """`delete`, for code on an event loop."""
    await _delete.remote(checks.text("name", name))


def shutdown() -> None:
    """Delete every application and close the front end. On a cluster, they do not come back."""
    if af.is_initialized():
        _blocking("shutdown", shut_down, False)


async def shutdown_async() -> None:
    """`shutdown`, for code on an event loop."""
    if af.is_initialized():
        await shut_down.remote(False)


def _handle(app: str, deployment: str | None) -> DeploymentHandle:
    # Where asking would block a loop, it is the first call that fails.
    if not (_replica.in_process or runtime.current().on_own_loop()):
        af.get(_require.remote(app, deployment))
    return DeploymentHandle(Target(app, deployment))


def get_app_handle(name: str) -> DeploymentHandle:
    """The handle of an application's ingress, the deployment that was given to `run`."""
    return _handle(checks.text("name", name), None)


def get_deployment_handle(deployment_name: str, app_name: str | None = None) -> DeploymentHandle:
    """The handle of any deployment. In a replica, `app_name` defaults to its own application."""
    if app_name is None:
        app_name = _replica.in_process.app_name if _replica.in_process else DEFAULT_APP
    return _handle(checks.text("app_name", app_name), checks.text("deployment_name", deployment_name))

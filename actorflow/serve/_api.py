"""Starting, changing and stopping Serve. Each function blocks, and has an `_async` form for code on an event loop."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actorflow._library import checks, node
from actorflow._library import public as af
from actorflow.exceptions import ActorDiedError, NodeDiedError
from actorflow.serve import _replica
from actorflow.serve._deploying import blocking_call, deploy, deploy_async
from actorflow.serve._deployment import Application, spec_of
from actorflow.serve._discovery import locator, node_task
from actorflow.serve._specs import Target
from actorflow.serve.config import HTTPOptions, as_config
from actorflow.serve.exceptions import ServeError
from actorflow.serve.handle import DeploymentHandle
from actorflow.serve.schema import ServeStatus

DEFAULT_APP = "default"
_STATUS_TRIES = 10


@node_task
async def start_serve(http: HTTPOptions, required: list[str], announce: bool) -> str:
    """Start Serve and return its URL. If it already runs, it must have the same values for the `required` options."""
    controller = await locator().start(http, announce)
    running, url = await controller.address.remote()
    for name in required:
        if getattr(http, name) != getattr(running, name) and (name != "port" or http.port):
            raise ValueError(f"Serve already runs with {name}={getattr(running, name)!r}; shut it down to change that")
    return str(url)


@node_task
async def _delete(name: str) -> None:
    if controller := await locator().find_own():
        await controller.delete.remote(name)


@node_task
async def shut_down(anywhere: bool) -> bool:
    """Shut down this node's Serve, or with `anywhere` any on its store. Returns False if none ran."""
    return await locator().shut_down(anywhere)


@node_task
async def _status() -> ServeStatus:
    """Ask the controller. It asks again if that is lost during the call, since a cluster's comes back."""
    for _ in range(_STATUS_TRIES):
        locator().clear_cache()
        with suppress(ActorDiedError, NodeDiedError):
            controller = await locator().find()
            return await controller.status.remote() if controller else ServeStatus()
        await asyncio.sleep(0.1)
    raise ServeError("Serve's controller does not answer; see `actorflow status`")


@node_task
async def _require(app: str, deployment: str | None) -> None:
    await (await locator().require()).require.remote(app, deployment)


@node_task
async def _until_shut_down() -> None:
    with suppress(ActorDiedError, NodeDiedError, ServeError):
        await (await locator().require()).live.remote()


def _http_options(
    given: HTTPOptions | Mapping[str, Any] | None, others: dict[str, Any]
) -> tuple[HTTPOptions, list[str]]:
    """Check the arguments of `start`. Returns the options, and the names of those that the user gave."""
    unknown = [name for name, value in others.items() if value is not None]
    checks.refuse_unknown(unknown, ["http_options"], "serve.start")
    http = as_config(HTTPOptions, "http_options", given or {})
    return http, list(dataclasses.asdict(given) if isinstance(given, HTTPOptions) else given or ())


def start(*, http_options: HTTPOptions | Mapping[str, Any] | None = None, **others: Any) -> str:
    """Start the HTTP proxy, and give its URL. `run` does so too, on 127.0.0.1:8000."""
    http, required = _http_options(http_options, others)
    return blocking_call("start", lambda: start_serve.remote(http, required, False))


async def start_async(*, http_options: HTTPOptions | Mapping[str, Any] | None = None, **others: Any) -> str:
    """`start`, for code on an event loop."""
    node.refuse_in_body("serve.start_async")
    http, required = _http_options(http_options, others)
    return await start_serve.remote(http, required, False)


def run(
    target: Application, blocking: bool = False, name: str = DEFAULT_APP, route_prefix: str | None = "/"
) -> DeploymentHandle:
    """Run an application, or update the one of this name, and give its handle once all its replicas have started.

    Raises `DeploymentFailedError` if they do not, and then an earlier version goes on serving. With `route_prefix=None`
    it takes no HTTP requests. With `blocking`, this returns only on Ctrl-C, which deletes it, or when Serve shuts down.
    """
    handle = deploy(spec_of(target, name, route_prefix))
    if blocking:
        try:
            af.get(_until_shut_down.remote())
        except KeyboardInterrupt:
            delete(name)
    return handle


async def run_async(target: Application, name: str = DEFAULT_APP, route_prefix: str | None = "/") -> DeploymentHandle:
    """`run`, for code on an event loop."""
    node.refuse_in_body("serve.run_async")
    return await deploy_async(spec_of(target, name, route_prefix))


def status() -> ServeStatus:
    """The proxy's URL, and the state of each application and its deployments."""
    return blocking_call("status", _status.remote)


async def status_async() -> ServeStatus:
    """`status`, for code on an event loop."""
    return await _status.remote()


def delete(name: str) -> None:
    """Remove an application, if it exists, once the requests that it has taken are answered."""
    checks.text("name", name)
    blocking_call("delete", lambda: _delete.remote(name))


async def delete_async(name: str) -> None:
    """`delete`, for code on an event loop."""
    await _delete.remote(checks.text("name", name))


def shutdown() -> None:
    """Delete every application and close the proxy. On a cluster, they do not come back."""
    if af.is_initialized():
        blocking_call("shutdown", lambda: shut_down.remote(False))


async def shutdown_async() -> None:
    """`shutdown`, for code on an event loop."""
    if af.is_initialized():
        await shut_down.remote(False)


def _handle(app: str, deployment: str | None) -> DeploymentHandle:
    """A handle of a deployment that must exist. Where checking that would block a loop, its first call fails."""
    if not (_replica.in_process or node.is_on_loop()):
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

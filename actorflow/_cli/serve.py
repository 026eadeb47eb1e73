"""`actorflow serve ...`"""

from __future__ import annotations

import dataclasses
import importlib
import os
import signal
import sys
from typing import Annotated, Any

import typer

import actorflow as af
from actorflow._cli import common
from actorflow._cli.common import Json, Storage
from actorflow._format.errors import printable

app = common.group("Run and watch HTTP deployments.")


def _serve() -> Any:
    try:
        return importlib.import_module("actorflow.serve")
    except ModuleNotFoundError as error:
        common.fail(error)


def _application(target: str, serve: Any) -> Any:
    module, _, name = target.rpartition(":" if ":" in target else ".")
    if not (module and name):
        raise ValueError(f"{target!r} does not name an application; write MODULE:NAME, as in main:app")
    if (found := getattr(common.import_module(module.removesuffix(".py").replace(os.sep, ".")), name, None)) is None:
        common.fail(f"the module {module} has no attribute {name!r}")
    return found.bind() if isinstance(found, serve.Deployment) else found


@app.command()
def run(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="What a deployment's .bind() gave.")],
    name: Annotated[str, typer.Option(help="The application's name.")] = "default",
    route_prefix: Annotated[str, typer.Option(help="The path under which it answers.")] = "/",
    host: Annotated[str | None, typer.Option(help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
    app_dir: Annotated[str, typer.Option(help="Where to look for the module.")] = ".",
    address: Annotated[str | None, typer.Option(help='Deploy on the cluster of this store, or "auto".')] = None,
    blocking: Annotated[
        bool, typer.Option("--blocking/--non-blocking", help="Stay until Ctrl-C, which deletes the application.")
    ] = True,
    storage: Storage = None,
) -> None:
    """Run an application, in this process or on a cluster."""
    serve = _serve()
    if not (blocking or address):
        common.fail("without a cluster the application ends with this command, so --non-blocking needs --address", 2)
    common.import_from_here()
    sys.path.insert(0, os.path.abspath(app_dir))
    with common.node(storage, address=address):
        from actorflow.serve._api import start_serve

        application = _application(target, serve)
        given = {option: value for option, value in (("host", host), ("port", port)) if value is not None}
        af.get(start_serve.remote(serve.HTTPOptions(**given), list(given), True))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.run(application, blocking, name, route_prefix)


@app.command()
def status(as_json: Json = False, storage: Storage = None) -> None:
    """Show the applications of a cluster, or of `actorflow serve run`."""
    serve = _serve()
    with common.node(storage):
        found = serve.status()
        if as_json:
            return common.print_json(dataclasses.asdict(found))
        print(f"Serve listens at {found.url}" if found.url else "Serve is not running.")
        rows = [
            (name, app.route_prefix, app.status, own, d.status, d.replicas, d.ongoing_requests, d.queued_requests)
            for name, app in found.applications.items()
            for own, d in app.deployments.items()
        ]
        if rows:
            headings = ("APPLICATION", "ROUTE", "STATUS", "DEPLOYMENT", "HEALTH", "REPLICAS", "ONGOING", "QUEUED")
            common.print_table(headings, rows)
        for name, application in found.applications.items():
            for message in application.messages:
                print(printable(f"\n{name}: {message}"))
    return None


@app.command()
def shutdown(
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Delete every application, once its requests are answered, and close the proxy."""
    _serve()
    with common.node(storage):
        from actorflow.serve._api import shut_down

        stopped = af.get(shut_down.remote(True))
        said = "Serve was shut down." if stopped else "Serve is not running."
        common.print_json({"stopped": stopped}) if as_json else print(said)

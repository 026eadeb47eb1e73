"""`actorflow dashboard`"""

from __future__ import annotations

import os
import signal
from typing import Annotated, Any

import typer

from actorflow._cli import common
from actorflow._cli.common import Storage

app = common.group()
PORT = 8265


@app.command()
def dashboard(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help=f"[default: {PORT}, else a free one]")] = None,
    module: Annotated[
        str | None, typer.Option("--app", metavar="MODULE", help="Let the API start this module's workflows.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Serve the dashboard, the JSON API and the metrics, and print a link with the token.

    The token is $ACTORFLOW_DASHBOARD_TOKEN, or else a new one each time.
    """
    import asyncio
    import secrets

    from actorflow import web

    # Out of the environment, which the runs that are resumed from here inherit.
    token = os.environ.pop("ACTORFLOW_DASHBOARD_TOKEN", "").strip() or secrets.token_urlsafe(24)
    with common.errors_reported():
        application = web.dashboard(token)
        web.setup(application, storage=storage or common.storage_before_command, adopt=False, log_to_driver=False)
        if module:
            common.import_module(module)
        asyncio.run(_serve(application, host, port, token))


async def _serve(application: Any, host: str, port: int | None, token: str) -> None:
    import asyncio

    from aiohttp import web
    from yarl import URL

    from actorflow._cluster.survey import live_nodes
    from actorflow._http import server_log
    from actorflow.workflow._bridge import on_node

    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    runner = web.AppRunner(
        application, logger=server_log, access_log=None, handler_cancellation=True, shutdown_timeout=5
    )
    await runner.setup()
    try:
        await on_node(live_nodes)  # A store that cannot be used is reported now, and not page by page.
        for choice in (PORT, 0) if port is None else (port,):
            try:
                await web.TCPSite(runner, host, choice).start()
                break
            except OSError as error:
                if port is not None or not choice:
                    common.fail(f"cannot listen on {host}, port {choice}: {error.strerror}")
        address, chosen = runner.addresses[0][:2]
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        link = URL.build(scheme="http", host=shown, port=chosen, path="/", query={"token": token})
        print(f"The dashboard is at {link}", flush=True)
        await stopped.wait()
    finally:
        await runner.cleanup()

"""Putting the node and the dashboard into an aiohttp application."""

from __future__ import annotations

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from aiohttp import web

from actorflow._start import Node
from actorflow.web import _api, _guard, _metrics, _pages


def setup(app: web.Application, **node_options: Any) -> None:
    """Run an `af.Node` with these options for as long as `app` runs.

    Call it after adding the `cleanup_ctx` entries whose clients your steps use, so that those outlive the node.
    """

    async def keep_node(app: web.Application) -> AsyncIterator[None]:
        async with Node(**node_options):  # Made here, so that workers forked from one app share nothing.
            yield

    app.cleanup_ctx.append(keep_node)


def dashboard(token: str) -> web.Application:
    """The pages, the JSON API and the metrics of this process's store: `app.add_subapp("/admin", dashboard(token))`.

    Whoever has the token can read, start and steer every run. A browser brings it once, as `?token=`, and a program as
    `Authorization: Bearer`.
    """
    app = web.Application(middlewares=[_guard.Guard(token).check, _guard.report_errors])
    app.on_response_prepare.append(_guard.add_headers)
    app.add_routes([*_pages.routes, *_api.routes, web.get("/metrics", _metrics.scrape)])
    app[_api.waiting] = set()
    app.on_shutdown.append(_api.dismiss_waiting)
    app.router.add_static("/static", Path(__file__).with_name("static"))
    return app

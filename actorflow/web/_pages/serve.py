"""Serve's applications and their deployments."""

from __future__ import annotations

import asyncio
import importlib
from typing import Any

from aiohttp import web

from actorflow.web._render import page


@page("serve", "serve.html", nav="Serve")
async def applications(request: web.Request) -> dict[str, Any]:
    try:
        serve = await asyncio.to_thread(importlib.import_module, "actorflow.serve")
    except ModuleNotFoundError as error:
        return {"found": None, "absence": str(error)}
    return {"found": await serve.status_async(), "absence": "Serve is not running."}

"""Expense claims on aiohttp, with the dashboard mounted at /admin.

    python examples/aiohttp_app.py
    curl -X PUT 'localhost:8080/claims/taxi?euros=240'

Open the link that it prints, and send the claim `true` on the topic `approved`. Stop and start the server meanwhile.
"""

import os
import secrets

from aiohttp import web

import actorflow as af
from actorflow import workflow


@af.remote
async def pay(euros: int) -> str:
    return f"paid {euros} euros"


@workflow.define(name="claim")
async def claim(euros: int) -> str:
    if euros > 100 and not await workflow.receive("approved"):
        return "refused"
    return await pay.remote(euros)


async def submit(request: web.Request) -> web.Response:
    if not (euros := request.query.get("euros", "")).isdecimal():
        raise web.HTTPBadRequest(text="give ?euros= as a whole number")
    try:
        run = await claim.options(workflow_id=request.match_info["name"]).start(int(euros))
    except workflow.WorkflowConflictError as error:
        raise web.HTTPConflict(text=str(error)) from None
    return web.json_response({"id": run.id}, status=202)


if __name__ == "__main__":
    token, port = secrets.token_urlsafe(), int(os.environ.get("PORT", 8080))
    app = web.Application()
    app.router.add_put("/claims/{name}", submit)
    app.add_subapp("/admin", af.web.dashboard(token=token))
    af.web.setup(app)
    link = f"The dashboard is at http://127.0.0.1:{port}/admin/?token={token}"
    web.run_app(app, host="127.0.0.1", port=port, print=lambda _: print(link, flush=True))

"""Workflows, and servers around them, for the tests of the web."""

import asyncio
import dataclasses
import socket
from contextlib import asynccontextmanager
from datetime import date
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from support import eventually

import actorflow as af
from actorflow import workflow

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKEN = "a-token-for-these-tests"
MARKUP = """<img src=x onerror="window.broken=1"></pre><script>window.broken=1</script>&amp;'{{7*7}}"""
fixed = set()


@dataclasses.dataclass
class Parcel:
    grams: int
    due: date


@af.remote(retry_exceptions=True, max_retries=1, retry_delay=0)
async def repeat(value):
    if workflow.current().attempt == 1:
        raise ConnectionError("the first try")
    return value


@af.remote
async def break_down(message):
    if workflow.current().workflow_id not in fixed:
        raise RuntimeError(message)
    return "fixed"


@workflow.define
async def weigh(parcel: Parcel, *extra: date, note: "Unknown" = None):  # noqa: F821
    return {"parcel": parcel, "weekday": parcel.due.weekday(), "extra": [day.year for day in extra], "note": note}


@workflow.define
async def approval(value=None):
    await workflow.publish("asked", await repeat.remote(value))
    return await workflow.receive("answer")


@workflow.define
async def fragile(message):
    return await break_down.remote(message)


@workflow.define
async def relay():
    while (value := await workflow.receive("say")) is not None:
        await workflow.emit("said", value)


@workflow.define
async def instant(value=None):
    return value


@asynccontextmanager
async def serving(**node_options):
    """A client, with the token, of an application that has the dashboard at /admin."""
    app = web.Application(client_max_size=1 << 30)
    app.add_subapp("/admin", af.web.dashboard(TOKEN))
    af.web.setup(app, **node_options)
    async with TestClient(TestServer(app), headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        yield client


async def waits(workflow_id, topic):
    async def is_waiting():
        return (await workflow.handle(workflow_id).info()).waiting_for == topic

    await eventually(is_waiting)


async def settled(run):
    await asyncio.gather(run.result(), return_exceptions=True)
    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]

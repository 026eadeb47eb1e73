"""actorflow behind HTTP: requests that start runs, and the dashboard's pages over a large store."""

import uvloop
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from definitions import on_node, sequence
from growth_store import fill_with_finished_runs
from http_load import requests_per_second
from measuring import duration_async, expect, main

import actorflow as af

TOKEN = "a-token-for-the-benchmark"


async def http_starts(clients, count):
    return await requests_per_second(
        lambda name: sequence.options(workflow_id=name).start(1), lambda run: run.result(), clients, count
    )


async def pages(size):
    await fill_with_finished_runs(size)
    (app := web.Application()).add_subapp("/admin", af.web.dashboard(TOKEN))
    async with TestClient(TestServer(app), headers={"Authorization": f"Bearer {TOKEN}"}) as client:

        async def milliseconds(path):
            async def fetch():
                async with client.get(f"/admin/{path}") as response:
                    await response.read()
                    expect(response.status, 200)

            return await duration_async(fetch, rounds=50) * 1e3

        return {
            "value": await milliseconds(""),
            "old runs": await milliseconds("?after=item-100"),
            "by status": await milliseconds("?status=failed"),
            "one run": await milliseconds("run?id=item-0"),
            "metrics": await milliseconds("metrics"),
        }


if __name__ == "__main__":
    main(globals(), lambda work: uvloop.run(on_node(work)))

import os

import pytest
from aiohttp.test_utils import TestClient, TestServer

import actorflow as af
from actorflow import serve, web
from actorflow.serve.exceptions import DeploymentFailedError


async def test_the_dashboard_shows_deployments_and_their_errors_as_text():
    @serve.deployment(actor_options={"mode": "loop"}, max_constructor_retry_count=1)
    class Here:
        def __init__(self, fault):
            if fault:
                raise ValueError(fault)

        async def __call__(self):
            return os.getpid()

    async with af.Node(), TestClient(TestServer(web.dashboard("t" * 32))) as client:

        async def page():
            return await (await client.get("/serve", headers={"Authorization": f"Bearer {'t' * 32}"})).text()

        assert "Serve is not running" in await page()
        await serve.start_async(http_options={"port": 0})
        handle = await serve.run_async(Here.bind(None))
        assert await handle.remote() == os.getpid()
        with pytest.raises(DeploymentFailedError):
            await serve.run_async(Here.bind("<script>"), name="<b>", route_prefix=None)
        text = await page()
        assert all(part in text for part in ("1/1", "Healthy", "Deploy failed", "&lt;b&gt;", "ValueError: &lt;script"))

import asyncio
import math
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

import actorflow as af
from actorflow import train, tune

TOKEN, NAME = "a-token-for-these-tests", "<b>&#?"


def objective(config):
    for step in range(3):
        yield {"<i>score": [1, math.nan, 3, 2][config["n"]] * step, "text": "<script>"}


def search():
    space = {"n": tune.grid_search(range(4)), "<u>": "<u>"}
    settings = tune.TuneConfig(metric="<i>score", mode="max")
    tune.Tuner(objective, param_space=space, tune_config=settings, run_config=tune.RunConfig(NAME, verbose=0)).fit()


def training():
    def loop():
        for loss in (4, 3, 0):
            train.report({"loss": loss})
        raise ValueError("<script>")

    with pytest.raises(train.TrainingFailedError):
        train.DataParallelTrainer(loop, run_config=train.RunConfig(NAME, verbose=0)).fit()


async def test_the_dashboard_lists_and_plots_runs_and_keeps_their_text_as_text():
    app = web.Application()
    app.add_subapp("/admin", af.web.dashboard(TOKEN))
    af.web.setup(app, num_cpus=1)
    async with TestClient(TestServer(app), headers={"Authorization": f"Bearer {TOKEN}"}) as client:

        async def page(path, status=200):
            async with client.get(path) as response:
                assert response.status == status
                text = await response.text()
                assert not re.search("<(b|i|u|script)>", text)
                return text

        async def only_run(listing):
            [link] = re.findall(r'href="([^"]+)">&lt;b&gt;', await page(listing))
            text = await page(link)
            lines = {name: points for points, name in re.findall(r'points="([^"]+)"><title>([^<]+)', text)}
            return text, lines

        assert "No searches yet" in await page("/admin/tune")
        with pytest.raises(RuntimeError, match="to_thread"):
            search()
        await asyncio.to_thread(search)
        await asyncio.to_thread(training)
        text, lines = await only_run("/admin/tune")
        assert "4 of 4 trials done, best &lt;i&gt;score 6" in text
        assert lines["best so far"].startswith("0.0,170.0 346.7,0.0 520.0,0.0")
        assert lines["each trial"].startswith("0.0,170.0 346.7,0.0 520.0,85.0")
        text, lines = await only_run("/admin/train")
        assert "rank 0 failed: ValueError: &lt;script&gt;" in text
        assert next(iter(lines.values())).startswith("0.0,0.0 260.0,42.5 520.0,170.0")
        await page("/admin/training?id=other", 404)

"""Ten thousand random bodies that fail, and are resumed, retried and forked with and without edits."""

import logging

from replay.generated_recoveries import check

import actorflow as af


async def test_many_generated_recoveries(caplog):
    caplog.set_level(logging.CRITICAL, "actorflow")
    async with af.Node():
        counts = await check(range(1000, 11_000))
    print(counts)
    assert counts["forks"] == 10_000

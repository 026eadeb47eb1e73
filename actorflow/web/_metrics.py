"""`/metrics`: gauges of the whole store, beside whatever this process has in prometheus-client's registry."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp import web
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from actorflow._cluster.survey import live_nodes
from actorflow._store.queries import overview
from actorflow.web._render import read
from actorflow.workflow._bridge import on_node

# Finished runs pile up for ever and need nobody's attention, so they are not counted.
_STORED = ("PENDING", "RUNNING", "BLOCKED", "FAILED")
MOST = 100_000


class _Reading(NamedTuple):
    runs: Counter[str]
    queues: list[overview.QueueLoad]
    roles: Counter[str]

    def collect(self) -> Iterator[Metric]:
        runs = GaugeMetricFamily("actorflow_runs", "Runs in the store.", labels=["status"])
        for status in (*_STORED, "RESUMABLE"):
            runs.add_metric([status], self.runs[status])
        queues = GaugeMetricFamily("actorflow_queue_entries", "Runs and steps in a queue.", labels=["queue", "state"])
        for queue in self.queues:
            queues.add_metric([queue.name, "running"], queue.running)
            queues.add_metric([queue.name, "waiting"], queue.waiting)
        nodes = GaugeMetricFamily("actorflow_nodes", "Live nodes of the store.", labels=["role"])
        for role in ("app", "script", "manager", "server", "context"):
            nodes.add_metric([role], self.roles[role])
        yield from (runs, queues, nodes, *REGISTRY.collect())


async def scrape(request: web.Request) -> web.Response:
    runs, _ = await read((Counter(), set()), overview.counts, _STORED, MOST)
    roles = Counter(node.role for node in await on_node(live_nodes))
    text = await asyncio.to_thread(generate_latest, _Reading(runs, await read([], overview.queue_loads, MOST), roles))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

"""Searches and training runs: their lists, and one run with its plots."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from actorflow._core import options as opts
from actorflow._trials import ledger, tables
from actorflow._trials.record import TRAIN, TUNE, Record, Trial
from actorflow._trials.values import flat, score
from actorflow.web._render import page
from actorflow.workflow._bridge import on_node

PAGE = 50
LINES = 8
PLOTS = 12


async def _runs(request: web.Request, kind: str) -> dict[str, Any]:
    found = await on_node(ledger.list_runs, kind, PAGE + 1, request.query.get("after") or None)
    rows = [(run, tables.progress_of(run.facts)) for run in found[:PAGE]]
    return {"rows": rows, "older": found[PAGE - 1].id if len(found) > PAGE else None}


def _over_reports(record: Record, trials: list[Trial]) -> dict[str, dict[str, Any]]:
    """For each metric, a line for each trial."""
    reports = {str(trial): [flat(metrics) for metrics, _ in trial.reports] for trial in trials}
    names = tables.columns((report for line in reports.values() for report in line), record.metric, PLOTS)
    return {
        name: {
            trial: [(at, score(report, name)) for at, report in enumerate(line, 1)] for trial, line in reports.items()
        }
        for name in names
    }


async def _run(request: web.Request, kind: str) -> dict[str, Any]:
    run, record = await on_node(ledger.read_run, kind, opts.text("id", request.query.get("id", "")))
    return {
        "run": run,
        "record": record,
        "progress": tables.progress_of(run.facts),
        "error": tables.error_of(run, record),
    }


@page("tune", "searches.html", nav="Tune", place=60)
async def searches(request: web.Request) -> dict[str, Any]:
    return await _runs(request, TUNE)


@page("train", "trainings.html", nav="Train", place=61)
async def trainings(request: web.Request) -> dict[str, Any]:
    return await _runs(request, TRAIN)


@page("search", "search.html")
async def search(request: web.Request) -> dict[str, Any]:
    values = await _run(request, TUNE)
    record, points = values["record"], values["record"].best_over_trials()
    best = record.ranked()[:PAGE]
    progress = {"best so far": [(n, so_far) for n, _, so_far in points], "each trial": [point[:2] for point in points]}
    return values | {
        "best": progress,
        "plots": _over_reports(record, best[:LINES]),
        "table": tables.of_trials(record, best),
    }


@page("training", "training.html")
async def training(request: web.Request) -> dict[str, Any]:
    values = await _run(request, TRAIN)
    trials = values["record"].trials
    table = tables.of_reports(trials[0], PAGE) if trials else [[]]
    return values | {"plots": _over_reports(values["record"], trials), "table": table}

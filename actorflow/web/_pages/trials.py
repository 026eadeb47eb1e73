"""Searches and training runs: their lists, and one run with its plots."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web

from actorflow._model import options as opts
from actorflow._trials import reader, tables
from actorflow._trials.state import TRAIN, TUNE, ExperimentState, Trial
from actorflow._trials.values import flat, score
from actorflow.web._render import page
from actorflow.workflow._bridge import on_node

PAGE = 50
LINES = 8
PLOTS = 12


async def _runs(request: web.Request, kind: str) -> dict[str, Any]:
    found = await on_node(reader.list_runs, kind, PAGE + 1, request.query.get("after") or None)
    rows = [(run, tables.progress_of(run.facts)) for run in found[:PAGE]]
    return {"rows": rows, "older": found[PAGE - 1].id if len(found) > PAGE else None}


def _line(reports: list[dict[str, Any]], name: str) -> list[tuple[int, float | None]]:
    return [(at, score(report, name)) for at, report in enumerate(reports, 1) if name in report]


def _over_reports(state: ExperimentState, trials: list[Trial]) -> dict[str, dict[str, Any]]:
    """For each metric, a line for each trial."""
    reports = {str(trial): [flat(metrics) for metrics, _ in trial.reports] for trial in trials}
    names = tables.columns((report for line in reports.values() for report in line), state.metric, PLOTS)
    return {name: {trial: _line(line, name) for trial, line in reports.items()} for name in names}


async def _run(request: web.Request, kind: str, figures: Callable[[ExperimentState], dict[str, Any]]) -> dict[str, Any]:
    run, state = await on_node(reader.read_run, kind, opts.text("id", request.query.get("id", "")))
    about = {"run": run, "state": state, "progress": tables.progress_of(run.facts)}
    # On a thread, since a search may be long and the loop may be an application's.
    return about | await asyncio.to_thread(lambda: figures(state) | {"error": tables.error_of(run, state)})


@page("tune", "searches.html", nav="Tune", place=60)
async def searches(request: web.Request) -> dict[str, Any]:
    return await _runs(request, TUNE)


@page("train", "trainings.html", nav="Train", place=61)
async def trainings(request: web.Request) -> dict[str, Any]:
    return await _runs(request, TRAIN)


def _of_search(state: ExperimentState) -> dict[str, Any]:
    best, points = state.ranked()[:PAGE], state.best_over_trials()
    progress = {"best so far": [(n, so_far) for n, _, so_far in points], "each trial": [point[:2] for point in points]}
    return {"best": progress, "plots": _over_reports(state, best[:LINES]), "table": tables.of_trials(state, best)}


def _of_training(state: ExperimentState) -> dict[str, Any]:
    table = tables.of_reports(state.trials[0], PAGE) if state.trials else [[]]
    return {"plots": _over_reports(state, state.trials), "table": table}


@page("search", "search.html")
async def search(request: web.Request) -> dict[str, Any]:
    return await _run(request, TUNE, _of_search)


@page("training", "training.html")
async def training(request: web.Request) -> dict[str, Any]:
    return await _run(request, TRAIN, _of_training)

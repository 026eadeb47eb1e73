"""An experiment as text and tables, for the progress display, the command line and the dashboard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from actorflow._library.reporting import printable
from actorflow._trials.checkpoint import path_of
from actorflow._trials.events import ERROR
from actorflow._trials.reader import Overview
from actorflow._trials.state import ExperimentState, Statistics, Trial
from actorflow._trials.values import flat

# What a search adds to every report.
AUTOMATIC = ("training_iteration", "time_total_s", "time_this_iter_s", "timestamp")


def brief(value: object) -> str:
    """A value as one line of at most 40 characters."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return printable(text if len(text) <= 40 else f"{text[:37]}...").replace("\n", "\\n")


def pairs(values: Mapping[str, Any]) -> str:
    """The likes of `loss=0.1 epoch=3`."""
    return " ".join(f"{brief(name)}={brief(value)}" for name, value in flat(values).items() if name not in AUTOMATIC)


def columns(rows: Iterable[Mapping[str, Any]], first: str | None, most: int | None) -> list[str]:
    """At most `most` of the names in these rows, beginning with `first`."""
    names = dict.fromkeys(name for row in rows for name in row if name not in AUTOMATIC)
    return sorted(names, key=lambda name: name != first)[:most]


def _cells(values: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    """The values under these names. A missing one is blank, to tell it from None, which a config may hold."""
    return [values.get(name, "") for name in names]


def of_trials(state: ExperimentState, trials: Sequence[Trial], most: int | None = None) -> list[list[str]]:
    """The headings, then a row for each trial, with at most `most` parameters and as many metrics."""
    configs = [flat(trial.shown_config) for trial in trials]
    results = [flat(trial.reports[-1].shown) if trial.reports else {} for trial in trials]
    parameters, metrics = columns(configs, None, most), columns(results, state.metric, most)
    rows = [["TRIAL", "STATUS", *map(brief, parameters), "REPORTS", *map(brief, metrics)]]
    for trial, config, result in zip(trials, configs, results, strict=True):
        values = [*_cells(config, parameters), len(trial.reports), *_cells(result, metrics)]
        rows.append([trial.trial_id, trial.status, *map(brief, values)])
    return rows


def of_reports(trial: Trial, last: int | None = None, most: int | None = None) -> list[list[str]]:
    """The headings, then a row for each of the `last` reports, with at most `most` metrics."""
    start = max(len(trial.reports) - last, 0) if last else 0
    results = [flat(report.shown) for report in trial.reports[start:]]
    metrics = columns(results, None, most)
    saved = {at: number for number, at in trial.checkpoints.items()}
    rows: list[list[Any]] = [
        [at + 1, *_cells(result, metrics), saved.get(at, "")] for at, result in enumerate(results, start)
    ]
    return [["REPORT", *map(brief, metrics), "CHECKPOINT"], *(list(map(brief, row)) for row in rows)]


def progress_of(statistics: Statistics) -> str:
    """How far an experiment has got, in one line."""
    if "reports" in statistics:
        return f"report {statistics['reports']}: {pairs(statistics['metrics'])}"[:200] if statistics["reports"] else ""
    if "done" not in statistics:
        return ""
    total, failed, best = statistics["total"], statistics["failed"], statistics["best"]
    text = f"{statistics['done']}{f' of {total}' if total else ''} trials done{f', {failed} failed' if failed else ''}"
    return text if best is None else f"{text}, best {brief(statistics['metric'])} {brief(best)}"


def error_of(run: Overview, state: ExperimentState) -> str | None:
    """The run's own error, or else that of its first failed trial."""
    faults = (f"{trial} failed:\n{trial.fault.text}" for trial in state.trials if trial.status == ERROR and trial.fault)
    return run.run_error or next(faults, None)


def as_data(trial: Trial) -> dict[str, object]:
    """A trial as `--json` prints it."""
    return {
        "trial_id": trial.trial_id,
        "status": trial.status,
        "config": trial.shown_config,
        "num_failures": trial.num_failures,
        "error": trial.fault and trial.fault.text,
        "checkpoints": [path_of(trial.path, number) for number in trial.checkpoints],
        "reports": [report.shown for report in trial.reports],
    }

"""A record as text and tables, for the progress display, the command line and the dashboard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from actorflow._format.errors import printable
from actorflow._trials.checkpoint import path_of
from actorflow._trials.events import Overview
from actorflow._trials.state import ERROR, ExperimentState, Trial
from actorflow._trials.values import flat

# What a search adds to every report.
AUTOMATIC = ("training_iteration", "time_total_s", "time_this_iter_s", "timestamp")


def brief(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return printable(text if len(text) <= 40 else f"{text[:37]}...").replace("\n", "\\n")


def pairs(values: Mapping[str, Any]) -> str:
    return " ".join(f"{brief(name)}={brief(value)}" for name, value in flat(values).items() if name not in AUTOMATIC)


def columns(rows: Iterable[Mapping[str, Any]], first: str | None, most: int | None) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row if name not in AUTOMATIC)
    return sorted(names, key=lambda name: name != first)[:most]


def _cells(values: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    """A missing value is blank, to tell it from None, which a space may well hold."""
    return [values.get(name, "") for name in names]


def of_trials(record: ExperimentState, trials: Sequence[Trial], most: int | None = None) -> list[list[str]]:
    """The headings, then a row for each trial, with at most `most` parameters and as many metrics."""
    configs = [flat(trial.shown_config) for trial in trials]
    results = [flat(trial.reports[-1][0]) if trial.reports else {} for trial in trials]
    parameters, metrics = columns(configs, None, most), columns(results, record.metric, most)
    rows = [["TRIAL", "STATUS", *map(brief, parameters), "REPORTS", *map(brief, metrics)]]
    for trial, config, result in zip(trials, configs, results, strict=True):
        values = [*_cells(config, parameters), len(trial.reports), *_cells(result, metrics)]
        rows.append([trial.trial_id, trial.status, *map(brief, values)])
    return rows


def of_reports(trial: Trial, last: int | None = None, most: int | None = None) -> list[list[str]]:
    start = max(len(trial.reports) - last, 0) if last else 0
    results = [flat(metrics) for metrics, _ in trial.reports[start:]]
    metrics, saved = columns(results, None, most), {at: number for number, at in trial.checkpoints.items()}
    rows: list[list[Any]] = [
        [at + 1, *_cells(result, metrics), saved.get(at, "")] for at, result in enumerate(results, start)
    ]
    return [["REPORT", *map(brief, metrics), "CHECKPOINT"], *(list(map(brief, row)) for row in rows)]


def progress_of(facts: Mapping[str, Any]) -> str:
    """One line from a run's `facts`."""
    if "reports" in facts:
        return f"report {facts['reports']}: {pairs(facts['metrics'])}"[:200] if facts["reports"] else ""
    if "done" not in facts:
        return ""
    total, failed, best = facts["total"], facts["failed"], facts["best"]
    text = f"{facts['done']}{f' of {total}' if total else ''} trials done{f', {failed} failed' if failed else ''}"
    return text if best is None else f"{text}, best {brief(facts['metric'])} {brief(best)}"


def error_of(run: Overview, record: ExperimentState) -> str | None:
    """The run's own error, or else that of its first failed trial."""
    faults = (
        f"{trial} failed:\n{trial.fault.text}" for trial in record.trials if trial.status == ERROR and trial.fault
    )
    return run.run_error or next(faults, None)


def as_data(trial: Trial) -> dict[str, Any]:
    return {
        "trial_id": trial.trial_id,
        "status": trial.status,
        "config": trial.shown_config,
        "num_failures": trial.num_failures,
        "error": trial.fault and trial.fault.text,
        "checkpoints": [path_of(trial.path, number) for number in trial.checkpoints],
        "reports": [metrics for metrics, _ in trial.reports],
    }

"""`actorflow tune ...` and `actorflow train ...`"""

from __future__ import annotations

import math
from typing import Annotated, Any

import typer

from actorflow._cli import common
from actorflow._cli.common import Json, Storage
from actorflow._wire.errors import printable

tune = common.group("See searches and their trials.")
train = common.group("See training runs and their reports.")
Name = Annotated[str, typer.Argument(help="Its name, or the id of its workflow.")]
Limit = Annotated[int, typer.Option(min=1, help="At most this many.")]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _list(kind: str, limit: int, as_json: bool, storage: str | None) -> None:
    with common.node(storage):
        from actorflow._trials import ledger, tables

        runs = common.ask(ledger.list_runs, kind, limit)
        if as_json:
            common.print_json([_finite(vars(run)) for run in runs])
        elif runs:
            rows = [
                (r.name, r.run_status, r.started_at, r.elapsed, tables.progress_of(r.facts), r.status_detail)
                for r in runs
            ]
            common.print_table(("NAME", "STATUS", "STARTED", "TIME", "PROGRESS", "DETAIL"), rows)
        else:
            print("No runs.")


def _show(kind: str, name: str, limit: int, as_json: bool, storage: str | None) -> None:
    with common.node(storage):
        from actorflow._trials import ledger, tables

        run, record = common.ask(ledger.read_run, kind, name)
        if as_json:
            trials = list(map(tables.as_data, record.trials))
            return common.print_json(_finite(vars(run) | {"trials": trials}))
        facts = {"Name": run.name, "Status": run.run_status, "Detail": run.status_detail, "Started": run.started_at}
        facts |= {"Progress": tables.progress_of(run.facts), "Failed rank": run.failed_rank, "Files": run.path}
        for label, value in (facts | {"Workflow": run.id}).items():
            if value not in (None, ""):
                print(f"{label + ':':13}{common.cell(value)}")
        if record.trials:
            is_search = kind == "tune"
            count = len(record.trials if is_search else record.trials[0].reports)
            table = (
                tables.of_trials(record, record.ranked()[:limit])
                if is_search
                else tables.of_reports(record.trials[0], limit)
            )
            if count:
                print()
                common.print_table(table[0], table[1:])
            if count > limit:
                print(f"({count - limit:,} more; raise --limit to see them)")
        if error := tables.error_of(run, record):
            print(f"\n{printable(error).rstrip()}")
    return None


@tune.command("list")
def list_searches(limit: Limit = 100, as_json: Json = False, storage: Storage = None) -> None:
    """List searches, newest first."""
    _list("tune", limit, as_json, storage)


@tune.command("show")
def show_search(name: Name, limit: Limit = 20, as_json: Json = False, storage: Storage = None) -> None:
    """Show a search and its best trials. With --json, every trial and report."""
    _show("tune", name, limit, as_json, storage)


@train.command("list")
def list_trainings(limit: Limit = 100, as_json: Json = False, storage: Storage = None) -> None:
    """List training runs, newest first."""
    _list("train", limit, as_json, storage)


@train.command("show")
def show_training(name: Name, limit: Limit = 20, as_json: Json = False, storage: Storage = None) -> None:
    """Show a training run, its last reports and its error. With --json, every report."""
    _show("train", name, limit, as_json, storage)

"""`actorflow tune ...` and `actorflow train ...`"""

from __future__ import annotations

from typing import Annotated

import typer

from actorflow._cli import common
from actorflow._cli.common import Json, OnRuns, Storage
from actorflow._format.errors import printable

Name = Annotated[str, typer.Argument(help="Its name, or the id of its workflow.")]
Limit = Annotated[int, typer.Option(min=1, help="At most this many.")]


def _list(on_runs: OnRuns, kind: str, limit: int, as_json: bool) -> None:
    from actorflow._trials import reader, tables

    runs = on_runs(reader.list_runs, kind, limit)
    if as_json:
        common.print_json(runs)
    elif runs:
        rows = [
            (r.name, r.run_status, r.started_at, r.elapsed, tables.progress_of(r.facts), r.status_detail) for r in runs
        ]
        common.print_table(("NAME", "STATUS", "STARTED", "TIME", "PROGRESS", "DETAIL"), rows)
    else:
        print("No runs.")


def _show(on_runs: OnRuns, kind: str, name: str, limit: int, as_json: bool) -> None:
    from actorflow._trials import reader, tables

    run, state = on_runs(reader.read_run, kind, name)
    if as_json:
        common.print_json(vars(run) | {"trials": list(map(tables.as_data, state.trials))})
        return
    shown: dict[str, object] = {
        "Name": run.name,
        "Status": run.run_status,
        "Detail": run.status_detail,
        "Started": run.started_at,
    }
    shown |= {"Progress": tables.progress_of(run.facts), "Failed rank": run.failed_rank, "Files": run.path}
    for label, value in (shown | {"Workflow": run.id}).items():
        if value not in (None, ""):
            print(f"{label + ':':13}{common.cell(value)}")
    if kind == "tune":
        count, table = len(state.trials), tables.of_trials(state, state.ranked()[:limit])
    elif state.trials:
        count, table = len(state.trials[0].reports), tables.of_reports(state.trials[0], limit)
    if state.trials and count:
        print()
        common.print_table(table[0], table[1:])
        if count > limit:
            print(f"({count - limit:,} more; raise --limit to see them)")
    if error := tables.error_of(run, state):
        print(f"\n{printable(error).rstrip()}")


def _group(kind: str, about: str, listing: str, showing: str) -> typer.Typer:
    group = common.group(about)

    @group.command("list", help=listing)
    def list_runs(limit: Limit = 100, as_json: Json = False, storage: Storage = None) -> None:
        with common.client(storage) as on_runs:
            _list(on_runs, kind, limit, as_json)

    @group.command(help=showing)
    def show(name: Name, limit: Limit = 20, as_json: Json = False, storage: Storage = None) -> None:
        with common.client(storage) as on_runs:
            _show(on_runs, kind, name, limit, as_json)

    return group


tune = _group(
    "tune",
    "See searches and their trials.",
    "List searches, newest first.",
    "Show a search and its best trials. With --json, every trial and report.",
)
train = _group(
    "train",
    "See training runs and their reports.",
    "List training runs, newest first.",
    "Show a training run, its last reports and its error. With --json, every report.",
)

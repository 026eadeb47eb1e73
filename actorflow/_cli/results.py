"""Waiting for runs on the command line, and printing their results."""

from __future__ import annotations

import sys
from typing import Any

import typer

from actorflow._cli import common
from actorflow._cli.common import OnRuns
from actorflow._format.errors import printable
from actorflow._store.records import Finish


def say(as_json: bool, data: Any, text: str) -> None:
    if as_json:
        common.print_json(data)
    else:
        print(text)


def wait_for(ask: OnRuns, ids: list[str]) -> list[Finish]:
    """Wait for each run to end. On a terminal, a line for each shows how far it is."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from actorflow.exceptions import GetTimeoutError
    from actorflow.workflow._runs.stored_runs import StoredRuns

    console, finishes = Console(stderr=True), list[Finish]()
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        line = progress.add_task("")
        while len(finishes) < len(ids):
            workflow_id = ids[len(finishes)]
            try:
                finishes.append(ask(StoredRuns.finish, workflow_id, None, 0.25 if console.is_terminal else None))
            except GetTimeoutError:
                info, count = ask(StoredRuns.info, workflow_id), ask(StoredRuns.count_steps, workflow_id)
                place = f"{len(finishes) + 1}/{len(ids)} " if len(ids) > 1 else ""
                waits = f", waiting for {info.waiting_for}" if info.waiting_for else ""
                progress.update(line, description=f"{place}{workflow_id}: {info.status}, {count} steps done{waits}")
    return finishes


def report(finishes: list[Finish], as_json: bool, as_list: bool) -> None:
    """Print the results, and exit with 1 if any run has none."""
    from actorflow.workflow._runs.outcomes import value_from

    common.import_from_here()
    values = {finish.id: value_from(finish) for finish in finishes if finish.status == "SUCCESSFUL"}
    if as_json and as_list:
        common.print_json(
            [{"id": f.id, "status": f.status, "result": values.get(f.id), "error": f.error} for f in finishes]
        )
    else:
        for workflow_id, value in values.items():
            say(as_json, value, f"{workflow_id}: " * as_list + printable(str(value)))
    for finish in finishes:
        if finish.id not in values:
            print(f"actorflow: workflow {finish.id!r} is {finish.status}: {finish.error}".rstrip(), file=sys.stderr)
    if len(values) < len(finishes):
        raise typer.Exit(1)

"""`actorflow workflow ...`"""

from __future__ import annotations

import dataclasses
import sys
from typing import Annotated, Any

import typer

import actorflow as af
from actorflow._cli import common
from actorflow._cli.common import Json, Storage, ask, fail
from actorflow._display import gist, parse_since
from actorflow._format.errors import printable
from actorflow._model import options as opts
from actorflow._store.records import ENDED, Topic
from actorflow.exceptions import WorkflowError

app = common.group("List, inspect and steer the runs of workflows.")
# So that an id or a JSON number may begin with a dash.
command = app.command(context_settings={"ignore_unknown_options": True})
Id = Annotated[str, typer.Argument(metavar="ID")]
Detach = Annotated[bool, typer.Option("--detach", help="Do not wait for the result.")]
_STEPS = "a name, a number from `show`, or all. Repeat it, or use commas."
Keep = Annotated[list[str] | None, typer.Option(help=f"A step after the failure whose result stands: {_STEPS}")]
Rerun = Annotated[list[str] | None, typer.Option(help=f"A step to run again, or `this` for a blocking call: {_STEPS}")]


@app.command("list")
def list_runs(
    status: Annotated[list[str] | None, typer.Option(help="Only these; repeat it, or use commas.")] = None,
    name: Annotated[str | None, typer.Option(help="Only the runs of this workflow.")] = None,
    since: Annotated[str | None, typer.Option(help="A duration such as 2h, or a date such as 2027-01-31.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 100,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """List runs, newest first."""
    from actorflow.workflow._handle import search_for

    with common.reader(storage):
        wanted = [part for given in status or () for part in given.split(",")]
        found = ask("find", search_for(status=wanted, name=name, since=since and parse_since(since), limit=limit + 1))
        runs = found[:limit]
        if as_json:
            common.print_json(runs)
        elif runs:
            rows = [
                (r.id, r.name, r.status, r.created_at, common.elapsed(r.started_at, r.ended_at), r.waiting_for)
                for r in runs
            ]
            common.print_table(("ID", "NAME", "STATUS", "CREATED", "TIME", "WAITING FOR"), rows)
        else:
            print("No runs.")
        if len(found) > limit:
            print(f"These are the newest {limit}; --limit shows more.", file=sys.stderr)


@command
def show(workflow_id: Id, as_json: Json = False, storage: Storage = None) -> None:
    """Show a run: its steps with their times and attempts, and its error."""
    with common.reader(storage):
        info, steps = ask("info", _id(workflow_id)), ask("steps", workflow_id)
        if as_json:
            return common.print_json(dataclasses.asdict(info) | {"steps": steps})
        for field, value in vars(info).items():
            if value and field != "error":
                print(f"{field.removesuffix('_at').replace('_', ' '):<12} {common.cell(value)}")
        if steps:
            print()
            rows = [
                (
                    s.index,
                    s.name,
                    f"{s.status} (superseded)" if s.superseded else s.status,
                    s.attempts,
                    s.started_at,
                    common.elapsed(s.started_at, s.ended_at),
                    gist(s.error),
                )
                for s in steps
            ]
            common.print_table(("STEP", "NAME", "STATUS", "ATTEMPTS", "STARTED", "TIME", "ERROR"), rows)
        if info.error:
            print(f"\n{info.error.rstrip()}")
    return None


def _steps(given: list[str] | None) -> list[str | int]:
    words = [word.strip() for text in given or () for word in text.split(",") if word.strip()]
    return [int(word) if word.isdecimal() else word for word in words]


def _id(text: str) -> str:
    return opts.text("the id", text)


def _wait(ids: list[str]) -> list[Any]:
    """How each run comes out. On a terminal, a line for each shows how far it is."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from actorflow.exceptions import GetTimeoutError

    console, finishes = Console(stderr=True), list[Any]()
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        line = progress.add_task("")
        while len(finishes) < len(ids):
            workflow_id = ids[len(finishes)]
            try:
                finishes.append(ask("finish", workflow_id, None, 0.25 if console.is_terminal else None))
            except GetTimeoutError:
                info, count = ask("progress", workflow_id)
                place = f"{len(finishes) + 1}/{len(ids)} " if len(ids) > 1 else ""
                waits = f", waiting for {info.waiting_for}" if info.waiting_for else ""
                progress.update(line, description=f"{place}{workflow_id}: {info.status}, {count} steps done{waits}")
    return finishes


def _report(finishes: list[Any], as_json: bool, as_list: bool) -> None:
    from actorflow.workflow._handle import value_from

    common.import_from_here()
    values = {finish.id: value_from(finish) for finish in finishes if finish.status == "SUCCESSFUL"}
    if as_json and as_list:
        common.print_json(
            [{"id": f.id, "status": f.status, "result": values.get(f.id), "error": f.error} for f in finishes]
        )
    for workflow_id, value in () if as_json and as_list else values.items():
        common.print_json(value) if as_json else print(f"{workflow_id}: " * as_list + printable(str(value)))
    for finish in finishes:
        if finish.id not in values:
            print(f"actorflow: workflow {finish.id!r} is {finish.status}: {finish.error}".rstrip(), file=sys.stderr)
    if len(values) < len(finishes):
        raise typer.Exit(1)


@command
def output(workflow_id: Id, as_json: Json = False, storage: Storage = None) -> None:
    """Print a run's result, waiting for it if need be."""
    with common.node(storage):
        sys.path += ask("code_path", _id(workflow_id))  # The result may be of a class from the run's own modules.
        _report(_wait([workflow_id]), as_json, False)


@command
def resume(
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID...")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every RESUMABLE run.")] = False,
    include_failed: Annotated[bool, typer.Option("--include-failed", help="With --all, failed runs too.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Retry every failed step, caught or not.")
    ] = False,
    keep: Keep = None,
    rerun: Rerun = None,
    detach: Detach = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Carry runs on from their last completed step, with this shell's environment, and print their results."""
    if bool(ids) == everything or (include_failed and not everything):
        fail("give the ids of the runs to resume, or else --all (and with it, if you wish, --include-failed)", 2)
    with common.node(storage, log_to_driver=not as_json):
        from actorflow.workflow._replay.answers import answers

        given = answers(retry_failed, _steps(keep), _steps(rerun), strict=len(set(ids or ())) == 1)
        wanted = ["RESUMABLE", *["FAILED"] * include_failed]
        chosen = [ask("row", _id(text)).id for text in ids] if ids else [id for id, _ in af.workflow.list_all(wanted)]
        resumed = []
        for workflow_id in dict.fromkeys(chosen):
            try:
                ask("resume", workflow_id, given)
                resumed.append(workflow_id)
            except WorkflowError as error:
                if not everything and len(chosen) == 1:
                    raise
                print(f"actorflow: {printable(str(error))}", file=sys.stderr)
        if detach or not chosen:
            common.print_json(resumed) if as_json else print("\n".join(resumed) or "No runs to resume.")
        else:
            sys.path += [entry for workflow_id in resumed[:20] for entry in ask("code_path", workflow_id)]
            _report(_wait(resumed), as_json, everything or len(chosen) > 1)
        if len(resumed) < len(set(chosen)):
            raise typer.Exit(1)


@command
def logs(
    workflow_id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each line.")] = False,
    storage: Storage = None,
) -> None:
    """Print what a run's steps have printed."""
    import json

    with common.reader(storage):
        from actorflow._store.queries.lookups import output

        after = -1
        while lines := ask("watch", Topic.OUTPUT, output, _id(workflow_id), (after,), None if follow else 0):
            for after, at, descriptor, label, pid, text in lines:  # noqa: B007
                for line in text.removesuffix("\n").split("\n"):
                    record = {"time": at, "step": label, "pid": pid, "stream": ("stdout", "stderr")[descriptor - 1]}
                    print(json.dumps(record | {"text": line}) if as_json else printable(f"({label} pid={pid}) {line}"))
            sys.stdout.flush()


@command
def cancel(
    workflow_id: Id,
    kill: Annotated[bool, typer.Option("--kill", help="Stop it now, with no clean-up.")] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Cancel a run. Its clean-up steps still run."""
    with common.node(storage, log_to_driver=not as_json):
        info = ask("cancel_and_wait", _id(workflow_id), kill, 10)
        later = {"RESUMABLE": "it will be cancelled when its application is back"}.get(info.status, "it is cleaning up")
        note = "" if info.status in ENDED else f"; {later}, or --kill stops it now"
        common.print_json(info) if as_json else print(f"{info.id} is {info.status}{note}")


@command
def delete(workflow_id: Id, as_json: Json = False, storage: Storage = None) -> None:
    """Remove a run that nothing is carrying on."""
    with common.reader(storage):
        ask("delete", _id(workflow_id))
        common.print_json({"id": workflow_id, "deleted": True}) if as_json else print(f"Deleted {workflow_id}")


@command
def start(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[JSON]...")] = None,
    workflow_id: Annotated[str | None, typer.Option("--id", "--workflow-id", help="One id is one run.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Print its result instead of its id.")] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Start a workflow with JSON arguments, and print its id."""
    from actorflow.web import _starting
    from actorflow.workflow._definition import Workflow, run_options
    from actorflow.workflow._graphs import request_for

    module, _, name = target.rpartition(":")
    if not module or not name:
        fail(f"name the workflow as MODULE:NAME, not {target!r}", 2)
    with common.node(storage, log_to_driver=wait and not as_json):
        values = [common.parse_json(text) for text in arguments or ()]
        definition: Any = getattr(common.import_module(module), name, None)
        if not hasattr(definition, "bind"):
            fail(f"{module} has no workflow named {name!r}")
        if isinstance(definition, Workflow):
            values = list(_starting.arguments(definition, values, {}).args)
        started, _ = ask("start", request_for(definition.bind(*values), run_options({"workflow_id": workflow_id})))
        if wait:
            _report(_wait([started]), as_json, False)
        else:
            common.print_json({"id": started}) if as_json else print(started)


@command
def send(
    workflow_id: Id,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    value: Annotated[str, typer.Argument(metavar="JSON")],
    key: Annotated[str | None, typer.Option(help="A message with a key that was sent before is dropped.")] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Send a run a message."""
    with common.reader(storage):
        sent = af.workflow.send(workflow_id, topic, common.parse_json(value), key)
        common.print_json({"sent": sent}) if as_json else print("Sent." if sent else "That key was sent before.")


@command
def fork(
    workflow_id: Id,
    from_step: Annotated[int, typer.Option(min=0, help="The first step to run again, as `show` numbers them.")],
    new_id: Annotated[str | None, typer.Option("--id", help="The id of the new run.")] = None,
    keep: Keep = None,
    rerun: Rerun = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Start a new run that keeps the results before a step, and print its id."""
    with common.node(storage, log_to_driver=False):
        from actorflow.workflow._replay.answers import answers

        given = answers(False, _steps(keep), _steps(rerun))
        forked = ask("fork", _id(workflow_id), from_step, new_id and _id(new_id), given)
        common.print_json({"id": forked}) if as_json else print(forked)


@app.command()
def check(
    module: Annotated[str, typer.Argument(metavar="MODULE")], as_json: Json = False, storage: Storage = None
) -> None:
    """Replay the unfinished runs of a module's workflows against its present code, with no effects."""
    with common.node(storage):
        common.import_module(module)
        from actorflow.workflow._check import check_runs

        verdicts = ask(check_runs)
        misfits = [verdict for verdict in verdicts if verdict["error"]]
        if as_json:
            common.print_json(verdicts)
        else:
            print(*(f"{verdict['id']}: {verdict['error']}" for verdict in misfits), sep="\n", end="\n" * bool(misfits))
            print(f"{len(verdicts) - len(misfits)} of {len(verdicts)} unfinished runs fit this code.")
        if misfits:
            raise typer.Exit(1)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(help="How long ago a run must have ended, such as 30d.")],
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Delete the runs that ended long ago, and durable actors' replies of the same age."""
    with common.reader(storage):
        from actorflow._manager.pruning import prune

        count = ask(prune, common.duration(older_than))
        common.print_json({"deleted": count}) if as_json else print(f"Deleted {count} runs.")

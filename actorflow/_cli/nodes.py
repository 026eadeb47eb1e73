"""`actorflow start`, `stop`, `status` and `db upgrade`."""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from actorflow._cli import common
from actorflow._cli.common import Json, Storage
from actorflow._store import location
from actorflow._store.records import moment
from actorflow._system.paths import new_path

app = common.group()
db = common.group("Look after the store's database.")
app.add_typer(db, name="db")
_STOP_PATIENCE = 30.0


@app.command()
def start(
    app: Annotated[
        str | None, typer.Option(metavar="MODULE", help="Serve this module's workflows and durable actors.")
    ] = None,
    num_cpus: Annotated[float | None, typer.Option(min=0, help="[default: all that it may use]")] = None,
    num_gpus: Annotated[int | None, typer.Option(min=0, help="[default: all that it finds]")] = None,
    resources: Annotated[str, typer.Option(metavar="JSON", help='Custom resources, such as {"disk": 2}.')] = "{}",
    host: Annotated[
        str | None, typer.Option(help="Listen for other machines on this address. [default: only this machine]")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --host. [default: any free one]")] = 0,
    executor: Annotated[
        str | None, typer.Option(metavar="MODULE:FACTORY", help="Run plain tasks on the Executor that this makes.")
    ] = None,
    temp_dir: Annotated[str | None, typer.Option(help="Where large values are kept. [default: /dev/shm]")] = None,
    retention: Annotated[str | None, typer.Option(help="Delete runs this long after they end, such as 30d.")] = None,
    block: Annotated[bool, typer.Option("--block", help="Stay in the foreground, until SIGTERM or Ctrl-C.")] = False,
    head: Annotated[bool, typer.Option("--head", hidden=True)] = False,
    address: Annotated[str | None, typer.Option(help="The same as --storage.")] = None,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Start a node on a store. It runs until `actorflow stop`, and takes up the runs whose manager is gone."""
    from actorflow._execution.executors import load_factory
    from actorflow._model.settings import ExecutorFactory, NodeKind
    from actorflow._settings import settings_from
    from actorflow._system.machine import find_gpus

    if port and not host:
        raise typer.BadParameter("nothing listens on a port without --host", param_hint="--port")
    if factory := ExecutorFactory(executor, os.getcwd()) if executor else None:
        try:
            load_factory(factory)
        except (ImportError, ValueError) as error:
            raise typer.BadParameter(str(error), param_hint="--executor") from None
    with common.errors_reported():
        given = storage or common.storage_before_command or (location.last_started() if address == "auto" else address)
        settings = settings_from(
            storage=given,
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            resources=common.parse_json(resources),
            retention=common.duration(retention) if retention else None,
            kind=NodeKind.STANDALONE,
        )
        settings = dataclasses.replace(settings, role="server", temp_dir=temp_dir and new_path("--temp-dir", temp_dir))
        reach = (host, port) if host else None
        settings = dataclasses.replace(settings, gpus=tuple(find_gpus(num_gpus)), address=reach, executor=factory)
        from actorflow._manager import client, main
        from actorflow._store.driver.database import open_database

        open_database(settings.storage, create=True)
        with suppress(OSError):  # A container may have no home to write in.
            location.remember_start(settings.storage)

        def announce(node_id: str) -> None:
            where = location.shown(settings.storage)
            said = f'Started node {node_id} on {where}. Join it with af.init(address="auto").'
            common.print_json({"id": node_id, "storage": where}) if as_json else print(said, flush=True)

        module = app and app.removesuffix(".py").replace(os.sep, ".")
        if block:
            main.run(settings, module, announce)
        else:
            announce(client.start_manager(settings, module))


@app.command()
def stop(
    force: Annotated[bool, typer.Option("--force", "-f", help="Kill them, without letting steps finish.")] = False,
    as_json: Json = False,
    storage: Storage = None,
) -> None:
    """Stop this machine's managers of a store. Running steps get ten seconds; unfinished runs can be resumed."""
    with common.reader(storage):
        from actorflow._cluster.survey import live_nodes, note_stop

        live = common.ask(live_nodes)
        from actorflow._manager.client import managers_here

        managers = managers_here(live)
        ids, deadline = [manager.id for manager in managers], time.monotonic() + _STOP_PATIENCE
        number = signal.SIGKILL if force else signal.SIGTERM
        while live := [row for row in live if row.id in ids or row.details.get("manager") in ids]:
            if time.monotonic() > deadline + 15:
                common.fail(f"the node {live[0].id} (pid {live[0].pid}) does not stop")
            if force:
                common.ask(note_stop, [row.id for row in live])
            for manager in managers_here(live):
                with suppress(ProcessLookupError):
                    os.kill(manager.pid, number if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(0.05)
            live = common.ask(live_nodes)
        said = f"Stopped {len(ids)} node{'s' * (len(ids) > 1)}." if ids else "No manager is running here."
        common.print_json({"stopped": ids}) if as_json else print(said)


@app.command()
def status(as_json: Json = False, storage: Storage = None) -> None:
    """Show the live nodes of a store."""
    with common.reader(storage):
        from actorflow._cluster.survey import live_nodes

        live = common.ask(live_nodes)
        # The nodes of a manager's code contexts share its resources, and are listed within it.
        nodes: list[dict[str, Any]] = [
            {"id": row.id, "pid": row.pid, "host": row.host, "role": row.role, "started_at": moment(row.started_at)}
            | {name: row.details.get(name) for name in ("resources", "app", "version", "python")}
            | {"contexts": [{"id": own.id, "pid": own.pid} for own in live if own.details.get("manager") == row.id]}
            for row in live
            if row.role != "context"
        ]
        where = location.shown(location.locate(storage or common.storage_before_command))
        if as_json:
            return common.print_json({"storage": where, "nodes": nodes})
        print(common.cell(f"Store: {where}"))
        from actorflow._node.dispatcher import describe_amounts

        rows = [
            (n["id"], n["role"], n["host"], n["pid"], n["started_at"], describe_amounts(n["resources"])) for n in nodes
        ]
        common.print_table(("NODE", "ROLE", "HOST", "PID", "STARTED", "RESOURCES"), rows) if rows else print(
            "No node is running."
        )
    return None


@db.command()
def upgrade(storage: Storage = None) -> None:
    """Make or migrate the store's tables now. Any node does so when it first opens the store."""
    with common.errors_reported():
        from actorflow._store.driver.database import FORMAT, open_database

        open_database(url := location.locate(storage or common.storage_before_command), create=True)
        print(common.cell(f"The store at {location.shown(url)} has format {FORMAT}."))

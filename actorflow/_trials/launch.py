"""What `fit` does in the script: start the run or start it again, follow its record, and end it on Ctrl-C."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from actorflow._model import runtime
from actorflow._model.objects import NONE, Finalizer, ObjectRef
from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.records import ACTIVE, PINNED_ROUTE, Finish, RunRow
from actorflow._trials import driver, events
from actorflow._trials.checkpoint import write_atomically
from actorflow._trials.config import RunConfig
from actorflow._trials.driver import Conductor, Job
from actorflow._trials.progress import Progress
from actorflow._trials.state import TUNE, ExperimentState
from actorflow.exceptions import (
    ActorflowError,
    GetTimeoutError,
    WorkflowNotFoundError,
    WorkflowStillActiveError,
)
from actorflow.workflow._bridge import blocking, load_runs
from actorflow.workflow._handle import error_from
from actorflow.workflow._stored import encode

_LOOK_EVERY = 0.2
_ABORT_PATIENCE = 10.0


def ask_node(service: Callable[..., Any], *args: Any) -> Any:
    runtime.refuse_on_loop("This call to Tune or Train", "await asyncio.to_thread(function, ...)")
    return blocking("", "", service, *args)


async def _default_folder(node: LocalNode) -> str:
    return str(location.side_folder(node.settings.storage, "results", create=False))


def name_and_path(config: RunConfig, function: Any) -> tuple[str, str]:
    stem = label_of(function)
    name = config.name or f"{stem}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
    return name, absolute(os.path.join(config.storage_path or ask_node(_default_folder), name))


def label_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "".join(character for character in name if character.isalnum() or character == "_")[:40] or "run"


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _marker(kind: str, path: str) -> Path:
    """Holds the id of the folder's run. So deleting the folder is enough to start afresh."""
    return Path(path, f"{kind}.id")


async def _stored(node: LocalNode, workflow_id: str) -> RunRow | None:
    with suppress(WorkflowNotFoundError):
        return await (await load_runs(node)).row(workflow_id)  # type: ignore[no-any-return]
    return None


def run_in(kind: str, path: str) -> str | None:
    """The id of the run that a folder belongs to, if this store has it."""
    if not (marker := _marker(kind, path)).is_file():
        return None
    return workflow_id if ask_node(_stored, workflow_id := marker.read_text()) else None


async def _once_settled(node: LocalNode, workflow_id: str) -> RunRow | None:
    """A driver that was killed a moment ago still holds its lease, so that is waited out."""
    began, database = time.monotonic(), (await (await load_runs(node)).access.open()).database
    while (row := await _stored(node, workflow_id)) and row.status in ACTIVE and row.route.startswith(PINNED_ROUTE):
        if not database.leases or time.monotonic() > began + database.lease + 1:
            raise WorkflowStillActiveError(
                row.id, "is running in another call of fit; wait for it, or use another name"
            )
        await asyncio.sleep(_LOOK_EVERY)
    return row


async def _begin(node: LocalNode, workflow_id: str, life: str, job: Job, copy: bytes | None) -> ObjectRef[None]:
    """An attached run is aborted when nobody holds the ref any more, as when `fit` was called by a worker that died."""
    runs, definition = await load_runs(node), driver.search if job.kind == TUNE else driver.training
    options = definition.options(workflow_id=workflow_id, metadata={"name": job.name, "path": job.path})
    request = options._request((life, copy), {})
    if not copy:
        request = request._replace(options=request.options | {"pinned": True})
    row, held = await _once_settled(node, workflow_id), node.put(NONE)
    if row and row.status in ACTIVE:
        return held  # A detached run that is still going is only followed.
    if not copy:
        driver.attached[life] = Conductor(job, life)
        held._keep = Finalizer(node.post, lambda: _abort(life, events.LOST))
    try:
        await (runs.start_over(row, request) if row else runs.begin(request))
    except WorkflowStillActiveError:
        driver.attached.pop(life, None)
        raise
    return held


def _abort(life: str, reason: str) -> None:
    if conductor := driver.attached.pop(life, None):
        conductor.abort(reason)


async def _wait(node: LocalNode, workflow_id: str, timeout: float) -> Finish | None:
    with suppress(GetTimeoutError):
        return await (await load_runs(node)).finish(workflow_id, None, timeout)  # type: ignore[no-any-return]
    return None


async def _leave(node: LocalNode, workflow_id: str, life: str, reason: str) -> None:
    """Bounded, because the store may be what failed."""
    if life in driver.attached:
        _abort(life, reason)
        runs = await load_runs(node)
        with suppress(ActorflowError, TimeoutError):
            async with asyncio.timeout(1 if runs.access.store and runs.access.store.trouble else _ABORT_PATIENCE):
                await runs.finish(workflow_id, None, None)


def read(kind: str, path: str, workflow_id: str) -> ExperimentState:
    events.catch_up(record := ExperimentState(kind, path), ask_node(events.read_events, workflow_id, 0))
    return record


def prepare(job: Job, files: dict[str, bytes]) -> str:
    """Give the job's folder to a new run, and give that run's id."""
    workflow_id = f"{job.kind}:{job.name}:{os.urandom(4).hex()}"
    ask_node(_open_store)  # The folder may lie within the store's, which is made with care.
    os.makedirs(job.path, exist_ok=True)
    (marker := _marker(job.kind, job.path)).unlink(missing_ok=True)  # An earlier run must not get these files.
    for name, data in (*files.items(), (marker.name, workflow_id.encode())):
        write_atomically(Path(job.path, name), data)
    return workflow_id


async def _open_store(node: LocalNode) -> None:
    await (await load_runs(node)).access.open()


def fit(job: Job, workflow_id: str) -> tuple[ExperimentState, Exception | None]:
    """Run the job to its end. Gives the record, and the error that ended the run if one did."""
    life, config = os.urandom(8).hex(), job.run_config
    copy = encode(job, "what a detached run is given") if config.detach else None
    record = (
        read(job.kind, job.path, workflow_id) if ask_node(_stored, workflow_id) else ExperimentState(job.kind, job.path)
    )
    reason = "its driver stopped waiting for it"
    try:
        _held = ask_node(_begin, workflow_id, life, job, copy)
        with Progress(job.name, record, config.verbose) as progress:
            while True:
                finish = ask_node(_wait, workflow_id, _LOOK_EVERY)
                events.catch_up(record, ask_node(events.read_events, workflow_id, record.offset), progress.hear)
                progress.refresh()
                if finish:
                    progress.close(ask_node(events.find_run, job.kind, workflow_id))
                    return record, error_from(finish)
    except KeyboardInterrupt:
        reason = "it was interrupted by Ctrl-C"
        raise
    except BaseException as error:
        reason = f"its driver got {type(error).__name__}: {error}"
        raise
    finally:
        if runtime.active and not copy:
            with suppress(ActorflowError):
                ask_node(_leave, workflow_id, life, reason)

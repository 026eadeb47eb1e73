"""What `fit` does in the script: start the experiment or start it again, follow its events, and end it on Ctrl-C."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from actorflow._library import node, runs
from actorflow._library import public as af
from actorflow._library.stored import encode
from actorflow._trials import driver, reader
from actorflow._trials.checkpoint import write_atomically
from actorflow._trials.config import RunConfig
from actorflow._trials.driver import Driver, Experiment
from actorflow._trials.progress import Progress
from actorflow._trials.state import TUNE, ExperimentState
from actorflow.exceptions import ActorflowError, WorkflowStillActiveError

P = ParamSpec("P")
T = TypeVar("T")
_POLL_INTERVAL = 0.2
_ABORT_TIMEOUT = 10.0


def with_store(function: Callable[Concatenate[runs.Store, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function(store, *args)` on the node's loop, and block until it returns."""
    node.refuse_on_loop("This call to Tune or Train", "await asyncio.to_thread(function, ...)")
    return runs.with_store_blocking(function, *args, **kwargs)


def name_and_path(config: RunConfig, function: Callable[..., Any]) -> tuple[str, str]:
    """An experiment's name and folder: those that were asked for, or else new ones."""
    name = config.name or f"{label_of(function)}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
    parent = config.storage_path or with_store(runs.side_folder, "results")
    return name, absolute(os.path.join(parent, name))


def label_of(function: Callable[..., Any]) -> str:
    """A function's name, fit to be part of a folder's name."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "".join(character for character in name if character.isalnum() or character == "_")[:40] or "run"


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _id_file(kind: str, path: str) -> Path:
    """The file that holds the id of a folder's workflow. So deleting the folder is enough to start afresh."""
    return Path(path, f"{kind}.id")


def workflow_id_in(kind: str, path: str) -> str | None:
    """The id of the workflow that a folder belongs to, if this store has it."""
    id_file = _id_file(kind, path)
    if not id_file.is_file():
        return None
    workflow_id = id_file.read_text()
    return workflow_id if with_store(runs.exists, workflow_id) else None


def prepare(experiment: Experiment, files: dict[str, bytes]) -> str:
    """Make the folder of a new experiment, with these files in it, and return the id for its workflow."""
    workflow_id = f"{experiment.kind}:{experiment.name}:{os.urandom(4).hex()}"
    with_store(runs.open_store)  # The folder may lie within the store's, which the store must create itself.
    os.makedirs(experiment.path, exist_ok=True)
    id_file = _id_file(experiment.kind, experiment.path)
    id_file.unlink(missing_ok=True)  # An earlier experiment must not get these files.
    for name, data in files.items():
        write_atomically(Path(experiment.path, name), data)
    write_atomically(id_file, workflow_id.encode())
    return workflow_id


def read(kind: str, path: str, workflow_id: str) -> ExperimentState:
    """The state that an experiment's stored events add up to."""
    state = ExperimentState(kind, path)
    reader.catch_up(state, with_store(reader.read_events, workflow_id, 0))
    return state


async def _start(
    store: runs.Store, workflow_id: str, fit_id: str, experiment: Experiment, copy: bytes | None
) -> af.ObjectRef[None] | None:
    """Start the experiment's workflow. With a `copy` of the experiment it is detached, and else pinned to this node.

    A pinned one is aborted once nobody holds the returned ref, as when `fit` was called by a worker that died.
    """
    activity = await runs.activity(store, workflow_id)
    if activity is runs.Activity.PINNED:
        raise WorkflowStillActiveError(
            workflow_id, "is running in another call of fit; wait for it, or use another name"
        )
    if activity is runs.Activity.DETACHED:
        return None  # It is only followed.
    keep_alive = None
    if not copy:
        driver.attached[fit_id] = Driver(experiment, fit_id)
        keep_alive = node.on_release(lambda: _abort(fit_id, reader.LOST))
    definition = driver.search if experiment.kind == TUNE else driver.training
    described = definition.options(metadata={"name": experiment.name, "path": experiment.path})
    try:
        await runs.start_afresh(store, described, (fit_id, copy), workflow_id, pinned=not copy)
    except WorkflowStillActiveError:
        driver.attached.pop(fit_id, None)
        raise
    return keep_alive


def _abort(fit_id: str, reason: str) -> None:
    if attached := driver.attached.pop(fit_id, None):
        attached.abort(reason)


async def _abort_and_wait(store: runs.Store, workflow_id: str, fit_id: str, reason: str) -> None:
    """Abort a pinned experiment, and wait for its end. The wait has a limit, since the store may be what failed."""
    if fit_id in driver.attached:
        _abort(fit_id, reason)
        with suppress(ActorflowError, TimeoutError):
            async with asyncio.timeout(1 if await runs.is_unreachable(store) else _ABORT_TIMEOUT):
                await runs.wait(store, workflow_id, None)


def _follow(experiment: Experiment, workflow_id: str, state: ExperimentState) -> Exception | None:
    """Apply new events to `state` and show them, until the workflow ends. Returns its error, if it has one."""
    with Progress(experiment.name, state, experiment.run_config.verbose) as progress:
        while True:
            ending = with_store(runs.wait, workflow_id, _POLL_INTERVAL)
            reader.catch_up(state, with_store(reader.read_events, workflow_id, state.offset), progress.on_event)
            progress.refresh()
            if ending:
                progress.close(with_store(reader.find_run, experiment.kind, workflow_id))
                return ending.error()


def fit(experiment: Experiment, workflow_id: str) -> tuple[ExperimentState, Exception | None]:
    """Run the experiment to its end. Returns its state, and the error that ended it if one did."""
    fit_id = os.urandom(8).hex()
    copy = encode(experiment, "what a detached run is given") if experiment.run_config.detach else None
    if with_store(runs.exists, workflow_id):
        state = read(experiment.kind, experiment.path, workflow_id)
    else:
        state = ExperimentState(experiment.kind, experiment.path)
    reason = "its driver stopped waiting for it"
    try:
        _keep_alive = with_store(_start, workflow_id, fit_id, experiment, copy)
        return state, _follow(experiment, workflow_id, state)
    except KeyboardInterrupt:
        reason = "it was interrupted by Ctrl-C"
        raise
    except BaseException as error:
        reason = f"its driver got {type(error).__name__}: {error}"
        raise
    finally:
        if node.is_started() and not copy:
            with suppress(ActorflowError):
                with_store(_abort_and_wait, workflow_id, fit_id, reason)

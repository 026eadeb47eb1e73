"""On a cluster: the workflow whose argument is the wanted state, and whose one step hosts the controller.

When its node is lost, a manager resumes the run, and the interrupted step starts the controller again.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any

from actorflow import workflow
from actorflow._library import public as af
from actorflow._library.stored import inline
from actorflow.exceptions import (
    ActorDiedError,
    ActorflowError,
    WorkflowConflictError,
    WorkflowError,
    WorkflowNotFoundError,
)
from actorflow.serve._hosting import CLUSTER, NAME, Hosting
from actorflow.serve._specs import DesiredState
from actorflow.serve.config import HTTPOptions
from actorflow.serve.exceptions import ServeError
from actorflow.workflow import Status

PATIENCE = 60.0
_TOPIC = "wanted"
_run = workflow.handle(NAME)


async def storable(code: af.ObjectRef[Any], name: str) -> bytes:
    """Code that is large or has refs in it, as bytes that are whole in themselves."""
    return await inline(code, f"the deployment {name}")


async def _save(wanted: DesiredState) -> None:
    try:
        await _run.send(_TOPIC, wanted)
    except WorkflowError as error:
        raise ServeError(
            f"this change will not outlast a restart: {error}. Shut Serve down and start it again"
        ) from None


@af.remote(mode="loop", max_retries=6, retry_delay=1)
async def host_controller(wanted: DesiredState) -> None:
    """Returns when the controller or this node ends, or once it has started one, which is the run's progress."""
    hosting = Hosting.here()
    if hosting.stopping.is_set():
        return
    if not (hub := await hosting.look_up(CLUSTER)):
        await hosting.create(wanted, CLUSTER, _save)
        return
    holding = hub.hold.remote(wanted)
    ends = [holding.as_future(), asyncio.ensure_future(hosting.stopping.wait())]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        af.cancel(holding)
        for end in ends:
            end.cancel() or end.exception()


@workflow.define(name=NAME)
async def keep(wanted: DesiredState) -> None:
    # A port that was ours may not be free again at once. At the first start, somebody is waiting for the error.
    hosting: Any = host_controller.options(retry_exceptions=wanted.serial > 0).remote(wanted)
    change = asyncio.create_task(workflow.receive(_TOPIC))
    await asyncio.wait([hosting, change], return_when=asyncio.FIRST_COMPLETED)
    if not change.done():
        hosting.result()
        await asyncio.wait([change], timeout=0.2)
    hosting.cancel()
    await workflow.restart(wanted if change.cancel() else change.result())


async def _status() -> Status | None:
    with suppress(WorkflowNotFoundError):
        return await _run.status()
    return None


async def await_return(hosting: Hosting) -> Any:
    """The cluster's controller, if its run is going on and so will soon have one."""
    deadline, coming = time.monotonic() + PATIENCE, [Status.PENDING, Status.RUNNING]
    if hosting.node.settings.joined:
        coming.append(Status.RESUMABLE)
    while await _status() in coming:
        if hub := await hosting.look_up(CLUSTER):
            return hub
        if time.monotonic() > deadline:
            raise ServeError(f"Serve has not started after {PATIENCE:g} s; see `actorflow workflow show {NAME}`")
        await asyncio.sleep(0.05)
    return None


async def why_absent() -> str | None:
    """If the store has applications that nothing serves."""
    if (status := await _status()) is Status.RESUMABLE:
        return "Serve is in this store, but no manager is running; it comes back with `actorflow start`"
    if status in (Status.FAILED, Status.BLOCKED):
        return f"Serve could not start; see `actorflow workflow show {NAME}`, and try again with serve.start"
    return None


async def launch(hosting: Hosting, http: HTTPOptions) -> Any:
    if (status := await _status()) is Status.CANCELED:
        await erase()
    with suppress(WorkflowConflictError):  # Another script was first.
        if first := status in (None, Status.CANCELED):
            await keep.options(workflow_id=NAME).start(DesiredState(http))
        elif status in (Status.FAILED, Status.BLOCKED):
            await _run.resume()
    while hub := await await_return(hosting):
        # It has its name before it has its port. If it gets none, its run fails with the cause.
        with suppress(ActorDiedError):
            await hub.address.remote()
            return hub
        await asyncio.sleep(0.05)
    try:
        await _run.result(timeout=0)
    except ActorflowError:
        if first:
            await erase()
        raise
    raise ServeError("Serve was shut down while it was starting")


async def erase() -> bool:
    """Drop the wanted state. Says whether there was any."""
    with suppress(WorkflowNotFoundError):
        with suppress(WorkflowConflictError):  # It has ended.
            await _run.kill()
        await _run.delete()
        return True
    return False

"""Reading experiments from the store: their events, which are a stream of the workflow, and their summaries."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TypedDict

from actorflow._library import runs
from actorflow._library.reporting import elapsed, gist
from actorflow._library.stored import decode
from actorflow._trials.events import PENDING, RUNNING, Event, StatusChanged, decode_events
from actorflow._trials.state import ExperimentState, RunStatus, Statistics
from actorflow.exceptions import WorkflowNotFoundError
from actorflow.workflow import RunInfo, Status

LOST = "the process that ran it is gone"
EVENTS, SUMMARY = "events", "summary"  # The names of the stream and of the published value.
_STATUSES = {
    Status.PENDING: RunStatus.RUNNING,
    Status.RUNNING: RunStatus.RUNNING,
    Status.SUCCESSFUL: RunStatus.FINISHED,
    Status.FAILED: RunStatus.ERRORED,
    Status.BLOCKED: RunStatus.ERRORED,
    Status.CANCELED: RunStatus.ABORTED,
    Status.RESUMABLE: RunStatus.ABORTED,
}


def workflow_name(kind: str) -> str:
    return f"actorflow.{kind}"


class Summary(TypedDict, total=False):
    """What a driver publishes with each write, so that a list of experiments need not read their events."""

    ended: bool
    detail: str | None  # Why it ended, or what it waits for.
    error: str
    failed_rank: int
    seconds: float  # How much of its time budget a search has spent.
    facts: Statistics


@dataclasses.dataclass(frozen=True)
class Overview:
    """How a search or a training run stands. `id` is that of its workflow."""

    id: str
    name: str
    path: str
    run_status: RunStatus
    status_detail: str | None
    failed_rank: int | None
    run_error: str | None
    started_at: datetime
    ended_at: datetime | None
    facts: Statistics

    @property
    def elapsed(self) -> str | None:
        """Its duration as text. None if its process was lost, since nobody knows when that was."""
        is_known = self.ended_at or self.run_status == RunStatus.RUNNING
        return elapsed(self.started_at, self.ended_at) if is_known else None


def _overview(info: RunInfo, summary: Summary) -> Overview:
    has_ended = info.status not in (Status.PENDING, Status.RUNNING, Status.RESUMABLE)
    if summary.get("ended") and not has_ended:  # The summary is that of an earlier `fit`.
        summary = {"facts": summary["facts"]}
    detail, error = summary.get("detail"), summary.get("error")
    if info.status == Status.RESUMABLE:
        detail = LOST
    elif has_ended and info.status != Status.SUCCESSFUL and not summary.get("ended"):
        detail = gist(info.error)
        if info.status != Status.CANCELED:
            error = info.error
    return Overview(
        id=info.id,
        name=info.metadata["name"],
        path=info.metadata["path"],
        run_status=_STATUSES[info.status],
        status_detail=detail,
        failed_rank=summary.get("failed_rank"),
        run_error=error,
        started_at=info.created_at,
        ended_at=info.ended_at,
        facts=summary.get("facts", {}),
    )


async def _overviews(store: runs.Reader, infos: list[RunInfo]) -> list[Overview]:
    if not infos:
        return []
    summaries = await runs.published(store, [info.id for info in infos], SUMMARY)
    return [_overview(info, decode(data) if data else {}) for info, data in zip(infos, summaries, strict=True)]


async def list_runs(store: runs.Reader, kind: str, limit: int | None, after: str | None = None) -> list[Overview]:
    """The store's experiments of one kind, newest first."""
    return await _overviews(store, await runs.find(store, workflow_name(kind), limit, after))


async def find_run(store: runs.Reader, kind: str, name: str) -> Overview:
    """The experiment whose workflow has this id, or else the newest with this name."""
    with suppress(WorkflowNotFoundError):
        info = await runs.info(store, name)
        if info.name == workflow_name(kind):
            return (await _overviews(store, [info]))[0]
    infos = await runs.find(store, workflow_name(kind), limit=1, metadata={"name": name})
    if not infos:
        raise WorkflowNotFoundError(name, f"is not among this store's {kind} runs; `actorflow {kind} list` names them")
    return (await _overviews(store, infos))[0]


async def read_events(store: runs.Reader, workflow_id: str, offset: int) -> list[bytes]:
    """The items of an experiment's stream from `offset` on, to give to `catch_up`."""
    return await runs.read_stream(store, workflow_id, EVENTS, offset)


def catch_up(state: ExperimentState, items: list[bytes], on_event: Callable[[Event], object] | None = None) -> None:
    """Apply the events in these items to `state`, and call `on_event` after each."""
    state.offset += len(items)
    for item in items:
        for event in decode_events(item):
            state.apply(event)
            if on_event:
                on_event(event)


async def read_run(store: runs.Reader, kind: str, name: str) -> tuple[Overview, ExperimentState]:
    """A whole experiment, to show. A trial that was running when its experiment stopped reads PENDING."""
    overview = await find_run(store, kind, name)
    state = ExperimentState(kind, overview.path)
    await asyncio.to_thread(catch_up, state, await read_events(store, overview.id, 0))
    if overview.run_status != RunStatus.RUNNING:
        for trial in state.trials:
            if trial.status == RUNNING:
                state.apply(StatusChanged(trial.number, PENDING, trial.num_failures))
    return overview, state

"""A record in the store: its events are a stream of the run's workflow, and its summary is a published value."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from actorflow._display import elapsed, gist
from actorflow._format.stored import wrap_plain
from actorflow._model import runtime
from actorflow._node.node import LocalNode
from actorflow._store.records import ACTIVE, RunInfo, Search, StepTag
from actorflow._trials import checkpoint as files
from actorflow._trials.config import CheckpointConfig
from actorflow._trials.state import PENDING, RUNNING, Event, ExperimentState, RunStatus, Trial
from actorflow._trials.values import Fault, Kept
from actorflow.exceptions import WorkflowNotFoundError
from actorflow.workflow._bridge import load_runs, on_node
from actorflow.workflow._stored import decode

LOST = "the process that ran it is gone"
_EVENTS, _SUMMARY = "events", "summary"
# Between two writes that nobody waits for. Short trials then share a commit, which is most of what they cost.
_GAP = 0.005
_STATUSES = {
    "PENDING": RunStatus.RUNNING,
    "RUNNING": RunStatus.RUNNING,
    "SUCCESSFUL": RunStatus.FINISHED,
    "FAILED": RunStatus.ERRORED,
    "BLOCKED": RunStatus.ERRORED,
    "CANCELED": RunStatus.ABORTED,
    "RESUMABLE": RunStatus.ABORTED,
}


def workflow_name(kind: str) -> str:
    return f"actorflow.{kind}"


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
    facts: dict[str, Any]  # A search's counts and best score; a training run's counts and last metrics.

    @property
    def elapsed(self) -> str | None:
        """As text. None for a run whose process was lost, since nobody knows when that was."""
        is_known = self.ended_at or self.run_status == RunStatus.RUNNING
        return elapsed(self.started_at, self.ended_at) if is_known else None


def _overview(info: RunInfo, summary: dict[str, Any]) -> Overview:
    if info.status in (*ACTIVE, "RESUMABLE") and summary.get("ended"):  # That was an earlier `fit`.
        summary = {"facts": summary["facts"]}
    detail, error = summary.get("detail"), summary.get("error")
    if info.status == "RESUMABLE":
        detail = LOST
    elif info.status in ("CANCELED", "FAILED", "BLOCKED") and not summary.get("ended"):
        detail = gist(info.error)
        error = error if info.status == "CANCELED" else info.error
    about = info.id, info.metadata["name"], info.metadata["path"], _STATUSES[info.status]
    times = info.created_at, info.ended_at
    return Overview(*about, detail, summary.get("failed_rank"), error, *times, summary.get("facts", {}))


def _published(tx: Any, ids: Sequence[str], name: str) -> list[Any]:
    from actorflow._store.queries import lookups

    found = [lookups.published(tx, workflow_id, name) for workflow_id in ids]
    return [None if isinstance(row, Exception) or not row[1] else row[1][0] for row in found]


async def published(node: LocalNode, workflow_id: str, name: str) -> bytes | None:
    store = await (await load_runs(node)).access.open()
    return (await store.read(_published, [workflow_id], name))[0]  # type: ignore[no-any-return]


async def _overviews(node: LocalNode, infos: list[RunInfo]) -> list[Overview]:
    if not infos:
        return []
    summaries = await (await load_runs(node)).access.store.read(_published, [info.id for info in infos], _SUMMARY)
    return [_overview(info, decode(data) if data else {}) for info, data in zip(infos, summaries, strict=True)]


async def list_runs(node: LocalNode, kind: str, limit: int | None, after: str | None = None) -> list[Overview]:
    """Newest first."""
    search = Search(name=workflow_name(kind), limit=limit, after=after)
    return await _overviews(node, await (await load_runs(node)).find(search))


async def find_run(node: LocalNode, kind: str, name: str) -> Overview:
    """The run with this id, or else the newest with this name."""
    runs = await load_runs(node)
    with suppress(WorkflowNotFoundError):
        if (info := await runs.info(name)).name == workflow_name(kind):
            return (await _overviews(node, [info]))[0]
    if not (infos := await runs.find(Search(name=workflow_name(kind), metadata={"name": name}, limit=1))):
        raise WorkflowNotFoundError(name, f"is not among this store's {kind} runs; `actorflow {kind} list` names them")
    return (await _overviews(node, infos))[0]


async def read_events(node: LocalNode, workflow_id: str, offset: int) -> list[bytes]:
    """All that a run has written from `offset` on."""
    from actorflow._store.queries import lookups

    store, found = await (await load_runs(node)).access.open(), list[bytes]()
    while items := (await store.read(lookups.items, workflow_id, _EVENTS, offset + len(found)))[1]:
        found += [item[1] for item in items]
    return found


def catch_up(record: ExperimentState, items: list[bytes], heard: Callable[[Event], object] | None = None) -> None:
    record.offset += len(items)
    for item in items:
        for event in decode(item):
            record.apply(event)
            if heard:
                heard(event)


async def read_run(node: LocalNode, kind: str, name: str) -> tuple[Overview, ExperimentState]:
    """For showing. A trial that was running when its run stopped reads PENDING."""
    overview = await find_run(node, kind, name)
    record = ExperimentState(kind, overview.path)
    await asyncio.to_thread(catch_up, record, await read_events(node, overview.id, 0))
    if overview.run_status != RunStatus.RUNNING:
        for trial in record.trials:
            if trial.status == RUNNING:
                record.apply(("status", trial.number, PENDING, trial.num_failures, None))
    return overview, record


def _save(tx: Any, run: int, item: tuple[Any, ...], values: dict[str, bytes]) -> bool:
    from actorflow._store.queries import journal

    if owned := journal.owns(tx, run, item[0]):
        journal.emit_one(tx, run, *item)
        for name, value in values.items():
            journal.publish(tx, run, name, value)
    return owned


async def _write(node: LocalNode, tag: StepTag, events: bytes, values: dict[str, bytes]) -> bool:
    if not (execution := (await load_runs(node)).engine.execution_of(tag)):
        return False
    return await execution.store.write(_save, tag.run, execution.item(_EVENTS, None, 1, events), values)  # type: ignore[no-any-return]


class EventWriter:
    """The writing end of a record, used within the step that conducts the run."""

    def __init__(self, record: ExperimentState) -> None:
        self.record = record
        self.summary: dict[str, Any] = {}
        # Gives further values to publish. They commit together with the events so far.
        self.before_write: Callable[[], dict[str, bytes]] = dict
        self._tag: StepTag = runtime.scope.get().tag  # type: ignore[union-attr]
        self._events: list[Event] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._due = asyncio.Event()

    async def load(self) -> None:
        catch_up(self.record, await on_node(read_events, self._tag.workflow_id, 0))

    async def value(self, name: str) -> bytes | None:
        return await on_node(published, self._tag.workflow_id, name)  # type: ignore[no-any-return]

    async def earlier_summary(self) -> dict[str, Any]:
        return decode(data) if (data := await self.value(_SUMMARY)) else {}

    def add(self, *event: Any) -> None:
        self.record.apply(event)
        self._events.append(event)
        self._due.set()

    def say(self, **summary: Any) -> None:
        self.summary |= summary
        self._due.set()

    async def sync(self) -> None:
        """Wait until all that was added is on disk."""
        self._waiters.append(done := asyncio.get_running_loop().create_future())
        self._due.set()
        await done

    async def keep_writing(self) -> None:
        """Returns only if the run is no longer this node's."""
        while True:
            await self._due.wait()
            values = self.before_write() | {_SUMMARY: wrap_plain(self.summary | {"facts": self.record.facts()})}
            self._due.clear()
            events, waiters, self._events, self._waiters = self._events, self._waiters, [], []
            if not await on_node(_write, self._tag, wrap_plain(events), values):
                return
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
            if not waiters and not self._waiters:
                await asyncio.sleep(_GAP)

    def set_status(self, trial: Trial, status: str, fault: Fault | None = None, failures: int | None = None) -> None:
        failures = trial.num_failures if failures is None else failures
        self.add("status", trial.number, status, failures, fault and tuple(fault))

    def rewind(self, trial: Trial) -> None:
        if trial.reports:
            self.add("rewound", trial.number)

    def begin_attempt(self, trial: Trial) -> None:
        self.rewind(trial)
        self.set_status(trial, RUNNING)

    def end_attempt(self, trial: Trial, status: str, fault: Fault | None, failures: int) -> None:
        files.clear_staging(trial.path)
        self.set_status(trial, status, fault, failures)

    async def report(self, trial: Trial, metrics: Kept, staged: Sequence[str], rules: CheckpointConfig) -> None:
        """With a checkpoint, this returns once the record on disk names it."""
        if not staged:
            return self.add("report", trial.number, *metrics, None)
        number = files.commit(staged, trial.path, next(reversed(trial.checkpoints), -1) + 1)
        self.add("report", trial.number, *metrics, number)
        return await self.drop(trial, trial.surplus(rules))

    async def drop(self, trial: Trial, checkpoints: list[int]) -> None:
        """A folder is deleted only when the record on disk no longer names it."""
        if checkpoints:
            self.add("dropped", trial.number, checkpoints)
        await self.sync()
        for number in checkpoints:
            await asyncio.to_thread(files.discard, trial.path, number)

"""What a node does to runs on a caller's behalf. The async, blocking and command-line forms all come here."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from actorflow._cluster.access import Access
from actorflow._cluster.member import Member
from actorflow._core.node import LocalNode
from actorflow._store import control, mail, queries, runs
from actorflow._store.history import Loaded
from actorflow._store.records import (
    ACTIVE,
    ENDED,
    MANAGER_HOME,
    PINNED_HOME,
    Finish,
    Limits,
    NewRun,
    RunInfo,
    RunRow,
    Search,
    StepInfo,
    Topic,
    info_of,
    new_key,
)
from actorflow._store.store import Store
from actorflow.exceptions import GetTimeoutError, StoreError, WorkflowBlockedError, WorkflowConflictError
from actorflow.workflow._definition import Request
from actorflow.workflow._engine import Engine
from actorflow.workflow._graphs import continuation_key, is_continuation
from actorflow.workflow._handle import new_id
from actorflow.workflow._placement import Placement
from actorflow.workflow._waiters import Waiters


class Runs:
    def __init__(self, node: LocalNode) -> None:
        self.node, self.access = node, node.part(Access)
        self.engine = node.part(Engine)
        self.engine.runs = self
        self.placement = Placement(node, self.engine)
        self.waiters = Waiters(self)
        self.default_queue: Limits | None = None
        self.entrusted: set[int] = set()  # Unfinished runs that this process gave to a manager.

    def is_loaded(self, key: int) -> bool:
        return key in self.engine.executions

    async def _store_of(self, workflow_id: str) -> Store:
        if store := self.access.store or await self.access.existing():
            return store
        raise mail.not_found(workflow_id)

    async def row(self, workflow_id: str) -> RunRow:
        return await (await self._store_of(workflow_id)).read(queries.look_up, workflow_id)

    async def info(self, workflow_id: str) -> RunInfo:
        return info_of(await self.row(workflow_id))

    async def steps(self, workflow_id: str) -> list[StepInfo]:
        return await (await self._store_of(workflow_id)).read(queries.steps, workflow_id)

    async def find(self, search: Search) -> list[RunInfo]:
        store = await self.access.existing()
        return list(map(info_of, await store.read(queries.find, search))) if store else []

    async def set_default_queue(self, limits: Limits | None) -> None:
        self.default_queue = limits

    async def new_run(self, request: Request, parent: int | None = None, save: bool = True) -> tuple[NewRun, Any]:
        """The row to insert, and the placed code."""
        placed, options = await self.placement.place(request, save), request.options
        queue = options["queue"]._limits() if options.get("queue") else None if parent else self.default_queue
        delay = options.get("delay") or 0.0
        mine = (
            save
            and not (queue or delay or self.engine.alone or self.engine.draining)
            and self.engine.serves(placed.home)
        )
        fields = (request.name, placed.home, placed.program.digest, placed.fingerprint, placed.input)
        settings = (options.get("metadata"), options.get("timeout"), delay, queue, options.get("key"))
        owner = self.node.node_id if mine else None
        run = NewRun(
            new_key(),
            options.get("workflow_id") or new_id(),
            *fields,
            owner,
            *settings,
            options.get("priority") or 0,
            parent,
        )
        return run, placed

    async def begin(self, request: Request, parent: int | None = None) -> tuple[str, int, RunRow | None]:
        """Start a run. Gives its id and key, and its row if the id had been started before."""
        run, placed = await self.new_run(request, parent)
        store = self.access.store
        assert store
        try:
            # Loaded by the commit's own callback, so that a caller who leaves meanwhile strands nothing.
            outcome = await store.write_one(runs.start, run, lambda made: self._started(run, placed.code, made))
        except StoreError:
            if not run.owner or await self.node.part(Member).is_known():
                raise
            outcome = await store.write_one(runs.start, run._replace(owner=None))  # This node was taken for dead.
        if not isinstance(outcome, RunRow):
            return run.id, run.key, None
        require_same(run, outcome)
        return run.id, outcome.key, outcome

    def _started(self, run: NewRun, code: Any, made_at: object) -> None:
        if not isinstance(made_at, float):
            return
        if run.owner:
            state = (run.owner, 0, 0, run.key, 0, 0, None, run.timeout, made_at, made_at, None, None, None, None)
            row = RunRow(
                run.key, run.id, run.name, "RUNNING", run.home, run.code, run.fingerprint, *state, run.metadata, None
            )
            self.engine.load(Loaded(row, run.input, [], [], {}, {}), code, fresh=True)
        elif self.node.settings.detach:
            self._entrust(run.home, run.key, 0)

    def _entrust(self, home: str, key: int, epoch: int) -> None:
        if home.startswith(MANAGER_HOME) and not self.engine.serves(home):
            self.entrusted.add(key)
            self.waiters.follow(key, (epoch << 32) - 1)

    async def start(self, request: Request, retry: bool = False) -> tuple[str, int]:
        """A script's unfinished run of this id goes on with the code just given. With `retry`, so does a failed one."""
        workflow_id, key, existing = await self.begin(request)
        if existing and existing.status not in ("SUCCESSFUL", "CANCELED"):
            row = await self.row(workflow_id)
            if row.status == "RESUMABLE" or (retry and row.status in ("FAILED", "BLOCKED")):
                await self.revive(row, False, request)
            elif row.status in ACTIVE and self.node.settings.detach:
                self._entrust(row.home, key, row.epoch)
            if retry or row.status not in ("FAILED", "BLOCKED"):
                for blocked_child in await self.placement.move(row, request):
                    await self.revive(blocked_child, False, None)
        return workflow_id, key

    async def run(self, request: Request, retry: bool = False) -> Finish:
        return await self.finish(*await self.start(request, retry), None)

    async def finish(self, workflow_id: str, key: int | None, timeout: float | None) -> Finish:
        if key is None or (timeout is not None and not self.is_loaded(key)):
            row = await self.row(workflow_id)
            key, timeout = row.key, None if row.status in (*ENDED, "BLOCKED") else timeout
        return await self.waiters.wait(workflow_id, key, timeout)

    async def resume(self, workflow_id: str, retry_failed: bool) -> int:
        row = await self.row(workflow_id)
        if row.status == "CANCELED":
            raise WorkflowConflictError(
                workflow_id, "was cancelled, so it cannot be resumed; fork it to go on from there"
            )
        if row.status in ("RESUMABLE", "FAILED", "BLOCKED") or (retry_failed and await self._has_failures(row)):
            await self.revive(row, retry_failed, None)
        return row.key

    async def _has_failures(self, row: RunRow) -> bool:
        return row.status == "SUCCESSFUL" and any(step.status == "FAILED" for step in await self.steps(row.id))

    async def revive(self, row: RunRow, retry_failed: bool, request: Request | None) -> None:
        store = await self.access.open()
        if row.status in (*ACTIVE, "RESUMABLE"):
            # What a dead owner held is handed back first, so that the run's epoch is the one that we see.
            await self.node.part(Member).bury_dead(store)
            if (row := await self.row(row.id)).status != "RESUMABLE":
                return
        if request:
            placed = await self.placement.place(request, True)
            revival = control.Revival(
                row, placed.home, placed.program.digest, placed.input if placed.code.is_graph else None
            )
        else:
            revival = control.Revival(row, *await self.placement.place_again(row))
        await store.write(control.resume, revival._replace(retry_failed=retry_failed))
        self._entrust(revival.home, row.key, row.epoch)

    async def start_over(self, row: RunRow, request: Request) -> None:
        """Run again, with these arguments and no history, what nobody carries on. Its streams and values stay."""
        placed = await self.placement.place(request, True)
        revival = control.Revival(row, placed.home, placed.program.digest, placed.input)
        await (await self.access.open()).write(control.start_over, revival)
        self._entrust(placed.home, row.key, row.epoch + 1)

    async def fork(self, workflow_id: str, from_step: int, fork_id: str | None) -> str:
        row = await self.row(workflow_id)
        home, code = await self.placement.place_again(row)
        fork_id, key = fork_id or f"{workflow_id[:400]}-fork-{new_id()[:8]}", new_key()
        await (await self.access.open()).write(control.fork, row._replace(code=code), key, fork_id, home, from_step)
        self._entrust(home, key, 0)
        return fork_id

    async def send(self, workflow_id: str, topic: str, payload: bytes, key: str | None) -> bool:
        inbox_key = mail.MADE_UP + new_id() if key is None else mail.GIVEN + key
        return await (await self._store_of(workflow_id)).write(mail.send, workflow_id, inbox_key, topic, payload)

    async def cancel(self, workflow_id: str, kill: bool) -> None:
        await (await self._store_of(workflow_id)).write(control.cancel, workflow_id, kill)
        row = await self.row(workflow_id)
        if row.status == "RESUMABLE" and row.home.startswith(MANAGER_HOME):
            await self.revive(row, False, None)  # Nobody else would ever run its clean-up.
        elif row.status == "RESUMABLE" and row.home.startswith(PINNED_HOME):
            await self.cancel(workflow_id, True)

    async def cancel_and_wait(self, workflow_id: str, kill: bool, patience: float) -> RunInfo:
        await self.cancel(workflow_id, kill)
        if (await self.row(workflow_id)).status in ACTIVE:
            with suppress(GetTimeoutError):
                await self.finish(workflow_id, None, patience)
        return await self.info(workflow_id)

    async def delete(self, workflow_id: str) -> None:
        await (await self._store_of(workflow_id)).write(control.remove, await self.row(workflow_id))

    async def progress(self, workflow_id: str) -> tuple[RunInfo, int]:
        row = await self.row(workflow_id)
        return info_of(row), await (await self.access.open()).read(queries.count_steps, row)

    async def code_path(self, workflow_id: str) -> list[str]:
        """Where the run's own modules were imported from."""
        code = (await self.row(workflow_id)).code
        return list(json.loads((await (await self.access.open()).read(runs.program, code)).details)["context"]["path"])

    async def watch(
        self,
        topic: Topic,
        query: Callable[..., Any],
        workflow_id: str,
        args: tuple[Any, ...],
        timeout: float | None = None,
    ) -> Any:
        """What `query` finds for a run, once it finds anything. Empty if the run ends first; None after `timeout`."""
        store, began = await self._store_of(workflow_id), time.monotonic()
        row, found = await store.read(query, workflow_id, *args)
        if found or row.status in ENDED or timeout == 0:
            return found or (None if row.status not in ENDED else found)
        with closing(self.access.pulse(topic | Topic.NEWS)) as pulse:
            while True:
                row, found = await store.read(query, workflow_id, *args)
                if found or row.status in ENDED:
                    return found
                if row.status == "BLOCKED":
                    raise WorkflowBlockedError(row.id, f"is BLOCKED: {row.error}")
                left = float("inf") if timeout is None else began + timeout - time.monotonic()
                if left <= 0:
                    return None
                await asyncio.sleep(0.002)
                await pulse.wait(left)

    async def published(self, workflow_id: str, name: str, timeout: float | None = None) -> bytes:
        found = await self.watch(Topic.NEWS, queries.published, workflow_id, (name,), timeout)
        if found is None:
            raise GetTimeoutError(f"workflow {workflow_id!r} has not published {name!r} after {timeout:g} s")
        if not found:
            raise KeyError(f"workflow {workflow_id!r} ended without publishing {name!r}")
        return found[0]  # type: ignore[no-any-return]

    async def items(self, workflow_id: str, stream: str, offset: int) -> list[Any]:
        return await self.watch(Topic.NEWS, queries.items, workflow_id, (stream, offset))  # type: ignore[no-any-return]

    async def step_outcome(self, workflow_id: str, task_id: str) -> Finish:
        found = await self.watch(Topic.NEWS, queries.step_result, workflow_id, (task_id,))
        if not found:
            raise ValueError(f"workflow {workflow_id!r} has recorded no step with the task_id {task_id!r}")
        finish: Finish = found[0][0]
        if not is_continuation(finish.result):
            return finish
        if value := await self.watch(Topic.NEWS, queries.published, workflow_id, (continuation_key(*found[0][1]),)):
            return finish._replace(result=value[0])
        ending = await self.finish(workflow_id, None, None)
        if ending.status != "SUCCESSFUL":
            return ending
        raise ValueError(
            f"the step {task_id!r} of workflow {workflow_id!r} returned a continuation whose value was not kept: "
            "it failed, or the step was not named with workflow.options(task_id=...)"
        )

    async def stop(self, grace: float) -> None:
        self.waiters.stop()


def require_same(run: NewRun, existing: RunRow) -> None:
    if existing.fingerprint != run.fingerprint:
        other = "other arguments" if existing.name == run.name else f"another workflow, {existing.name}"
        raise WorkflowConflictError(run.id, f"was already started with {other}; choose another id, or delete that run")

"""What a node does to runs on a caller's behalf. The async, blocking and command-line forms all come here."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from actorflow._manager.membership import Membership
from actorflow._node.node import LocalNode
from actorflow._store.driver.store import Store
from actorflow._store.queries import control, inbox, lookups, resuming, runs
from actorflow._store.queries.history import Loaded
from actorflow._store.records import (
    ACTIVE,
    ENDED,
    FINGERPRINTS,
    MANAGER_ROUTE,
    PINNED_ROUTE,
    Finish,
    Limits,
    NewRun,
    Program,
    RunInfo,
    RunRow,
    Search,
    StepInfo,
    Topic,
    info_of,
    new_key,
)
from actorflow.exceptions import GetTimeoutError, StoreError, WorkflowBlockedError, WorkflowConflictError
from actorflow.workflow._engine.ending import log_unread
from actorflow.workflow._engine.engine import Engine
from actorflow.workflow._engine.planning import plan_fork, plan_resume
from actorflow.workflow._engine.routing import Placement
from actorflow.workflow._engine.waiters import Waiters
from actorflow.workflow._graphs import continuation_key, is_continuation
from actorflow.workflow._handle import new_id
from actorflow.workflow._replay.answers import ALL, THIS, Answers
from actorflow.workflow._replay.comparing import arguments_fingerprint
from actorflow.workflow._replay.past_calls import entries_of
from actorflow.workflow._replay.setup import patch_count
from actorflow.workflow._requests import Request, require_same

_NO_ANSWERS = Answers(strict=False)
log = logging.getLogger("actorflow")


def _fingerprint(request: Request, stored: bytes) -> bytes:
    return request.fingerprint or arguments_fingerprint(request.name, *request.arguments(stored), FINGERPRINTS)


class Runs:
    def __init__(self, node: LocalNode) -> None:
        self.node, self.access = node, node.storage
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
        raise inbox.not_found(workflow_id)

    async def row(self, workflow_id: str) -> RunRow:
        return await (await self._store_of(workflow_id)).read(lookups.look_up, workflow_id)

    async def info(self, workflow_id: str) -> RunInfo:
        return info_of(await self.row(workflow_id))

    async def steps(self, workflow_id: str) -> list[StepInfo]:
        return await (await self._store_of(workflow_id)).read(lookups.steps, workflow_id)

    async def find(self, search: Search) -> list[RunInfo]:
        store = await self.access.existing()
        return list(map(info_of, await store.read(lookups.find, search))) if store else []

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
            and self.engine.serves(placed.route)
        )
        check = _fingerprint(request, placed.input)
        fields = (request.name, placed.route, placed.program.digest, check, placed.input)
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
            request.definition,
            0 if patch_count(placed.code) else None,
        )
        return run, placed

    async def begin(
        self, request: Request, parent: int | None = None, may_edit: bool = False
    ) -> tuple[str, int, RunRow | None]:
        """Start a run. Gives its id and key, and its row if the id had been started before.

        With `may_edit`, a graph that has failed, or a child of `parent`, may be given again with other arguments.
        """
        run, placed = await self.new_run(request, parent)
        store = self.access.store
        assert store
        try:
            # Loaded by the commit's own callback, so that a caller who leaves meanwhile strands nothing.
            outcome = await store.write_one(runs.start, run, lambda made: self._started(run, placed.code, made))
        except StoreError:
            if not run.owner or await self.node.part(Membership).is_known():
                raise
            outcome = await store.write_one(runs.start, run._replace(owner=None))  # This node was taken for dead.
        if not isinstance(outcome, RunRow):
            return run.id, run.key, None
        if not (may_edit and await self._is_editable(request, outcome, parent)):
            require_same(request, run, outcome)
        return run.id, outcome.key, outcome

    async def _is_editable(self, request: Request, existing: RunRow, parent: int | None) -> bool:
        """Whether it is that parent's child or, with no parent, a failed graph that ends in a node of the same name."""
        if parent:
            found = await (await self.access.open()).read(resuming.parent_of, existing.key)
            return found is not None and found.key == parent
        if existing.status != "FAILED" or not request.source.is_graph or request.name != existing.name:
            return False
        program: Program = await (await self.access.open()).read(runs.program, existing.code)
        return bool(json.loads(program.details)["is_graph"])

    def _started(self, run: NewRun, code: Any, made_at: object) -> None:
        if not isinstance(made_at, float):
            return
        if run.owner:
            state = (run.owner, 0, 0, run.key, 0, 0, None, run.timeout, made_at, made_at, None, None, None, None)
            row = RunRow(
                run.key, run.id, run.name, "RUNNING", run.route, run.code, run.fingerprint, *state, run.metadata, None
            )
            self.engine.load(Loaded(row, run.input, [], [], {}, {}, unreached=run.unreached), code, fresh=True)
        elif self.node.settings.kind.uses_manager:
            self._entrust(run.route, run.key, 0)

    def _entrust(self, route: str, key: int, epoch: int) -> None:
        if route.startswith(MANAGER_ROUTE) and not self.engine.serves(route):
            self.entrusted.add(key)
            self.waiters.follow(key, (epoch << 32) - 1)

    async def start(self, request: Request, retry: Answers | None = None) -> tuple[str, int]:
        """A script's unfinished run of this id goes on with the code just given. With `retry`, so does a failed one."""
        workflow_id, key, existing = await self.begin(request, may_edit=retry is not None)
        if existing and existing.status not in ("SUCCESSFUL", "CANCELED"):
            row = await self.row(workflow_id)
            if row.status == "RESUMABLE" or (retry and row.status in ("FAILED", "BLOCKED")):
                await self.revive(row, retry or _NO_ANSWERS, request)
            elif row.status in ACTIVE and self.node.settings.kind.uses_manager:
                self._entrust(row.route, key, row.epoch)
            if retry or row.status not in ("FAILED", "BLOCKED"):
                for blocked_child in await self.placement.move(row, request):
                    await self.revive(blocked_child)
            if retry and retry.named and row.status in ACTIVE:
                await self._answer_blocked_children(row, retry)
        return workflow_id, key

    async def run(self, request: Request, retry: Answers | None = None) -> Finish:
        return await self.finish(*await self.start(request, retry), None)

    async def finish(self, workflow_id: str, key: int | None, timeout: float | None) -> Finish:
        if key is None or (timeout is not None and not self.is_loaded(key)):
            row = await self.row(workflow_id)
            key, timeout = row.key, None if row.status in (*ENDED, "BLOCKED") else timeout
        return await self.waiters.wait(workflow_id, key, timeout)

    async def resume(self, workflow_id: str, answers: Answers | bool) -> int:
        """`answers` may be just `retry_failed`, which is how a body that resumes another run has always recorded it."""
        answers = answers if isinstance(answers, Answers) else Answers(bool(answers))
        row = await self.row(workflow_id)
        if row.status == "CANCELED":
            raise WorkflowConflictError(
                workflow_id, "was cancelled, so it cannot be resumed; fork it to go on from there"
            )
        if row.status in ACTIVE and await self._answer_blocked_children(row, answers):
            return row.key
        if answers.rerun and answers.strict and row.status in (*ACTIVE, "RESUMABLE"):
            raise WorkflowConflictError(workflow_id, "has not ended, so none of its steps can be run again; fork it")
        if row.status in ("RESUMABLE", "FAILED", "BLOCKED") or await self._has_more_to_do(row, answers):
            await self.revive(row, answers)
        return row.key

    async def _has_more_to_do(self, row: RunRow, answers: Answers) -> bool:
        if row.status != "SUCCESSFUL" or not (answers.retry_failed or answers.rerun):
            return False
        past = await (await self.access.open()).read(resuming.past, row)
        return bool(answers.rerun - {ALL}) or any(entry.failed for entry in entries_of(past))

    async def revive(
        self, row: RunRow, answers: Answers = _NO_ANSWERS, request: Request | None = None, is_for_parent: bool = False
    ) -> None:
        store = await self.access.open()
        if row.status in (*ACTIVE, "RESUMABLE"):
            # What a dead owner held is handed back first, so that the run's epoch is the one that we see.
            await self.node.part(Membership).bury_dead(store)
            if (row := await self.row(row.id)).status != "RESUMABLE":
                return
        plan = None if row.status == "RESUMABLE" else await plan_resume(store, row, answers, is_for_parent)
        if request:
            placed = await self.placement.place(request, True)
            given = placed.input if placed.code.is_graph else None
            revival = resuming.Revival(row, placed.route, placed.program.digest, given, plan)
            if given is not None and plan is not None:
                edited = resuming.Redefinition(request.name, _fingerprint(request, given), request.definition)
                revival = revival._replace(edited=edited)
        else:
            revival = resuming.Revival(row, *await self.placement.place_again(row), plan=plan)
        await store.write(resuming.resume, revival)
        self._entrust(revival.route, row.key, row.epoch)

    async def redefine(self, row: RunRow, request: Request, answers: Answers) -> bool:
        """Let a child that has not succeeded go on as another workflow or with other arguments, if those differ."""
        store, placed = await self.access.open(), await self.placement.place(request, True)
        edited = resuming.Redefinition(request.name, _fingerprint(request, placed.input), request.definition)
        is_other = False
        while row.status != "SUCCESSFUL" and (row.name, row.fingerprint) != (edited.name, edited.fingerprint):
            plan = await plan_resume(store, row, answers, True)
            revival = resuming.Revival(row, placed.route, placed.program.digest, placed.input, plan, edited)
            await store.write(resuming.resume, revival)  # Which does nothing if the run has changed meanwhile.
            row, is_other = await self.row(row.id), True
        return is_other

    async def _answer_blocked_children(self, row: RunRow, answers: Answers) -> bool:
        """Pass a person's answers on to the children that hold a run up. False if there are none."""
        keep, rerun = answers.names()
        store = await self.access.open()
        blocked = await store.read(lookups.blocked_below, [row.key])
        if THIS in answers.rerun and len(blocked) > 1:
            raise WorkflowConflictError(row.id, f"has {len(blocked)} blocked children; give 'this' for one of those")
        for child in blocked:
            await self.revive(await self.row(child.id), Answers(False, keep, rerun, strict=False))
        return bool(blocked)

    async def start_over(self, row: RunRow, request: Request) -> None:
        """Run again, with these arguments and no history, what nobody carries on. Its streams and values stay."""
        placed = await self.placement.place(request, True)
        revival = resuming.Revival(row, placed.route, placed.program.digest, placed.input)
        await (await self.access.open()).write(resuming.start_over, revival)
        self._entrust(placed.route, row.key, row.epoch + 1)

    async def fork(self, workflow_id: str, from_step: int, fork_id: str | None, answers: Answers = _NO_ANSWERS) -> str:
        row, store = await self.row(workflow_id), await self.access.open()
        plan = await plan_fork(store, row, answers, from_step)
        revival = resuming.Revival(row, *await self.placement.place_again(row), plan=plan)
        fork_id, key = fork_id or f"{workflow_id[:400]}-fork-{new_id()[:8]}", new_key()
        await store.write(resuming.fork, revival, key, fork_id)
        self._entrust(revival.route, key, 0)
        return fork_id

    async def send(self, workflow_id: str, topic: str, payload: bytes, key: str | None) -> bool:
        inbox_key = inbox.MADE_UP + new_id() if key is None else inbox.GIVEN + key
        return await (await self._store_of(workflow_id)).write(inbox.send, workflow_id, inbox_key, topic, payload)

    async def cancel(self, workflow_id: str, kill: bool) -> None:
        before = await (await self._store_of(workflow_id)).write(control.cancel, workflow_id, kill)
        row = await self.row(workflow_id)
        if before.status == "BLOCKED" and not kill:
            log.warning("workflow %r: %s", row.id, row.error)
        if row.status == "CANCELED" != before.status and (kill or before.status != "RUNNING"):  # Else its owner does.
            log_unread(row.id, row.status, row.unread)
        if row.status == "RESUMABLE" and row.route.startswith(MANAGER_ROUTE):
            await self.revive(row)  # Nobody else would ever run its clean-up.
        elif row.status == "RESUMABLE" and row.route.startswith(PINNED_ROUTE):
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
        return info_of(row), await (await self.access.open()).read(lookups.count_steps, row)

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
        with closing(self.access.subscribe(topic | Topic.RUNS)) as subscription:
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
                await subscription.wait(left)

    async def published(self, workflow_id: str, name: str, timeout: float | None = None) -> bytes:
        found = await self.watch(Topic.RUNS, lookups.published, workflow_id, (name,), timeout)
        if found is None:
            raise GetTimeoutError(f"workflow {workflow_id!r} has not published {name!r} after {timeout:g} s")
        if not found:
            raise KeyError(f"workflow {workflow_id!r} ended without publishing {name!r}")
        return found[0]  # type: ignore[no-any-return]

    async def items(self, workflow_id: str, stream: str, offset: int) -> list[Any]:
        return await self.watch(Topic.RUNS, lookups.items, workflow_id, (stream, offset))  # type: ignore[no-any-return]

    async def step_outcome(self, workflow_id: str, task_id: str) -> Finish:
        found = await self.watch(Topic.RUNS, lookups.step_result, workflow_id, (task_id,))
        if not found:
            raise ValueError(f"workflow {workflow_id!r} has recorded no step with the task_id {task_id!r}")
        finish: Finish = found[0][0]
        if not is_continuation(finish.result):
            return finish
        if value := await self.watch(Topic.RUNS, lookups.published, workflow_id, (continuation_key(*found[0][1]),)):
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

"""Waiting for runs to end, and showing a script what the steps of its runs print."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from actorflow._store.driver.sql import Tx
from actorflow._store.queries import history, lookups
from actorflow._store.records import ENDED, MANAGER_ROUTE, PINNED_ROUTE, Finish, RunRow, Topic, key_at, waits_for_store
from actorflow._system.output import Printed
from actorflow.exceptions import ActorflowError, GetTimeoutError, NodeDiedError, StoreError, WorkflowNotFoundError

if TYPE_CHECKING:
    from actorflow.workflow._engine.runs import Runs

# How long a run may be RESUMABLE before its waiters are told: a manager may be just about to take it up.
ORPHAN_PATIENCE = 5.0
REVIVALS = 3
_RECENT = 60.0
_LOOK_BELOW_PERIOD, _MOST_WARNINGS = 2.0, 10
log = logging.getLogger("actorflow")


def _look(tx: Tx, keys: list[int]) -> tuple[dict[int, RunRow], dict[int, bytes]]:
    rows = lookups.standing(tx, keys)
    ended = history.outcomes(tx, [key for key, row in rows.items() if row.status in ENDED])
    return rows | {outcome.row.key: outcome.row for outcome in ended}, {o.row.key: o.result for o in ended}


class Waiters:
    def __init__(self, client: Runs) -> None:
        self._runs, self._node, self._access = client, client.node, client.access
        self._futures: dict[int, dict[asyncio.Future[Finish], bool]] = {}  # With whether each outwaits the store.
        self._revivals: Counter[int] = Counter()
        self._elsewhere: dict[int, str] = {}  # The awaited runs that are not loaded here, with their ids.
        self._ids: dict[int, str] = {}
        self._orphaned: dict[int, float] = {}
        self._cursors: dict[int, int] = {}  # The runs whose output is shown, and how far.
        self._children: set[int] = set()  # The recent children of those, which are followed too, and only once.
        self._blocked: set[lookups.BlockedChild] = set()
        self._look_below_at = 0.0
        self._polling = self._tailing = False
        self._showing = asyncio.Lock()

    async def wait(self, workflow_id: str, key: int, timeout: float | None) -> Finish:
        future: asyncio.Future[Finish] = self._node.loop.create_future()
        (futures := self._futures.setdefault(key, {}))[future] = waits_for_store.get()
        self._ids[key] = workflow_id
        try:
            if not self._runs.is_loaded(key):
                self.left(key, None)
            if timeout is None:
                return await future
            async with asyncio.timeout(timeout):
                return await future
        except TimeoutError:
            raise GetTimeoutError(f"workflow {workflow_id!r} has not ended after {timeout:g} s") from None
        finally:
            if self._futures.get(key) is futures:  # It gave up before the run ended.
                del futures[future]
                if not futures:
                    self._tell(key, None)

    def left(self, key: int, finish: Finish | None) -> None:
        if finish:
            self._access.heard_here = key in self._futures
            self._tell(key, finish)
        elif key in self._futures:
            self._elsewhere[key] = self._ids[key]
            if not self._polling:
                self._polling = True
                self._subscription = self._access.subscribe(Topic.RUNS)
                self._node.spawn(self._poll())
            self._subscription.wake()

    def _tell(self, key: int, outcome: Finish | Exception | None) -> None:
        for table in (self._elsewhere, self._ids, self._orphaned, self._revivals):
            table.pop(key, None)
        if outcome:
            self._runs.entrusted.discard(key)
        for future in self._futures.pop(key, ()):
            if outcome and not future.done():
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)

    async def _poll(self) -> None:
        with closing(self._subscription):
            while True:
                await self._subscription.wait()
                began, watched = time.monotonic(), dict(self._elsewhere)
                try:
                    if watched:
                        await self._look_at(watched)
                except StoreError as error:
                    for key in watched:
                        for future, outwaits in self._futures.get(key, {}).items():
                            if not (outwaits or future.done()):
                                future.set_exception(error)
                if len(watched) > 20:  # Looking at many must leave most of the time to the work itself.
                    await asyncio.sleep(min(2 * (time.monotonic() - began), 1))

    async def _look_at(self, watched: dict[int, str]) -> None:
        rows, results = await (await self._access.open()).read(_look, list(watched))
        if results and self._tailing:
            await self._show_output(set(results))
        for key, workflow_id in watched.items():
            if (row := rows.get(key)) is None:
                self._tell(key, WorkflowNotFoundError(workflow_id, "was deleted"))
            elif key in results or row.status == "BLOCKED":
                self._tell(key, Finish(row.id, row.status, row.error, results.get(key, b"")))
            elif row.status == "RESUMABLE":
                await self._handle_orphan(row)
            else:
                self._orphaned.pop(key, None)
        await self._warn_of_blocked_children({key: row for key, row in rows.items() if key in self._elsewhere})

    async def _warn_of_blocked_children(self, rows: dict[int, RunRow]) -> None:
        """Their parents go on waiting, so whoever waits for those would otherwise hear nothing."""
        parents = [key for key, row in rows.items() if "workflow " in (row.waiting_for or "")]
        if not parents or time.monotonic() < self._look_below_at:
            return
        self._look_below_at = time.monotonic() + _LOOK_BELOW_PERIOD
        blocked = await (await self._access.open()).read(lookups.blocked_below, parents)
        known, self._blocked = self._blocked, set(blocked)
        for child in [child for child in blocked if child not in known][:_MOST_WARNINGS]:
            message = "workflow %r waits for its child %r, which is BLOCKED: %s"
            log.warning(message, rows[child.ancestor].id, child.id, child.error)

    async def _handle_orphan(self, row: RunRow) -> None:
        # This script gave it to a manager that has died, and supplies another; but the run may be what kills them.
        if row.key in self._runs.entrusted and self._revivals[row.key] < REVIVALS:
            self._revivals[row.key] += 1
            with suppress(ActorflowError):
                return await self._runs.revive(row)
        since = self._orphaned.setdefault(row.key, time.monotonic())
        if time.monotonic() - since > ORPHAN_PATIENCE:
            self._orphaned[row.key] = float("inf")
            if row.route.startswith(MANAGER_ROUTE):
                why = "its manager is gone; `actorflow workflow resume` or workflow.resume() carries it on"
                self._tell(row.key, Finish(row.id, row.status, why, b""))
            elif row.route.startswith(PINNED_ROUTE):
                self._tell(row.key, Finish(row.id, row.status, "the program that ran it is gone", b""))
            else:
                log.warning("workflow %r waits for a node that has the workflow %s; none is running", row.id, row.name)
        return None

    def follow(self, key: int, after: int) -> None:
        """Show what a run that is carried on elsewhere prints."""
        if self._node.settings.log_to_driver:
            self._cursors.setdefault(key, after)
            if not self._tailing:
                self._tailing = True
                self._node.spawn(self._tail())

    async def _tail(self) -> None:
        with closing(self._access.subscribe(Topic.OUTPUT)) as subscription:
            while True:
                await subscription.wait()
                with suppress(StoreError):
                    await self._show_output(set(self._cursors))
                await asyncio.sleep(0.02 + len(self._cursors) / 5000)

    async def _show_output(self, keys: set[int]) -> None:
        store = await self._access.open()
        async with self._showing:
            keys |= self._children
            while cursors := {key: self._cursors[key] for key in sorted(keys) if key in self._cursors}:
                floor = key_at(time.time() - _RECENT)
                lines, unfinished, children = await store.read(lookups.new_output, cursors, floor)
                for key in cursors:
                    for number, _, descriptor, label, pid, text in lines.get(key, ()):
                        self._cursors[key] = number
                        self._node.print(Printed(descriptor, text, label, pid, None))
                    if key not in unfinished:
                        del self._cursors[key]
                        self._runs.entrusted.discard(key)
                keys = set(children) - self._children
                self._children = keys | {key for key in self._children if key >= floor}
                self._cursors |= dict.fromkeys(keys - self._cursors.keys(), -1)

    def stop(self) -> None:
        for key in list(self._futures):
            self._tell(key, NodeDiedError("this node stopped while it waited for the run, which is not affected"))

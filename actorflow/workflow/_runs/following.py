"""Showing a script what the steps of its runs print while a manager runs them."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from actorflow._store.connection import StoreConnection
from actorflow._store.queries import lookups
from actorflow._store.records import Topic, key_at
from actorflow._system.output import Printed
from actorflow._system.tasks import TaskSupervisor
from actorflow.exceptions import StoreError

_FIRST_POLL = 0.2  # A script whose runs end sooner, and print nothing, never opens the store.
_RECENT = 60.0  # Children that are older than this are not looked for.


class OutputFollower:
    """Polls the store for the output of runs and of their children. `on_ended` gets the key of each that has ended."""

    def __init__(
        self,
        connection: StoreConnection,
        tasks: TaskSupervisor,
        show: Callable[[Printed], None] | None,
        on_ended: Callable[[int], object],
    ) -> None:
        self._connection, self._tasks, self._print, self._on_ended = connection, tasks, show, on_ended
        self._cursors: dict[int, int] = {}  # The number of the last line shown, by run.
        self._children: set[int] = set()  # The recent children of those runs, which are followed only once.
        self._task: asyncio.Task[None] | None = None
        self._showing = asyncio.Lock()

    def follow(self, key: int, epoch: int) -> None:
        """Show what the run's owners print from this epoch on."""
        if self._print:
            self._cursors.setdefault(key, (epoch << 32) - 1)
            self._task = self._task or self._tasks.supervise("showing the output of runs", self._poll)

    async def _poll(self) -> None:
        await asyncio.sleep(_FIRST_POLL)
        with closing(self._connection.subscribe(Topic.OUTPUT)) as subscription:
            subscription.wake()
            while True:
                await subscription.wait()
                with suppress(StoreError):
                    await self.show(set(self._cursors))
                await asyncio.sleep(0.02 + len(self._cursors) / 5000)

    async def show(self, keys: set[int]) -> None:
        """Print the new lines of those among these runs that are followed, and of the children of followed runs."""
        if not (self._task and self._print):
            return
        # Once the program is exiting, no thread can be started to open the store.
        if not (self._connection.store or threading.main_thread().is_alive()):
            return
        if not (store := await self._connection.existing()):
            return
        async with self._showing:
            keys |= self._children
            while cursors := {key: self._cursors[key] for key in sorted(keys) if key in self._cursors}:
                floor = key_at(time.time() - _RECENT)
                lines, unfinished, children = await store.read(lookups.new_output, cursors, floor)
                for key in cursors:
                    for line in lines.get(key, ()):
                        self._cursors[key] = line.number
                        self._print(Printed(line.descriptor, line.text, line.label, line.pid, None))
                    if key not in unfinished:
                        del self._cursors[key]
                        self._on_ended(key)
                keys = set(children) - self._children
                self._children = keys | {key for key in self._children if key >= floor}
                self._cursors |= dict.fromkeys(keys - self._cursors.keys(), -1)

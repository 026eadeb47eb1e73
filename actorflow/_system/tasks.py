"""Background tasks that have an owner: it restarts those that fail, and cancels them all when it stops."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from actorflow._system.decimals import new_context

T = TypeVar("T")
# Long enough to outlast a deploy that removes a folder, or a moment without file descriptors.
GIVE_UP_AFTER = 120.0
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0
_HEALTHY_AFTER = 30.0
_jitter = random.Random()  # Apart from the shared generator, which the user may have seeded.
log = logging.getLogger("actorflow")


def back_off(first: float, longest: float, attempt: int) -> float:
    """A delay that doubles with each attempt. The jitter keeps what failed together from retrying together."""
    return min(longest, first * 2.0 ** min(attempt - 1, 40) * _jitter.uniform(1, 1.2))


class TaskSupervisor:
    """Owns the background tasks of a node, a manager or a client. Use it on its event loop only.

    `on_fatal` is given the cause when a supervised task keeps failing, and should stop the owner.
    """

    def __init__(self, on_fatal: Callable[[str], None]) -> None:
        self._on_fatal = on_fatal
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[object]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a piece of work once. If it raises, that is logged."""
        task = self._loop.create_task(work, context=new_context())
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def supervise(self, what: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Run a loop until it returns or is cancelled, and call `work` again, with back-off, whenever it raises.

        It is given up once it has failed for `GIVE_UP_AFTER` seconds without running for half a minute in between.
        `what` says what it does, as in "firing schedules".
        """
        return self.spawn(self._restart_on_failure(what, work))

    async def _restart_on_failure(self, what: str, work: Callable[[], Awaitable[object]]) -> None:
        failures, failing_since = 0, 0.0
        while True:
            began = time.monotonic()
            try:
                await work()
                return None
            except Exception as error:
                now = time.monotonic()
                if not failures or now - began >= _HEALTHY_AFTER:
                    failures, failing_since = 0, now
                    log.error("%s failed, and is being restarted", what, exc_info=error)
                failures += 1
                if now - failing_since >= GIVE_UP_AFTER:
                    return self._on_fatal(f"{what} failed {failures} times in a row: {type(error).__name__}: {error}")
            await asyncio.sleep(back_off(_FIRST_DELAY, _LONGEST_DELAY, failures))

    def _done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("an internal error in actorflow", exc_info=error)

    async def stop(self) -> None:
        """Cancel every task, and give them a second to end."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)

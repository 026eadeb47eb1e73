"""Sending a script's starts over its link to the manager's node, and hearing the results there.

That node inserts each run as its own, as an embedded node would, so the script need not open the store. The link is
only the fast way: if the node is gone or does not answer, the script inserts the run itself and polls for its result.
It does so in a burst of starts too, since the node then claims the runs in batches, which takes half the time.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple, cast

from actorflow._cluster.links import Connection, Links
from actorflow._manager.contexts import Context
from actorflow._model.call_state import Call
from actorflow._model.objects import value_of
from actorflow._node.node import LocalNode
from actorflow._store.queries import runs
from actorflow._store.records import Finish, NewRun, Program, RunRow
from actorflow.exceptions import NodeDiedError, StoreError
from actorflow.workflow._engine.engine import Engine
from actorflow.workflow._engine.inserting import insert
from actorflow.workflow._runs.waiters import finish_of

_NODE_START_TIMEOUT = 20.0
_ANSWER_TIMEOUT = 2.0
_BYTES_A_SECOND = 10e6  # A large start is given longer.
_PROGRAM_KEPT_FOR = 300.0  # Well within the time for which pruning leaves unused code alone.
_MOST_REMEMBERED = 10_000
_BURST_GAP = 0.02
_MOST_WATCHED = 4  # Only the latest runs, since one read of the store for many is cheaper than a message for each.


class Inserted(NamedTuple):
    existing: RunRow | None  # The run that had its id already.
    printed: int  # The node's count of what its runs have printed.


class Departure(NamedTuple):
    finish: Finish | None  # None if the run has not ended.
    printed: int


class Ended(NamedTuple):
    finish: Finish
    may_have_printed: bool


async def _insert_here(node: LocalNode, request: Call, run: NewRun, program: Program | None) -> Inserted:
    """Runs on the manager's node. The `program` is sent only the first time."""
    engine = node.part(Engine)
    if program:
        await engine.store.write(runs.save_program, program)
    code = engine.cached_code(run.code) or program or await engine.store.read(runs.program, run.code)
    printed = engine.printed
    return Inserted(await insert(engine, run, code), printed)


async def _await_departure(node: LocalNode, request: Call, key: int) -> Departure:
    """Runs on the manager's node."""
    engine = node.part(Engine)
    finish = await (engine.departure(key) if key in engine.executions else engine.store.read(finish_of, key))
    return Departure(finish, engine.printed)


class _Sent(NamedTuple):
    connection: Connection
    printed: int


class Handover:
    """A node's way to a manager, and to the node that the manager keeps for it. It is the router's `Manager`."""

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._context: Context | None = None  # The one that was last attached, with its route.
        self._route = ""
        self._connection: Connection | None = None  # To the node of that route.
        self._connecting = asyncio.Lock()
        self._programs: dict[bytes, float] = {}  # Those sent over that link, with when to send each again.
        self._overdue: Call | None = None  # A start that the node has not answered in time.
        self._sent: dict[int, _Sent] = {}
        self._last_start_at = 0.0

    async def route_for(self, context: Context) -> str:
        route = (await self._node.part(Links).managers.attach(context)).route
        if route != self._route:
            self._context, self._route, self._connection = context, route, None
        return route

    async def _connect(self, route: str) -> Connection | None:
        async with self._connecting:
            if route != self._route or not self._context:
                return None
            if not self._connection or self._connection.link.closed:
                links, self._connection, self._overdue = self._node.part(Links), None, None
                with suppress(NodeDiedError, TimeoutError):
                    async with asyncio.timeout(_NODE_START_TIMEOUT):
                        attachment = await links.managers.attach(self._context, wait=True)
                        if attachment.node_id and attachment.route == route == self._route:
                            self._programs.clear()
                            self._connection = await links.to(attachment.node_id, links.managers.attached_to)
            return self._connection

    def is_in_burst(self, route: str) -> bool:
        """Note a start. True if it comes straight after many that the route's node has taken and nobody has awaited."""
        before, self._last_start_at = self._last_start_at, time.monotonic()
        is_linked = route == self._route and self._connection is not None and not self._connection.link.closed
        return is_linked and len(self._sent) >= _MOST_WATCHED and self._last_start_at - before < _BURST_GAP

    async def insert(self, run: NewRun, program: Program) -> Inserted | None:
        """Have the node of the run's route insert it. None if that did not answer, though it may still do so."""
        connection = await self._connect(run.route)
        if not connection or (self._overdue and self._overdue.ref._outcome is None):
            return None
        now = time.monotonic()
        is_known = now < self._programs.get(program.digest, 0)
        request = connection.tell(_insert_here, run, None if is_known else program)
        size = len(run.input) + (0 if is_known else len(program.data or b""))
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT + size / _BYTES_A_SECOND):
                await request.ref._done()
            inserted = cast(Inserted, value_of(request.ref._outcome))
        except (NodeDiedError, TimeoutError):
            self._overdue = request
            return None
        if len(self._sent) >= _MOST_WATCHED:
            del self._sent[next(iter(self._sent))]
        if len(self._programs) >= _MOST_REMEMBERED:
            self._programs.clear()
        if not is_known and connection is self._connection:
            self._programs[program.digest] = now + _PROGRAM_KEPT_FOR
        if not inserted.existing:
            self._sent[run.key] = _Sent(connection, inserted.printed)
        return inserted

    def has_sent(self, key: int) -> bool:
        return key in self._sent

    async def ending(self, key: int) -> Ended | None:
        """Wait until a run that was sent leaves its node. None if it has not ended then, or that node is gone."""
        if sent := self._sent.pop(key, None):
            with suppress(NodeDiedError, StoreError):
                departure: Departure = await sent.connection.ask(_await_departure, key)
                if departure.finish:
                    return Ended(departure.finish, departure.printed != sent.printed)
        return None

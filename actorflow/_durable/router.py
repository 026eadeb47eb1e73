"""Where a node's calls to durable actors come in. Importing this loads nothing of the store."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import TYPE_CHECKING

from actorflow._durable.invocations import Invocation
from actorflow._durable.pending import Channel, PendingCalls
from actorflow._model.call_state import Call
from actorflow._node.node import LocalNode
from actorflow.exceptions import NodeDiedError

if TYPE_CHECKING:
    from actorflow._durable.activation_table import ActivationTable


class CallRouter:
    """Passes calls to the activation table, in the order in which each caller made them to each actor.

    A call is held while the store opens, or while a ref among its arguments has no value.
    """

    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._pending = node.part(PendingCalls)
        self._table: ActivationTable | None = None  # Once the store is open.
        self._resolving: dict[Call, asyncio.Future[None]] = {}

    def submit(self, invocation: Invocation, caller: object) -> None:
        options, pending = invocation.options, self._pending
        if pending.stopped:
            return pending.fail(invocation, NodeDiedError(f"the node was shut down before {invocation} was called"))
        # A step waits as long as it takes, so that its run never records a failure for a call that still takes effect.
        pending.set_timeout(invocation, math.inf if options.is_step or options.delay is not None else options.timeout)
        channel = (invocation.cls.name, invocation.key, caller)
        if pending.held and channel in pending.held:
            return pending.held[channel].append(invocation)
        if self._table and type(invocation.args) is bytes and not invocation.call.deps:
            return self._table.submit(invocation)
        pending.held[channel] = deque([invocation])
        self._node.spawn(self._release_held(channel))
        return None

    async def _release_held(self, channel: Channel) -> None:
        """Pass on a channel's calls one by one, as each becomes ready."""
        held = self._pending.held[channel]
        while held:
            try:
                table = await self._open_table()
                await self._resolve_arguments(held[0])
                if not self._pending.stopped:
                    table.submit(held[0])
            except Exception as error:
                self._pending.fail(held[0], error)
            held.popleft()
        del self._pending.held[channel]

    async def _open_table(self) -> ActivationTable:
        from actorflow._durable.activation_table import (
            ActivationTable,  # It loads the store, which a mere handle need not.
        )

        table = self._node.part(ActivationTable)
        await table.ready()
        self._table = table
        return table

    async def _resolve_arguments(self, invocation: Invocation) -> None:
        """Wait for the refs among a call's arguments. A cancel or a timeout ends the wait, and frees later calls."""
        call = invocation.call
        if call.settled or (type(invocation.args) is bytes and not call.deps):
            return
        resolving = self._resolving[call] = asyncio.ensure_future(invocation.resolve_arguments())
        call.backend = self
        try:
            await asyncio.wait([resolving])
        finally:
            call.backend = None
            self._resolving.pop(call).cancel()
        if not resolving.cancelled():
            resolving.result()

    def interrupt(self, call: Call, force: bool) -> None:
        """Stop waiting for a call's arguments. The router is the call's back end during that wait."""
        self._resolving[call].cancel()

    async def stop(self, grace: float) -> None:
        """Do nothing: `PendingCalls` fails the calls that are left."""

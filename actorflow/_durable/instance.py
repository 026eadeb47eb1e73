"""Running one method on a durable actor's instance, and working out what must then be committed."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Callable, Sequence
from types import CoroutineType

from actorflow._durable import call_records, retries
from actorflow._durable.inbox import Inbox
from actorflow._durable.inner_calls import InnerCalls, Trail
from actorflow._durable.invocations import DELETE, Invocation, Runner, serving
from actorflow._durable.pending import PendingCalls
from actorflow._durable.state import LoadedActor
from actorflow._model import runtime
from actorflow._model.objects import NONE, Outcome, pack, unpack
from actorflow._store.driver.sql import Tx
from actorflow._system import decimals
from actorflow.exceptions import ActorDiedError
from actorflow.workflow._stored import as_payload, frozen

MAX_TRIES = 5  # A stored call fails once its process has died during it this often.
Writes = Sequence[Callable[[Tx], object]]


class Instance:
    """An actor's committed state, and the user's object that is loaded from it when a method is to run."""

    committed_state: bytes | None = None
    _loaded: LoadedActor | None = None

    def __init__(self, kind: str, key: str, pending: PendingCalls, inbox: Inbox) -> None:
        self._kind = kind
        self._key = key
        self._pending = pending
        self._inbox = inbox

    def unload(self) -> None:
        """Discard the object, so that the next call loads it from the committed state."""
        self._loaded = None

    def _load(self, invocation: Invocation) -> tuple[LoadedActor, bytes | None]:
        """The instance and, for an inner call, its state before the call.

        A newly loaded instance is saved again for that, because it may not give the very bytes that it came from.
        """
        if self._loaded and self._loaded.cls is invocation.cls:  # A notebook or a later script may redefine the class.
            return self._loaded, self.committed_state
        self._loaded = LoadedActor(invocation.cls, self._key, self.committed_state)
        return self._loaded, self._loaded.save() if invocation.outer_call else None

    async def run(
        self, invocation: Invocation, inner: InnerCalls | None, runner: Runner
    ) -> tuple[bytes | None, Outcome, Writes]:
        """Run the method. Gives the state after it, its result, and what else to write with them."""
        call, outer = invocation.call, invocation.outer_call
        if invocation.tries > MAX_TRIES:
            raise ActorDiedError(f"{invocation} was begun {MAX_TRIES} times, and each time its process died")
        if inner and inner.earlier.refusal:
            raise call_records.refusal(inner.earlier.refusal)
        if invocation.method == DELETE:
            self._loaded = None
            forget = functools.partial(retries.forget_all, kind=self._kind, key=self._key)
            return None, NONE, [forget, outer.commit(None, None, 0)] if outer else [forget]
        times_method_only = invocation.from_inbox or invocation.options.is_step
        if times_method_only:
            self._pending.set_timeout(invocation, invocation.options.timeout)
        decimals.reset()
        token = serving.set(invocation)
        invocation.begin(runner)
        if inner:
            inner.cancel_method = functools.partial(runner.interrupt, call, True)
            runtime.scope.set(Trail(inner))
        try:
            loaded, before = self._load(invocation)
            args, kwargs = unpack(invocation.args)
            value = getattr(loaded.instance, invocation.method)(*args, **kwargs)
            if type(value) is CoroutineType:
                value = await value
            result = NONE if value is None else pack(value, f"the result of {call.spec.name}")
            if type(result) is not bytes:
                result = as_payload(await frozen(result, f"the result of {invocation}"))
            for delayed in invocation.delayed_calls or ():
                await delayed.resolve_arguments()
        finally:
            invocation.end()
            serving.reset(token)
            if inner:
                inner.cancel_method = None
                runtime.scope.set(None)
        if invocation.delayed_calls:
            await self._inbox.await_withdrawals(invocation.delayed_calls)
        if call.settled:  # The method was cancelled, and swallowed that.
            raise asyncio.CancelledError
        if inner:
            inner.require_complete()
        if times_method_only:
            self._pending.set_timeout(invocation, math.inf)
        if invocation.delayed_calls:
            invocation.delayed_calls = [delayed for delayed in invocation.delayed_calls if not delayed.call.settled]
        saved = loaded.save()
        if inner:
            inner.is_done = True
            if outer:
                before = None if invocation.delayed_calls else before  # With those, its state is not all that it did.
                return saved, result, [outer.commit(before, saved, inner.recorded)]
        return saved, result, ()

"""A call's life on the node that owns it: waiting for its arguments, timeouts, retries, cancelling and its end."""

from __future__ import annotations

import asyncio
import functools
import logging
from typing import TYPE_CHECKING, Any

from actorflow._execution.runner import Result
from actorflow._model import runtime
from actorflow._model.calls import CREATE, METHOD, SERVICE, TASK, Call
from actorflow._model.objects import Failure, ObjectRef, pack, unpack
from actorflow._model.observing import observers
from actorflow._model.strategies import InGroup
from actorflow._node.actors import Actor, PendingActor
from actorflow.exceptions import ActorDiedError, TaskCancelledError, TaskTimeoutError

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode

STOP_PATIENCE = 1.0
log = logging.getLogger("actorflow")


class CallTable:
    def __init__(self, node: LocalNode) -> None:
        self.node = node
        self.live: set[Call] = set()

    def accept(self, call: Call) -> None:
        kind, about = call.spec.kind, call.about
        if self.node.refusal:
            return self.finish(call, self.node.refusal)
        if about is not None:
            if type(about._state) is PendingActor:
                return about._state.take(call)
            if about._owner:
                return about._owner.submit(call)
        if call.parent:
            self._inherit(call, call.parent)
        if kind == TASK:
            return self.admit(call)
        if kind == METHOD:
            assert about
            if isinstance(about._state, Actor):
                return about._state.take(call)
            died = ActorDiedError("this handle's actor belonged to a node that has stopped")
            return self.finish(call, about._outcome if isinstance(about._outcome, Failure) else Failure.of(died))
        return self.node.names.create(call) if kind == CREATE else self._serve(call)

    def _inherit(self, call: Call, parent: Call) -> None:
        spec, env = call.spec, parent.actor.runtime_env if parent.actor else parent.spec.options.runtime_env
        call.depth, call.caller = parent.depth + 1, parent.actor or parent
        call.tag, call.trace = call.tag or parent.tag, call.trace or parent.trace
        if parent.trail:
            call.trail = parent.trail
        if env and spec.needs.in_worker and spec.kind != METHOD and spec.options.runtime_env != env:
            own = spec.options.runtime_env
            # The parent's already holds the job's, and may have overridden it.
            call.spec = spec.changed(runtime_env=own.over(env) if own and own != self.node.job.runtime_env else env)
        within = (parent.actor or parent).spec.options.scheduling_strategy
        if type(within) is InGroup and within.capture and spec.reserves and not spec.options.scheduling_strategy:
            call.spec = call.spec.changed(scheduling_strategy=within._replace(bundle=-1))
        if spec.kind in (TASK, METHOD):
            if parent.children is None:
                parent.children = set()
            parent.children.add(call)

    def admit(self, call: Call) -> None:
        """Take charge of a call, and pass it on once the refs among its arguments have values."""
        self.live.add(call)
        call.ref._state = call
        if observers:
            for observer in observers:
                observer.call_began(call)
        if not call.deps and not call.extra_refs:
            return self._ready(call)
        for ref in call.extra_refs:
            ref._state = call
        call.unready = len(call.deps) + 1
        for _, ref in call.deps:
            ref._when_done(functools.partial(self._argument_done, call, ref))
        return self._argument_done(call, None)

    def _argument_done(self, call: Call, ref: ObjectRef[Any] | None) -> None:
        if ref and isinstance(ref._outcome, Failure):
            # Later, so that a long chain of calls fails one by one and not by recursion.
            return self.node.later(functools.partial(self._fail_waiting, call, ref._outcome))
        call.unready -= 1
        if not call.unready and not call.settled:
            self._ready(call)
        return None

    def _fail_waiting(self, call: Call, failure: Failure) -> None:
        if call in self.live:  # Else it was cancelled, or another argument failed first.
            self.finish(call, failure)

    def _ready(self, call: Call) -> None:
        call.timer = None
        if call.spec.kind == METHOD:
            call.actor.enqueue(call)  # type: ignore[union-attr]
        else:
            self.node.place(call)

    def started(self, call: Call) -> None:
        if call.spec.timeout is not None and not call.timer and not call.verdict:
            call.timer = self.node.loop.call_later(call.spec.timeout, self.time_out, call)

    def time_out(self, call: Call) -> None:
        spec, call.timer = call.spec, None
        error = TaskTimeoutError(f"{spec.label} did not finish within its timeout of {spec.timeout:g} s")
        call.verdict = Failure.of(error, Failure.ERROR, spec.label)
        if self._retry_delay(call, call.verdict) is None:
            call.settle(call.verdict)
        else:
            call.timer = self.node.loop.call_later(STOP_PATIENCE, self._warn_of_unstoppable, call)
        self._cancel_children(call, force=True)
        if call.backend:
            call.backend.interrupt(call, True)

    def _warn_of_unstoppable(self, call: Call) -> None:
        log.warning(
            "attempt %d of %s ran past its timeout and has not stopped, so its retry is waiting. A thread, a plain "
            "actor method or a coroutine that ignores cancelling cannot be stopped; a task with mode='process' can",
            call.attempt,
            call.spec.label,
        )

    def ended(self, call: Call, result: Result) -> None:
        """An attempt has really stopped."""
        call.backend = call.wait = None
        if call.timer:
            call.stop_timer()
        if call.verdict:
            if isinstance(result, Failure) and result is not call.verdict:
                result.seen()
            result, call.verdict = call.verdict, None
        if type(result) is Failure and not call.settled and (delay := self._retry_delay(call, result)) is not None:
            result.seen()
            call.retried_for = result
            for observer in observers:
                observer.call_retried(call, result)
            call.attempt += 1
            if delay:
                call.timer = self.node.loop.call_later(delay, self._ready, call)
            else:
                self._ready(call)
        else:
            self.finish(call, result)

    def _retry_delay(self, call: Call, failure: Failure) -> float | None:
        options = call.spec.options
        if not options.allows_retry(call.attempt):
            return None
        if failure.kind == Failure.CRASH:
            # At once, unless it goes on: with no limit on retries, that would start processes without a pause.
            return 0.0 if call.attempt <= 3 or call.actor else min(call.attempt / 10, 5.0)
        if failure.kind != Failure.ERROR or options.retry_exceptions is False:
            return None
        try:
            return options.delay_after(unpack(failure.payload), call.attempt)
        except BaseException as error:
            error.add_note(f"This came from the retry_exceptions or retry_delay function of {call.spec.label}.")
            error.__context__ = failure.error()
            call.settle(Failure.of(error, label=call.spec.label))
            return None

    def finish(self, call: Call, result: Result) -> None:
        if not call.settled:
            call.settle(result)
        elif type(result) is Failure and result is not call.ref._outcome:
            result.seen()
        self.live.discard(call)
        if not self.live:
            self.live.clear()  # A set gives its table back only then.
        if observers:
            for observer in observers:
                observer.call_ended(call)
        if call.parent:
            if call.parent.children:
                call.parent.children.discard(call)
            call.parent = None
        if call.actor:
            call.actor.forget(call)
        # A task that the call left running still refers to it, and should not keep all this alive.
        call.args, call.deps, call.about = b"", (), None
        if call.trail:  # What an actor goes on to do by itself is no longer this call's doing.
            call.trail = None
        if call.on_stopped:
            stopped, call.on_stopped = call.on_stopped, None
            stopped()

    def cancel(self, call: Call, force: bool, recursive: bool = True, why: Failure | None = None) -> None:
        if call.settled and call not in self.live:
            return
        call.verdict = why or Failure.of(TaskCancelledError(f"{call.spec.label} was cancelled"))
        call.stop_timer()
        if not call.settled:
            call.settle(call.verdict)
        call.recursive = recursive
        if recursive:
            self._cancel_children(call, force)
        if call.backend:
            call.backend.interrupt(call, force)
        else:
            if call.ready_queue:
                call.ready_queue.scheduler.remove(call)
            self.ended(call, call.verdict)

    def _cancel_children(self, call: Call, force: bool) -> None:
        for child in list(call.children or ()):
            self.node.later(functools.partial(self.cancel, child, force))

    def _serve(self, call: Call) -> None:
        assert call.spec.kind == SERVICE and call.spec.code
        try:
            reply = call.spec.code.load()(self.node, call, *unpack(call.args)[0])
            if asyncio.iscoroutine(reply) or asyncio.isfuture(reply):
                self.live.add(call)
                self.node.spawn(self._await_reply(call, reply))
            else:
                call.settle(pack(reply, "the reply"))
        except Exception as error:
            call.settle(Failure.of(error))

    async def _await_reply(self, call: Call, reply: Any) -> None:
        runtime.scope.set(call.trail)
        try:
            self.finish(call, pack(await reply, "the reply"))
        except Exception as error:
            self.finish(call, Failure.of(error))
        except asyncio.CancelledError:
            self.finish(call, self.node.refusal or Failure.of(TaskCancelledError("the request was cancelled")))
            raise

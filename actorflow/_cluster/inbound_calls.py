"""The attempts, actors and bundles that this node runs for another node of its job."""

from __future__ import annotations

import asyncio
import copy
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from actorflow._cluster import shipping
from actorflow._cluster.links import Connection
from actorflow._cluster.messages import CLOSE, DIED, EXPIRED, FILES, GONE, MODULES, REFUSED, RETURNED, WANT
from actorflow._model.calls import CREATE, METHOD, TASK, Call, CallSpec, SpecKey
from actorflow._model.objects import NONE, Failure, ObjectRef
from actorflow._model.options import RuntimeEnv
from actorflow._model.strategies import Pinned, PoolKey
from actorflow._node.actors import EXIT_GRACE, Actor
from actorflow._node.node import LocalNode
from actorflow._scheduling.scheduler import ResourceRequest
from actorflow._transport.peer import CANCEL, RESULT, RUN

if TYPE_CHECKING:
    from actorflow._cluster.job_peers import JobPeers

# A call that has queued here this long goes back, since another node may be idle by now.
RETURN_AFTER = 0.1


class InboundActor(Actor):
    """It has one life here. Its owner hears how that ended, and decides whether it has another."""

    _crashed = quiet = False

    def __init__(self, guests: InboundCalls, number: int, request: Call) -> None:
        self._guests, self._number, self._token = guests, number, request.ref
        super().__init__(guests.node, request)

    def crash(self, why: str, grace: float, *, expected: bool = False) -> None:
        self._crashed = True
        self.end(why, grace)

    def end(self, why: str, grace: float, cause: Exception | None = None, *, expected: bool = True) -> None:
        if not (self.death or self.quiet):
            guests, unstarted = self._guests, {call for call in self._mailbox if not call.settled}
            guests.give_back([number for number, call in guests.calls.items() if call in unstarted])
            wire = cause and guests.connection.peer.encode(Failure.of(cause))
            guests.send((DIED, self._number, why, self._crashed, wire))
        super().end(why, grace, cause)

    def _give_up_host(self, grace: float, then: Callable[[], object]) -> list[Call]:
        def gone() -> None:
            then()
            del self._guests.actors[self._number], self._token
            self._guests.send((GONE, self._number))

        return super()._give_up_host(grace, gone)


class InboundCalls:
    seen = 0  # The number of the last call that came.
    wanted_at = 0.0
    owes_report = False
    _refusing = False

    def __init__(self, team: JobPeers, connection: Connection) -> None:
        self.team, self.node, self.connection, self.send = team, team.node, connection, connection.link.send
        self.calls: dict[int, Call] = {}
        self.actors: dict[int, InboundActor] = {}
        self.bundles: set[tuple[str, int]] = set()
        self._spec = functools.lru_cache(maxsize=256)(self._make_spec)
        self._timer: asyncio.TimerHandle | None = None
        connection.handlers |= {
            RUN: self._on_run,
            CANCEL: self._on_cancel,
            CLOSE: self._on_close,
            FILES: self._on_files,
            MODULES: self._on_modules,
            WANT: lambda: setattr(self, "wanted_at", time.monotonic()),
        }

    def is_busy(self) -> bool:
        return bool(self.calls or self.actors or self.bundles & self.node.placer.here.pools.keys())

    def _make_spec(self, key: SpecKey, pool: PoolKey) -> CallSpec:
        spec = copy.copy(self.connection.peer.spec(key))
        # In a lane of its own, so that it is not passed on.
        spec.strategy, spec.needs = Pinned(pool), spec.needs._replace(group=(spec.needs.group, Pinned))
        return spec

    def _on_run(
        self,
        number: int,
        key: SpecKey,
        pool: PoolKey,
        args: Any,
        values: Any,
        attempt: int,
        depth: int,
        step: Any,
        trace: Any,
        whose: Any,
    ) -> None:
        node, peer, self.seen = self.node, self.connection.peer, number
        if key[0] != METHOD:
            node.dispatcher.wake()  # For the report, whatever becomes of the call.
        try:
            call = Call(self._spec(key, pool), args if type(args) is bytes else peer.decode(args), ObjectRef())
            if values:
                call.deps = [(place, ObjectRef(peer.decode(wire))) for place, wire in values]
        except Exception as error:
            self.send((RESULT, number, peer.encode(Failure.of(error, label=key[2]))))
            return self.send((GONE, number)) if key[0] == CREATE else None
        spec, call.depth = call.spec, depth
        if spec.kind != METHOD and (self._refusing or self.team.draining or pool not in node.placer.here.pools):
            return self.send((RETURNED, [number]))
        if spec.kind == CREATE:
            actor = self.actors[number] = InboundActor(self, number, call)
            _, actor.id, actor.restarts = whose
            assert actor.creation
            call = actor.creation
        self.calls[number], call.attempt, call.trace = call, attempt, trace
        call.on_stopped = functools.partial(self._answer, number)
        if step:
            call.tag = self.team.step_came(step[0], step[1], self.connection)
        if spec.returns > 1:
            call.extra_refs = [ObjectRef() for _ in range(spec.returns - 1)]
        if spec.timeout is not None:
            call.ref._when_done(functools.partial(self._settled, number, call))
        if not self._timer:
            self._timer = node.loop.call_later(RETURN_AFTER, self._return_waiting, number)
        if spec.kind == TASK:
            node.calls.admit(call)
            self.owes_report |= call.ready_queue is None  # An executor has it, so it takes none of the room.
        elif spec.kind == METHOD:
            # If it has ended, its owner has been told so, and takes no notice of this answer.
            self.actors[whose[0]].take(call) if whose[0] in self.actors else node.calls.finish(call, NONE)
        return None

    def _answer(self, number: int) -> None:
        call = self._drop(number)
        result: Any = call.ref._outcome
        if call.extra_refs and type(result) is not Failure:
            result = [result, *(ref._outcome for ref in call.extra_refs)]
        self.owes_report |= call.allocation is not None
        self.send((RESULT, number, result if type(result) is bytes else self.connection.peer.encode(result)))

    def _drop(self, number: int) -> Call:
        call = self.calls.pop(number)
        if call.tag:
            self.team.step_left(call.tag)
        return call

    def _settled(self, number: int, call: Call) -> None:
        if call.verdict and call.verdict.kind == Failure.ERROR:  # Its time is up, though it may not have stopped.
            self.send((EXPIRED, number))

    def _return_waiting(self, up_to: int) -> None:
        self._timer = self.node.loop.call_later(RETURN_AFTER, self._return_waiting, self.seen) if self.calls else None
        self.return_queued(up_to)

    def return_queued(self, up_to: int) -> None:
        self.give_back([number for number, call in self.calls.items() if call.ready_queue and number <= up_to])

    def give_back(self, numbers: list[int]) -> None:
        if numbers:
            self.send((RETURNED, numbers))
            self.owes_report = True
            self.node.dispatcher.wake()
        for number in numbers:
            call = self._drop(number)
            call.on_stopped = None
            if call.spec.kind == CREATE:
                self._on_close(number, 0)
            else:
                if call.ready_queue:
                    call.ready_queue.scheduler.remove(call)
                self.node.calls.finish(call, NONE)

    def _on_cancel(self, number: int, force: bool, recursive: bool) -> None:
        if call := self.calls.get(number):
            self.node.calls.cancel(call, force, recursive)

    def _on_close(self, number: int, grace: float) -> None:
        if actor := self.actors.get(number):
            actor.quiet = True
            actor.end("was ended by its owner", grace)

    def _on_files(self, path: str, files: shipping.Files) -> None:
        try:
            shipping.write_files(self.node, path, files)
        except OSError as error:
            self._refuse(f"cannot keep a copy of {path}: {error}")

    def _on_modules(self, digests: dict[str, bytes], env: RuntimeEnv | None) -> None:
        if file := self.team.modules.differing(digests, env.on(self.node.copies).roots() if env else ()):
            self._refuse(f"refuses this job, since its {file} differs; copy that there, or send it in runtime_env")

    def _refuse(self, why: str) -> None:
        self._refusing = True
        self.send((REFUSED, why))

    def lost(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._spec.cache_clear()
        for number in list(self.actors):
            self._on_close(number, EXIT_GRACE)
        for call in list(self.calls.values()):
            self.node.calls.cancel(call, True)
        for group, index in self.bundles:
            self.node.placer.here.release(group, [index])


def _guests_of(request: Call) -> InboundCalls:
    assert isinstance(request.caller, Connection)
    guests: InboundCalls = request.caller.mate.guests
    guests.owes_report = True
    return guests


def reserve_bundles(
    node: LocalNode, request: Call, group: str, bundles: dict[int, ResourceRequest], depth: int
) -> bool:
    guests, answers = _guests_of(request), list[bool]()
    if not guests.team.draining and group not in node.placer.groups.ended:
        node.placer.here.reserve(group, bundles, depth, answers.append)
    if any(answers):
        guests.bundles = guests.bundles & node.placer.here.pools.keys() | {(group, index) for index in bundles}
    guests.team.report_to(guests.connection.mate, force=True)  # Its owner has reckoned with the bundles already.
    return any(answers)


def release_bundles(node: LocalNode, request: Call, group: str, indexes: list[int]) -> None:
    _guests_of(request).bundles -= {(group, index) for index in indexes}
    node.placer.here.release(group, indexes)


def end_group(node: LocalNode, request: Call, group: str, why: str) -> None:
    _guests_of(request)
    node.placer.groups.end_here(group, why)

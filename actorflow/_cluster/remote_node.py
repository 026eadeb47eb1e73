"""Another node of this job, as the node that sends it work sees it.

The sender keeps the call: its ref, its retries and, for an actor, its mailbox and restarts. The other node runs one
attempt at a time and sends back the value itself, so nothing that a caller has been given is lost with that node.
"""

from __future__ import annotations

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from actorflow._cluster import shipping
from actorflow._cluster.inbound_calls import InboundCalls, end_group, release_bundles, reserve_bundles
from actorflow._cluster.links import BEATS_IN_A_LEASE, Connection
from actorflow._cluster.messages import CLOSE, DIED, EXPIRED, FILES, GONE, MODULES, REFUSED, REPORT, RETURNED
from actorflow._format.naming import PYTHON
from actorflow._model.calls import CREATE, METHOD, Call, CallSpec
from actorflow._model.objects import Failure, unpack
from actorflow._model.options import RuntimeEnv
from actorflow._model.strategies import PoolKey
from actorflow._node.actors import Actor
from actorflow._node.node import LocalNode
from actorflow._node.views import AHEAD, LENT
from actorflow._scheduling.capacity import Capacity
from actorflow._scheduling.deadlocks import Wait, check_wait
from actorflow._scheduling.scheduler import Load, ReadyQueue, ResourceRequest
from actorflow._transport.peer import CANCEL, RESULT, RUN
from actorflow.exceptions import NodeDiedError

if TYPE_CHECKING:
    from actorflow._cluster.job_peers import JobPeers

# Tasks are sent ahead for as long as they come back within this time, which hides the network's delay.
HORIZON = 0.04
MAX_AHEAD = 4096
log = logging.getLogger("actorflow")


class Batch:
    """Calls that were sent together."""

    __slots__ = ("actor", "count", "depth", "last", "needs", "pool", "sent_at")

    def __init__(self, pool: RemotePool | None, actor: RemoteActor | None, needs: ResourceRequest, depth: int) -> None:
        self.pool, self.actor, self.needs, self.depth = pool, actor, needs, depth
        self.sent_at, self.count, self.last = time.monotonic(), 0, 0


class RemotePool:
    used_at = 0
    flying = 0  # Tasks that have been sent and not answered.
    window = 0
    brisk: ResourceRequest | None = None  # The tasks that the window is for.

    def __init__(self, mate: RemoteNode, key: PoolKey, load: Load) -> None:
        self._mate, self.key = mate, key
        self._unseen: deque[Batch] = deque()
        self.update(load, 0)

    def update(self, load: Load, seen: int) -> None:
        self._room = Capacity(load)
        self.size = self._room.size
        while self._unseen and self._unseen[0].last <= seen:
            self._unseen.popleft()
        for batch in self._unseen:
            self._room.take(batch.needs, batch.depth, batch.count)

    def room(self) -> Capacity:
        return self._room

    def offer(self, queue: ReadyQueue, most: int, eagerness: int) -> bool:
        needs, mate = queue.needs, self._mate
        if eagerness == AHEAD:
            count = min(most, self.window - self.flying) if needs == self.brisk else 0
        else:
            count = self._room.fits(needs, queue.depth, borrow=eagerness == LENT)
        if count <= 0 or mate.is_doubtful():
            return False
        batch, calls = Batch(self, None, needs, queue.depth), queue.scheduler.take(queue, count)
        if needs.for_life:
            batch.actor = RemoteActor(mate, calls[0].actor, batch)
            calls[0].actor.launch_on(batch.actor)
        else:
            mate.send(calls, batch)
            self.flying += batch.count
        if batch.count:
            self._unseen.append(batch)
            self._room.take(needs, queue.depth, batch.count)
        return True


class RemoteActor:
    """The host of one life of an actor."""

    closed = gone = False

    def __init__(self, mate: RemoteNode, actor: Actor, first: Batch) -> None:
        self._mate, self.actor, self._first = mate, actor, first
        self.number = mate.sent + 1  # That of its constructor's call.
        self._when_gone: Callable[[], object] | None = None
        mate.actors[self.number] = self

    def start(self, calls: Sequence[Call]) -> None:
        creating = calls[0].spec.kind == CREATE
        self._mate.send(calls, self._first if creating else Batch(None, self, self._first.needs, 0))
        if creating and not self._first.count:  # It could not be sent.
            self.went()

    def interrupt(self, call: Call, force: bool) -> None:
        self._mate.interrupt(call, force)

    def close(self, grace: float, done: Callable[[], object]) -> None:
        self.closed = True
        if self.gone:
            done()
        else:
            self._when_gone = done
            self._mate.connection.link.send((CLOSE, self.number, grace))

    def went(self) -> None:
        self.gone = True
        if self._mate.actors.get(self.number) is self:
            del self._mate.actors[self.number]
        if self._when_gone:
            self._when_gone()


class RemoteNode:
    """A `Site`, and the `Host` of the tasks that run there."""

    gone = False

    def __init__(self, team: JobPeers, connection: Connection, site_id: str) -> None:
        self.team, self.node, self.connection, self.id = team, team.node, connection, site_id
        self.pools: dict[PoolKey, RemotePool] = {}
        self.groups: dict[str, bool] = {}
        self.actors: dict[int, RemoteActor] = {}
        self.sent = 0
        self.guests = InboundCalls(team, connection)
        self._calls: dict[int, tuple[Call, Batch]] = {}
        self._refused: str | None = None
        self._latest: dict[RemotePool, tuple[Batch, int]] = {}
        self._shipped: set[str] = set()
        self._compared: dict[RuntimeEnv | None, set[str]] = {}
        self._prepared = functools.lru_cache(maxsize=256)(self._prepare)
        connection.handlers |= {
            RESULT: self._on_result,
            REPORT: self._on_report,
            RETURNED: self._on_returned,
            EXPIRED: self._on_expired,
            REFUSED: self._on_refused,
            DIED: self._on_died,
            GONE: lambda number: self.actors[number].went() if number in self.actors else None,
        }

    @property
    def refusal(self) -> str | None:
        python = self.connection.python
        return self._refused if python == PYTHON else f"runs Python {python}, and this job runs Python {PYTHON}"

    def is_doubtful(self) -> bool:
        link = self.connection.link
        return link.closed or link.silence > BEATS_IN_A_LEASE // 2

    def only_serves(self) -> bool:
        return self.guests.is_busy() and not self._calls

    def _prepare(self, spec: CallSpec) -> CallSpec:
        """Send what the other node needs before it can run a plan, and give the plan for one attempt."""
        env, send, copies = spec.options.runtime_env, self.connection.link.send, self.node.copies
        if spec.kind != METHOD:
            for path in shipping.paths_of(env):
                source = copies.setdefault(path, path)
                if path not in self._shipped and not (self.connection.local and source == path):
                    send((FILES, path, shipping.read_files(source)))
                    self._shipped.add(path)
            compared = self._compared.setdefault(env := env and env._replace(env_vars=()), set())
            if new := {name: digest for name, digest in self.team.modules.imported().items() if name not in compared}:
                compared.update(new)
                send((MODULES, new, env))
        once = spec.changed(max_retries=0, retry_exceptions=False, retry_delay=None, queue=None, max_pending_calls=-1)
        once.key  # noqa: B018 - pickles the code, so that a failure to do so is raised here
        return once

    def send(self, calls: Sequence[Call], batch: Batch) -> None:
        peer, send, actor = self.connection.peer, self.connection.link.send, batch.actor
        pool, spec, key = batch.pool and batch.pool.key, None, None
        for call in calls:
            try:
                if call.spec is not spec:
                    key, spec = peer.key(self._prepared(call.spec)), call.spec
                args = call.args if type(call.args) is bytes else peer.encode(call.args)
                values = call.deps and [(place, peer.encode(ref._outcome or b"")) for place, ref in call.deps]
            except Exception as error:
                self.node.later(functools.partial(self._end, call, batch, Failure.of(error, label=call.spec.label)))
                continue
            number = call.number = self.sent = self.sent + 1
            self._calls[number] = call, batch
            batch.count += 1
            call.backend = actor or self
            step = call.tag and (call.tag, self.team.home_of(call.tag))
            whose = actor and (actor.number, actor.actor.id, actor.actor.restarts)
            send((RUN, number, key, pool, args, values, call.attempt, call.depth, step, call.trace, whose))
        batch.last = self.sent

    def interrupt(self, call: Call, force: bool) -> None:
        self.connection.link.send((CANCEL, call.number, force, call.recursive))

    def _end(self, call: Call, batch: Batch, result: Any) -> None:
        if not batch.actor:
            self.node.calls.ended(call, result)
        elif not batch.actor.closed:
            batch.actor.actor.call_ended(call, result)
        elif type(result) is Failure:
            result.seen()

    def _on_result(self, number: int, result: Any) -> None:
        call, batch = self._calls.pop(number)
        if type(result) is not bytes:
            try:
                result = self.connection.peer.decode(result)
            except Exception as error:  # No room for it here.
                result = Failure.of(error, label=call.spec.label)
        if batch.actor or not (pool := batch.pool):
            return self._end(call, batch, result)
        if pool not in self._latest:
            self._latest[pool] = batch, pool.flying
            self.node.later(self._adjust_windows)
        pool.flying -= 1
        return self.node.calls.ended(call, result)

    def _adjust_windows(self) -> None:
        latest, self._latest = self._latest, {}
        for pool, (batch, flying) in latest.items():
            growth = min(HORIZON / (time.monotonic() - batch.sent_at + 1e-6), 4)
            pool.brisk, pool.window = batch.needs, min(int(flying * growth), MAX_AHEAD)
        self.node.dispatcher.wake()

    def _on_returned(self, numbers: list[int]) -> None:
        """These never started."""
        for call, batch in map(self._calls.pop, reversed(numbers)):
            if batch.actor and batch.actor.closed:
                continue
            call.backend = None
            if batch.actor and call.spec.kind == CREATE:
                batch.actor.went()
                batch.actor.actor.place_again()
            elif batch.actor:
                batch.actor.actor.calls_returned([call])
            elif batch.pool:
                batch.pool.flying -= 1
                batch.pool.window = 0
                self.node.dispatcher.calls_returned([call])

    def _on_expired(self, number: int) -> None:
        call, batch = self._calls[number]
        if not (call.verdict or (batch.actor and batch.actor.closed)):
            self.node.calls.time_out(call)

    def _on_died(self, number: int, why: str, crashed: bool, cause: Any) -> None:
        cause = cause and self.connection.peer.decode(cause)
        if (backend := self.actors.get(number)) and not backend.closed:
            if crashed:
                backend.actor.crash(why, 0)
            else:
                backend.actor.end(why, 0, cause and unpack(cause.payload), expected=not cause)

    def _on_report(self, seen: int, loads: dict[PoolKey, Load], groups: dict[str, bool]) -> None:
        self.groups, known, self.pools = groups, self.pools, {}
        for key, load in loads.items():
            if pool := known.get(key):
                pool.update(load, seen)
            self.pools[key] = pool or RemotePool(self, key, load)
        self.node.dispatcher.wake()

    def _on_refused(self, why: str) -> None:
        self._refused = why
        log.warning("the node %s %s", self.id, why)

    def reserve(
        self, group: str, bundles: Mapping[int, ResourceRequest], depth: int, done: Callable[[bool], None]
    ) -> None:
        for needs in bundles.values():
            self.pools[None].room().take(needs, depth)
        answer = self.connection.tell(reserve_bundles, group, dict(bundles), depth).ref

        def answered() -> None:
            if isinstance(outcome := answer._outcome, Failure):
                outcome.seen()
            done(type(outcome) is bytes and unpack(outcome))

        answer._when_done(answered)

    def release(self, group: str, indexes: list[int]) -> None:
        self.connection.tell(release_bundles, group, indexes)

    def end_group(self, group: str, why: str) -> None:
        self.connection.tell(end_group, group, why)

    def lost(self) -> None:
        self.gone, self.pools, self.groups = True, {}, {}
        calls, self._calls = self._calls, {}
        self._prepared.cache_clear()
        self.guests.lost()
        for backend in list(self.actors.values()):
            backend.went()
            if not backend.closed:
                backend.actor.crash(f"died: {self.connection.loss()}", 0)
        for call, batch in calls.values():
            if not batch.actor:
                label = call.spec.label
                error = NodeDiedError(f"{label} may or may not have run: {self.connection.loss()}")
                self.node.calls.ended(call, Failure.of(error, Failure.CRASH, None if self.team.draining else label))


def note_wait_of(node: LocalNode, request: Call, number: int, wait: Wait | None) -> None:
    assert isinstance(request.caller, Connection)
    call, batch = request.caller.mate._calls.get(number, (None, None))
    if call and not (batch.actor and batch.actor.closed):
        check_wait(node, call, wait)

"""The calls that one attempt of a keyed call makes to other actors: numbering them, and checking them against the past.

Each has a key made from its number, and commits a record of its effect together with its own state. The method's own
calls are direct, and are numbered from 1. Those of its tasks and plain actors are indirect, and have numbers that no
other attempt uses.
"""

from __future__ import annotations

import asyncio
import itertools
import secrets
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from typing import TYPE_CHECKING, Any

from actorflow._durable.call_records import Attempt, Origin, Record, digest_of, key_within, refusal, refusal_in, saving
from actorflow._durable.review import Past
from actorflow._format.fingerprint import fingerprint
from actorflow._model import runtime
from actorflow._model.objects import Failure, Outcome, unpack
from actorflow._store.driver.sql import Tx
from actorflow._store.queries.actors import Address
from actorflow.workflow._stored import as_payload

if TYPE_CHECKING:
    from actorflow._durable.invocations import Visit
    from actorflow._store.driver.store import Store

_INDIRECT = range(10**8, 9 * 10**8)  # Where an attempt's indirect numbers may begin. A record's has nine digits.


def _negated(value: Any) -> Any:
    return -value if isinstance(value, Number) and not isinstance(value, bool) else value  # type: ignore[operator]


def _clean_up_of(error: BaseException) -> dict[int, bool]:
    """By id, the errors that led to this one, and whether the handler of each merely passed it on or replaced it."""
    chain: dict[int, bool] = {}
    link: BaseException | None = error
    is_direct = True
    while link is not None and id(link) not in chain:
        chain[id(link)] = is_direct
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        has_cause, link = link.__cause__ is not None, link.__cause__ or link.__context__
        handler = link.__traceback__.tb_frame if link is not None and link.__traceback__ else None
        is_direct = is_direct and (has_cause or frames[-1:] == [handler])
    return chain


class Trail(runtime.Trail):
    """An attempt's method or, with a number in `by`, a task or an actor's call that the method made."""

    def __init__(self, inner: InnerCalls, by: int = 0, name: str = "", handling: BaseException | None = None) -> None:
        self.inner, self.by, self.name, self.handling = inner, by, name, handling

    def follow(self, name: str) -> Trail:
        if self.by or self.inner.is_done:
            return self
        self._require_unrefused()
        return self.inner.branch(name, is_call=True)

    def note_start(self, name: str, has_id: bool) -> None:
        if not self.inner.is_done:
            self._require_unrefused()
            self.inner.note_start(self._branch(), f"the workflow {name}", has_id)

    def join(self, visit: Visit) -> None:
        """Take note of an indirect call."""
        if not self.inner.is_done:
            self._require_unrefused()
            self.inner.join(visit, self._branch())

    def _branch(self) -> Trail:
        return self if self.by else self.inner.branch("", is_call=False)

    def _require_unrefused(self) -> None:
        """Raise if the attempt has been refused. In its method, the error is one that `except Exception` lets by."""
        if error := self.inner.refusal:
            raise RuntimeError(*error.args) if self.by else asyncio.CancelledError(*error.args)


class InnerCalls:
    """The inner calls of one attempt of a keyed call."""

    count = 0  # Of the direct calls.
    recorded = 0  # How many records it has or will have.
    past = Past()
    refusal: Exception | None = None  # Why it must not go on.
    is_done = False  # No attempt will follow that could be misled by what its tasks go on to do.
    stop: Callable[[], object] | None = None  # Cancels the method, while that runs.
    _numbers: itertools.count[int] | None = None
    _lease = 0  # Once it has failed.

    def __init__(self, store: Store, name: str, records: Address, outer: Address, read_only: bool) -> None:
        self._store, self._name, self._records, self._outer, self._read_only = store, name, records, outer, read_only
        self._made: list[tuple[Visit, BaseException | None]] = []  # Each with the error that was being handled.
        self._handlers: dict[int, tuple[str, BaseException]] = {}  # The branches that began in one, by number.
        self._starts: list[tuple[str, BaseException | None]] = []  # Of workflows that have ids.
        self._heard_by: dict[int, int] = {}
        self._amounts: dict[tuple[str, str, str], dict[bytes, int]] = {}  # By method, then by arguments.
        self._in_handler: set[int] = set()
        self._clean_up: dict[int, bool] = {}  # Once it has failed, as in `Attempt`.

    def _indirect_number(self) -> int:
        self._numbers = self._numbers or itertools.count(secrets.choice(_INDIRECT))
        return next(self._numbers)

    def branch(self, name: str, is_call: bool) -> Trail:
        """The trail of something that the method sets off now."""
        trail = Trail(self, self._indirect_number(), name, sys.exception())
        if trail.handling is not None:
            self._handlers[trail.by] = name if is_call else "", trail.handling
        return trail

    def note_start(self, trail: Trail, name: str, has_id: bool) -> None:
        if has_id:
            self._starts.append((name, trail.handling))
        else:
            self.recorded += 1
            record = Record(self._indirect_number(), "", "", name, "", b"", 0, trail.handling is not None)
            self._save_as_change(self._by_way_of(trail, record))

    def _by_way_of(self, trail: Trail, record: Record) -> Record:
        return record._replace(by=trail.by, through=trail.name, follows=self.count)

    def _save_as_change(self, record: Record) -> None:
        """Record what is about to be stored for later, and so commits no record of its own."""
        self._store.send(saving(self._records, record.number, record._replace(after=digest_of(None))), ())

    def join(self, visit: Visit, trail: Trail | None = None) -> None:
        """Number a call, as it is made by the method or by way of a `trail`."""
        handling = trail.handling if trail else sys.exception()
        if not self._lease:
            self._made.append((visit, handling))
        visit.trail = trail
        if visit.terms.call_key:
            return
        self.count += not trail
        self.recorded += 1
        visit.maker, visit.number = self, self._indirect_number() if trail else self.count
        visit.terms = visit.terms._replace(call_key=key_within(self._outer, visit.number, visit.method))
        if handling is not None:
            self._in_handler.add(visit.number)

    def answered(self, visit: Visit, outcome: Outcome) -> None:
        """Call this before the call's ref has its outcome, so that a refused method is stopped before it hears that."""
        self._heard_by.setdefault(visit.number, self.count + 1)
        if self.stop and (error := refusal_in(outcome)):
            self.refusal, stop, self.stop = self.refusal or error, self.stop, None
            stop()

    def _record_of(self, visit: Visit) -> Record:
        target, arguments, negates = (str(visit.cls.name), str.__str__(visit.key), visit.method), b"", 0
        earlier = self._amounts.setdefault(target, {})
        with suppress(Exception):  # Arguments that cannot be compared are taken to be the same.
            args, kwargs = unpack(visit.args)
            arguments = fingerprint((args, kwargs) if kwargs else args)
            if earlier:
                args, kwargs = tuple(map(_negated, args)), {name: _negated(item) for name, item in kwargs.items()}
                if (opposite := fingerprint((args, kwargs) if kwargs else args)) != arguments:
                    negates = earlier.pop(opposite, 0)
        if not negates:
            earlier[arguments] = visit.number
        call_key = visit.terms.call_key or ""
        record = Record(visit.number, *target, call_key, arguments, negates, visit.number in self._in_handler)
        return self._by_way_of(visit.trail, record) if visit.trail else record

    def admit(self, visit: Visit) -> Failure | None:
        """Compare a call that has its arguments with the earlier ones. Gives its error, if it is not to be made."""
        record, (kept, changes, attempt, _) = self._record_of(visit), self.past
        if (old := kept.get(record.number)) and old.address() != record.address():
            old, instead = None, str(record)
        else:
            # After a mere crash they may differ, as a time or a random id does.
            instead = "it with other arguments" if old and attempt and old.arguments != record.arguments else ""
        if instead and record.number in changes:
            self.refusal = self.refusal or self._divergence(record.number, f"calls {instead}")
        if self.refusal:
            return Failure.of(self.refusal)
        if old and old.error:
            return Failure(as_payload(old.error), Failure.FINAL, str(visit))
        if visit.terms.delay is not None:
            self._save_as_change(record)
        elif self._lease and record.by:
            late = record._replace(in_handler=record.by in self._clean_up)
            visit.origin = Origin(self._records, late, self._is_read_only(record), self._lease)
        else:
            visit.origin = Origin(self._records, record, self._is_read_only(record))
        return None

    def _is_read_only(self, record: Record) -> bool:
        kept, _, attempt, _ = self.past
        if record.by:
            return self._read_only or any(old.by and old.target() == record.target() for old in kept.values())
        return self._read_only or bool(attempt and record.number in attempt.read_only)

    def _divergence(self, number: int, how: str) -> Exception:
        return refusal(
            f"an earlier attempt of {self._name} called {self.past.kept[number]}, whose change still stands, but this "
            f"attempt {how}"
        )

    def require_complete(self) -> None:
        """Raise unless the method has made every call again whose change still stands."""
        if self.refusal:
            raise self.refusal
        if self.past.changes and (last := max(self.past.changes)) > self.count:
            raise self._divergence(last, "returned without that call")

    def commit_failure(self, error: BaseException, interrupted: bool) -> list[Callable[[Tx], None]]:
        """What to write with the failure, so that the next attempt is not taken for one after a crash.

        A step that was `interrupted`, as when its run moves to another node, goes on as after a crash.
        """
        self.is_done = not (self._made or self._numbers or self.past.kept)
        if self.is_done:
            return []
        attempt = self._attempt(_clean_up_of(error))
        writes = []
        if attempt.clean_up or not interrupted:
            writes.append(saving(self._records, 0, attempt))
        # What it left running may go on making calls for as long as this record stands.
        self._lease, self._clean_up = self._indirect_number(), dict(attempt.clean_up)
        lease = Record(self._lease, "", "", "", "", b"", 0, False, digest_of(None), digest_of(None))
        self.recorded += 1
        return [*writes, saving(self._records, self._lease, lease._replace(by=self._lease, follows=sys.maxsize))]

    def _attempt(self, chain: dict[int, bool]) -> Attempt:
        earlier = self.past.attempt or Attempt()
        in_flight, clean_up = list(earlier.in_flight), {}
        unrecorded = [(name, id(handling) in chain) for name, handling in self._starts]
        for number, (name, error) in self._handlers.items():
            if id(error) in chain:
                clean_up[number] = chain[id(error)]
                if name:  # It may give things back in ways that leave no record.
                    unrecorded.append((name, True))
        for visit, handling in self._made:
            if not visit.number:
                if type(visit.call.ref._outcome) is not Failure:
                    cleans_up = id(handling) in chain or bool(visit.trail and visit.terms.in_handler)
                    unrecorded.append((str(visit), cleans_up))
            elif visit.origin:  # Else its number may be that of an earlier attempt's call.
                if id(handling) in chain:
                    clean_up[visit.number] = chain[id(handling)]
                if visit.sent or not visit.call.settled:
                    in_flight.append(tuple(visit.origin.record))
        heard_by = {number: self._heard_by.get(number, sys.maxsize) for number in range(1, self.count + 1)}
        return Attempt(False, in_flight, earlier.read_only, clean_up, heard_by, unrecorded)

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

from actorflow._durable.call_records import (
    Attempt,
    Branch,
    OuterCall,
    Record,
    digest_of,
    key_within,
    refusal,
    refusal_in,
    saving,
)
from actorflow._durable.invocations import Invocation
from actorflow._durable.retries import EarlierAttempts
from actorflow._format.fingerprint import fingerprint
from actorflow._model import runtime
from actorflow._model.objects import Failure, Outcome, unpack
from actorflow._store.driver.sql import Tx
from actorflow._store.queries.actors import Address
from actorflow.workflow._stored import as_payload

if TYPE_CHECKING:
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
        has_cause = link.__cause__ is not None
        link = link.__cause__ or link.__context__
        handler = link.__traceback__.tb_frame if link is not None and link.__traceback__ else None
        is_direct = is_direct and (has_cause or frames[-1:] == [handler])
    return chain


class Trail(runtime.Trail):
    """The scope of an attempt's method or, given a `branch`, of a task or an actor's call that the method made."""

    def __init__(self, inner: InnerCalls, branch: Branch | None = None) -> None:
        self._inner = inner
        self._branch = branch

    def follow(self, name: str) -> Trail:
        if self._branch or self._inner.is_done:
            return self
        self._raise_if_refused()
        return Trail(self._inner, self._inner.new_branch(name, is_call=True))

    def note_start(self, name: str, has_id: bool) -> None:
        if not self._inner.is_done:
            self._raise_if_refused()
            self._inner.note_start(self._own_or_new_branch(), f"the workflow {name}", has_id)

    def join(self, invocation: Invocation) -> None:
        """Take note of an indirect call."""
        if not self._inner.is_done:
            self._raise_if_refused()
            self._inner.join(invocation, self._own_or_new_branch())

    def _own_or_new_branch(self) -> Branch:
        return self._branch or self._inner.new_branch("", is_call=False)

    def _raise_if_refused(self) -> None:
        """Raise if the attempt has been refused. In its method, the error is one that `except Exception` lets by."""
        if error := self._inner.refusal:
            raise RuntimeError(*error.args) if self._branch else asyncio.CancelledError(*error.args)


class InnerCalls:
    """The inner calls of one attempt of a keyed call."""

    count = 0  # Of the direct calls.
    recorded = 0  # How many records it has or will have.
    earlier = EarlierAttempts()
    refusal: Exception | None = None  # Why it must not go on.
    is_done = False  # No attempt will follow that could be misled by what its tasks go on to do.
    cancel_method: Callable[[], object] | None = None  # While the method runs.
    _numbers: itertools.count[int] | None = None
    _lease = 0  # Once it has failed: the number of the record that lets its leftover tasks make calls.

    def __init__(self, store: Store, name: str, records: Address, outer: Address, read_only: bool) -> None:
        self._store = store
        self._name = name
        self._records = records
        self._outer = outer
        self._read_only = read_only
        self._made: list[tuple[Invocation, BaseException | None]] = []  # Each with the error that was being handled.
        self._handlers: dict[int, tuple[str, BaseException]] = {}  # The branches that began in one, by number.
        self._starts: list[tuple[str, BaseException | None]] = []  # Of workflows that have ids.
        self._next_after_reply: dict[int, int] = {}
        self._amounts: dict[tuple[str, str, str], dict[bytes, int]] = {}  # By method, then by arguments.
        self._in_handler: set[int] = set()
        self._clean_up: dict[int, bool] = {}  # Once it has failed, as in `Attempt`.

    def _indirect_number(self) -> int:
        self._numbers = self._numbers or itertools.count(secrets.choice(_INDIRECT))
        return next(self._numbers)

    def new_branch(self, name: str, is_call: bool) -> Branch:
        """Number something that the method starts now."""
        branch = Branch(self._indirect_number(), name, sys.exception())
        if branch.handling is not None:
            self._handlers[branch.number] = name if is_call else "", branch.handling
        return branch

    def note_start(self, branch: Branch, name: str, has_id: bool) -> None:
        """Note the start of a workflow. With no id, a second attempt would start another, so it counts as a change."""
        if has_id:
            self._starts.append((name, branch.handling))
        else:
            self.recorded += 1
            record = Record(self._indirect_number(), "", "", name, "", b"", 0, branch.handling is not None)
            self._save_as_change(self._through(branch, record))

    def _through(self, branch: Branch, record: Record) -> Record:
        return record._replace(by=branch.number, through=branch.name, follows=self.count)

    def _save_as_change(self, record: Record) -> None:
        """Record what is about to be stored for later, and so commits no record of its own."""
        self._store.send(saving(self._records, record.number, record._replace(after=digest_of(None))), ())

    def join(self, invocation: Invocation, branch: Branch | None = None) -> None:
        """Number a call, and give it a key, as the method or one of its branches makes it."""
        handling = branch.handling if branch else sys.exception()
        if not self._lease:
            self._made.append((invocation, handling))
        invocation.branch = branch
        if invocation.options.call_key:
            return
        if not branch:
            self.count += 1
        self.recorded += 1
        invocation.recorder = self
        invocation.number = self._indirect_number() if branch else self.count
        invocation.options = invocation.options._replace(
            call_key=key_within(self._outer, invocation.number, invocation.method)
        )
        if handling is not None:
            self._in_handler.add(invocation.number)

    def answered(self, invocation: Invocation, outcome: Outcome) -> None:
        """Note an inner call's outcome, before its ref has that, so that a refusal stops the method first."""
        self._next_after_reply.setdefault(invocation.number, self.count + 1)
        if self.cancel_method and (error := refusal_in(outcome)):
            self.refusal = self.refusal or error
            cancel, self.cancel_method = self.cancel_method, None
            cancel()

    def _record_of(self, invocation: Invocation) -> Record:
        """The record of a call that is about to be made, with the earlier call that it negates, if there is one."""
        target = (str(invocation.cls.name), str.__str__(invocation.key), invocation.method)
        arguments, negates = b"", 0
        earlier = self._amounts.setdefault(target, {})
        with suppress(Exception):  # Arguments that cannot be compared are taken to be the same.
            args, kwargs = unpack(invocation.args)
            arguments = fingerprint((args, kwargs) if kwargs else args)
            if earlier:
                args, kwargs = tuple(map(_negated, args)), {name: _negated(item) for name, item in kwargs.items()}
                if (opposite := fingerprint((args, kwargs) if kwargs else args)) != arguments:
                    negates = earlier.pop(opposite, 0)
        if not negates:
            earlier[arguments] = invocation.number
        call_key = invocation.options.call_key or ""
        record = Record(invocation.number, *target, call_key, arguments, negates, invocation.number in self._in_handler)
        return self._through(invocation.branch, record) if invocation.branch else record

    def admit(self, invocation: Invocation) -> Failure | None:
        """Compare a call that has its arguments with the earlier ones. Gives its error, if it is not to be made."""
        record = self._record_of(invocation)
        old = self.earlier.kept.get(record.number)
        instead = ""
        if old and old.address() != record.address():
            old = None
            instead = str(record)
        elif old and self.earlier.attempt and old.arguments != record.arguments:
            instead = "it with other arguments"  # After a mere crash they may differ, as a time or a random id does.
        if instead and record.number in self.earlier.changes:
            self.refusal = self.refusal or self._divergence(record.number, f"calls {instead}")
        if self.refusal:
            return Failure.of(self.refusal)
        if old and old.error:
            return Failure(as_payload(old.error), Failure.FINAL, str(invocation))
        if invocation.options.delay is not None:
            self._save_as_change(record)
        elif self._lease and record.by:
            late = record._replace(in_handler=record.by in self._clean_up)
            invocation.outer_call = OuterCall(self._records, late, self._is_read_only(record), self._lease)
        else:
            invocation.outer_call = OuterCall(self._records, record, self._is_read_only(record))
        return None

    def _is_read_only(self, record: Record) -> bool:
        """Whether a call must change nothing, because an earlier attempt relied on its having changed nothing."""
        kept, attempt = self.earlier.kept, self.earlier.attempt
        if record.by:
            return self._read_only or any(old.by and old.target() == record.target() for old in kept.values())
        return self._read_only or bool(attempt and record.number in attempt.read_only)

    def _divergence(self, number: int, how: str) -> Exception:
        return refusal(
            f"an earlier attempt of {self._name} called {self.earlier.kept[number]}, whose change still stands, but "
            f"this attempt {how}"
        )

    def require_complete(self) -> None:
        """Raise unless the method has made every call again whose change still stands."""
        if self.refusal:
            raise self.refusal
        last = max(self.earlier.changes, default=0)
        if last > self.count:
            raise self._divergence(last, "returned without that call")

    def commit_failure(self, error: BaseException, interrupted: bool) -> list[Callable[[Tx], None]]:
        """What to write with the failure, so that the next attempt is not taken for one after a crash.

        A step that was `interrupted`, as when its run moves to another node, goes on as after a crash.
        """
        self.is_done = not (self._made or self._numbers or self.earlier.kept)
        if self.is_done:
            return []
        attempt = self._attempt(_clean_up_of(error))
        writes = []
        if attempt.clean_up or not interrupted:
            writes.append(saving(self._records, 0, attempt))
        # What it left running may go on making calls for as long as this record stands.
        self._lease = self._indirect_number()
        self._clean_up = dict(attempt.clean_up)
        lease = Record(self._lease, "", "", "", "", b"", 0, False, digest_of(None), digest_of(None))
        self.recorded += 1
        return [*writes, saving(self._records, self._lease, lease._replace(by=self._lease, follows=sys.maxsize))]

    def _attempt(self, chain: dict[int, bool]) -> Attempt:
        """Describe this failed attempt for the next one. `chain` is from `_clean_up_of`."""
        earlier = self.earlier.attempt or Attempt()
        in_flight, clean_up = list(earlier.in_flight), {}
        unrecorded = [(name, id(handling) in chain) for name, handling in self._starts]
        for number, (name, error) in self._handlers.items():
            if id(error) in chain:
                clean_up[number] = chain[id(error)]
                if name:  # It may give things back in ways that leave no record.
                    unrecorded.append((name, True))
        for invocation, handling in self._made:
            if not invocation.number:
                if type(invocation.call.ref._outcome) is not Failure:
                    cleans_up = id(handling) in chain or bool(invocation.branch and invocation.options.in_handler)
                    unrecorded.append((str(invocation), cleans_up))
            elif invocation.outer_call:  # Else its number may be that of an earlier attempt's call.
                if id(handling) in chain:
                    clean_up[invocation.number] = chain[id(handling)]
                if invocation.may_take_effect or not invocation.call.settled:
                    in_flight.append(tuple(invocation.outer_call.record))
        next_after_reply = {
            number: self._next_after_reply.get(number, sys.maxsize) for number in range(1, self.count + 1)
        }
        return Attempt(False, in_flight, earlier.read_only, clean_up, next_after_reply, unrecorded)

"""The calls that a keyed call makes to other actors, and what becomes of them when it is made again.

Each inner call has a key made from its number, and commits a record of its effect together with its own state.

- After a crash, the method gets the same replies and errors as before, and so goes on from where it was.
- After a failure, the calls whose changes still stand count once. All others are forgotten, and so are made anew.
- Where that could count a change twice or lose one, the call is refused.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._core.objects import Failure, unpack
from actorflow._format.fingerprint import fingerprint
from actorflow._store import actors
from actorflow._store.actors import Address
from actorflow._store.records import GIVEN_KEY, PASSING_KEY, RUN_DIGITS, STEP_KEY
from actorflow._store.sql import Tx
from actorflow.workflow._stored import as_payload, decode, encode

if TYPE_CHECKING:
    from actorflow._durable.visits import Visit

_WHAT = "the record of an inner call"
_ADVICE = "Look at those actors, then make the call under a new key, or name its step in rerun="


def key_within(outer: Address, number: int, method: str) -> str:
    """The key of an inner call, which is kept for as long as the outer one may be made again.

    Stores hold such keys, so the formula must never change.
    """
    place: Any = (*map(str.__str__, outer), number, method)  # marshal takes no subclass of str.
    digest = sha256(marshal.dumps(place, 2)).hexdigest()[:32]
    if outer.call_key.startswith(STEP_KEY):
        return outer.call_key[: len(STEP_KEY) + RUN_DIGITS] + digest
    return (GIVEN_KEY if outer.call_key.startswith(GIVEN_KEY) else PASSING_KEY) + digest


def records_of(outer: Address) -> Address:
    """Where the records of a call's inner calls lie. Number 0 is its `Attempt`."""
    return Address(outer.kind, outer.key, key_within(outer, 0, ""))


def _digest(state: bytes | None) -> bytes:
    return sha256(state or b"").digest()[:16]


class Record(NamedTuple):
    """An inner call, and what it did to its actor. Stored by position, so a new field goes last."""

    number: int
    kind: str
    key: str
    method: str
    call_key: str
    arguments: bytes  # A fingerprint.
    negates: int  # The earlier call of this method that had the opposite amounts, or 0.
    in_handler: bool  # It was made while an error was being handled.
    before: bytes | None = None  # Digests of its actor's state. None if they do not tell all that it did.
    after: bytes | None = None
    calls: int = 0  # How many inner calls it made itself.
    error: bytes | None = None

    def __str__(self) -> str:
        return f"{self.kind}({self.key!r}).{self.method}"

    def address(self) -> Address:
        return Address(self.kind, self.key, self.call_key)


class Origin(NamedTuple):
    """What an inner call takes along to its actor."""

    records: Address
    record: Record
    read_only: bool  # The outer call made changes on the strength of this one having made none.

    def commit(self, before: bytes | None, after: bytes | None, calls: int) -> Callable[[Tx], None]:
        """The write that records the call's effect, given its actor's states. Raises if it may have no effect."""
        if self.read_only and (before is None or before != after):
            raise RuntimeError(
                f"{self.record} changed nothing in an earlier attempt of the call that makes it, which went on to make "
                f"changes that still stand. It would change its actor now, so it was refused. {_ADVICE}"
            )
        record = self.record._replace(before=before and _digest(before), after=_digest(after), calls=calls)
        return _saving(self.records, record.number, record)

    def commit_failure(self, error: bytes, calls: int) -> Callable[[Tx], None]:
        record = self.record._replace(before=_digest(None), after=_digest(None), calls=calls, error=error)
        return _saving(self.records, record.number, record)


def _saving(place: Address, number: int, record: tuple[Any, ...]) -> Callable[[Tx], None]:
    return functools.partial(actors.save_record, place=place, number=number, record=encode(tuple(record), _WHAT))


class Attempt(NamedTuple):
    """What only the outer call knew when it failed. Stored by position, so a new field goes last."""

    is_reviewed: bool = False
    in_flight: Sequence[tuple[Any, ...]] = ()  # The records of calls that might still take effect.
    read_only: Sequence[int] = ()
    # The calls made while handling its error, and whether that is certain or they may have been a fallback.
    clean_up: Mapping[int, bool] = {}
    heard_by: Mapping[int, int] = {}  # For each call, the first one that was made after its reply.
    keyed: Sequence[tuple[str, bool]] = ()  # The calls with keys of their own, and whether each was clean-up.


class Past(NamedTuple):
    """What holds for the next attempt."""

    kept: Mapping[int, Record] = {}
    changes: frozenset[int] = frozenset()  # Among those, the calls that it must make again.
    attempt: Attempt | None = None  # If one has failed.
    refusal: str | None = None  # Why there must be no next attempt.


def _read(tx: Tx, outer: Address) -> tuple[dict[int, Record], Attempt | None]:
    stored = actors.records(tx, records_of(outer))
    attempt = Attempt(*decode(stored.pop(0))) if 0 in stored else None
    records = {record.number: record for record in itertools.starmap(Record, attempt.in_flight if attempt else ())}
    records |= {number: Record(*decode(record)) for number, record in stored.items()}
    return dict(sorted(records.items())), attempt


def _changes(tx: Tx, records: Iterable[Record]) -> list[Record]:
    changes = []
    for record in records:
        if record.calls:
            nested = _read(tx, record.address())[0]
            within = _changes(tx, nested.values())
            # One that failed with changes of its own standing must be made again, to go on from those.
            if _not_given_back(within) if record.error else within or len(nested) < record.calls:
                record = record._replace(before=None, error=None)
        if record.before is None or record.before != record.after:
            changes.append(record)
    return changes


def _not_given_back(changes: Sequence[Record]) -> list[Record]:
    """A change was given back if a later call negated it, or if its actor's changes led back to where they began."""
    standing = {record.number: record for record in changes}
    for record in changes:
        if record.before and (negated := standing.get(record.negates)) and negated.before:
            del standing[record.number], standing[negated.number]
    by_actor: dict[tuple[str, str], list[Record]] = {}
    for record in standing.values():
        by_actor.setdefault((record.kind, record.key), []).append(record)
    for group in by_actor.values():
        if all(later.before and later.before == earlier.after for earlier, later in itertools.pairwise(group + group)):
            for record in group:
                del standing[record.number]
    return list(standing.values())


def _forget(tx: Tx, record: Record, failed_too: bool = False) -> None:
    """An inner call that failed is left to review its own inner calls, when it is made again."""
    actors.forget_reply(tx, record.address())
    if record.calls and (failed_too or not record.error):
        nested = _read(tx, record.address())[0]
        for each in nested.values():
            _forget(tx, each, failed_too)
        actors.forget_records(tx, records_of(record.address()), [0, *nested])


def forget_all(tx: Tx, kind: str, key: str) -> None:
    """When an actor's keys are forgotten, so are the keys that were made from them."""
    for stored in actors.take_records_of_given_keys(tx, kind, key):
        _forget(tx, Record(*decode(stored)), failed_too=True)


def _current_reads(tx: Tx, reads: Iterable[Record], standing: Sequence[Record]) -> list[Record]:
    """Those that came before the call's own change to their actor, which nobody else has changed since.

    Made anew, such a read would see that change, as when a balance is checked and then debited.
    """
    last = {(record.kind, record.key): record for record in standing}
    return [
        read
        for read in reads
        if not read.error
        and (change := last.get((read.kind, read.key)))
        and read.number < change.number
        and change.after == _digest(actors.state_of(tx, read.kind, read.key))
    ]


def _listed(calls: Sequence[object]) -> str:
    return ", ".join(map(str, calls[:5])) + (f" and {len(calls) - 5} more" if len(calls) > 5 else "")


def review(tx: Tx, outer: Address, epoch: int, name: str) -> Past | None:
    """Decide which inner calls hold for the next attempt, and forget the rest. None for a replaced owner."""
    if not actors.owns(tx, outer.kind, outer.key, epoch):
        return None
    records, attempt = _read(tx, outer)
    standing = _not_given_back(changes := _changes(tx, records.values()))
    if attempt is None or attempt.is_reviewed:
        # It crashed. If it had given everything back by then, it was about to fail.
        if standing or not any(record.in_handler for record in changes):
            return Past(records, frozenset(record.number for record in changes), attempt)
        attempt = Attempt()
    clean_up = [record for record in standing if record.number in attempt.clean_up]
    undoing = [*clean_up, *(call for call, cleans_up in attempt.keyed if cleans_up)]
    work = [record for record in standing if record.number not in attempt.clean_up]
    done = [*work, *(call for call, cleans_up in attempt.keyed if not cleans_up)]
    if undoing and done:
        return Past(
            refusal=f"{name} cannot be tried again: it called {_listed(done)}, and while handling its error it called "
            f"{_listed(undoing)}, which may or may not have given that back. {_ADVICE}"
        )
    if all(attempt.clean_up[record.number] and record.after for record in clean_up):
        standing = work
    changed, last = {record.number for record in changes}, max((record.number for record in standing), default=0)
    reads = [record for record in records.values() if record.number not in changed]
    kept = {record.number: record for record in (*standing, *_current_reads(tx, reads, standing))}
    read_only = {read.number for read in reads if attempt.heard_by.get(read.number, 0) <= last}
    read_only = {number for number in (*read_only, *attempt.read_only) if number < last}
    attempt = Attempt(True, [tuple(record) for record in standing if record.after is None], sorted(read_only))
    for number in records.keys() - kept:
        _forget(tx, records[number])
    actors.forget_records(tx, records_of(outer), list(records.keys() - kept))
    _saving(records_of(outer), 0, attempt)(tx)
    return Past(kept, frozenset(record.number for record in standing), attempt)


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


class InnerCalls:
    """The inner calls of one attempt of a keyed call."""

    count = 0
    past = Past()
    _diverged: Exception | None = None

    def __init__(self, name: str, records: Address, outer: Address, read_only: bool) -> None:
        self._name, self._records, self._outer, self._read_only = name, records, outer, read_only
        self._made: list[tuple[Visit, BaseException | None]] = []  # Each with the error that was being handled.
        self._heard_by: dict[int, int] = {}
        self._amounts: dict[tuple[str, str, str], dict[bytes, int]] = {}  # By method, then by arguments.
        self._in_handler: set[int] = set()

    def join(self, visit: Visit) -> None:
        """Number a call, as the method makes it."""
        self._made.append((visit, handling := sys.exception()))
        if not visit.terms.call_key:
            self.count += 1
            visit.maker, visit.number = self, self.count
            visit.terms = visit.terms._replace(call_key=key_within(self._outer, self.count, visit.method))
            if handling is not None:
                self._in_handler.add(self.count)

    def answered(self, visit: Visit) -> None:
        self._heard_by.setdefault(visit.number, self.count + 1)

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
        return Record(visit.number, *target, call_key, arguments, negates, visit.number in self._in_handler)

    def admit(self, visit: Visit) -> Failure | None:
        """Compare a call that has its arguments with the earlier ones. Gives its error, if it is not to be made."""
        record, (kept, changes, attempt, _) = self._record_of(visit), self.past
        if (old := kept.get(record.number)) and old.address() != record.address():
            old, instead = None, str(record)
        else:
            # After a mere crash they may differ, as a time or a random id does.
            instead = "it with other arguments" if old and attempt and old.arguments != record.arguments else ""
        if instead and record.number in changes:
            self._diverged = self._diverged or self._divergence(record.number, f"calls {instead}")
        if self._diverged:
            return Failure.of(self._diverged)
        if old and old.error:
            return Failure(as_payload(old.error), Failure.FINAL, str(visit))
        read_only = self._read_only or bool(attempt and record.number in attempt.read_only)
        visit.origin = Origin(self._records, record, read_only)
        return None

    def _divergence(self, number: int, how: str) -> Exception:
        return RuntimeError(
            f"an earlier attempt of {self._name} called {self.past.kept[number]}, whose change still stands, but this "
            f"attempt {how}. {_ADVICE}"
        )

    def require_complete(self) -> None:
        """Raise unless the method has made every call again whose change still stands."""
        if self._diverged:
            raise self._diverged
        if self.past.changes and (last := max(self.past.changes)) > self.count:
            raise self._divergence(last, "returned without that call")

    def commit_failure(self, error: BaseException, interrupted: bool) -> list[Callable[[Tx], None]]:
        """What to write with the failure, so that the next attempt is not taken for one after a crash.

        A step that was `interrupted`, as when its run moves to another node, goes on as after a crash.
        """
        if not (self._made or self.past.kept):
            return []
        chain, earlier = _clean_up_of(error), self.past.attempt or Attempt()
        in_flight, clean_up, keyed = list(earlier.in_flight), {}, []
        for visit, handling in self._made:
            if not visit.number:
                if type(visit.call.ref._outcome) is not Failure:
                    keyed.append((str(visit), id(handling) in chain))
            elif visit.origin:  # Else its number may be that of an earlier attempt's call.
                if id(handling) in chain:
                    clean_up[visit.number] = chain[id(handling)]
                if visit.sent or not visit.call.settled:
                    in_flight.append(tuple(visit.origin.record))
        if interrupted and not clean_up:
            return []
        heard_by = {number: self._heard_by.get(number, sys.maxsize) for number in range(1, self.count + 1)}
        return [_saving(self._records, 0, Attempt(False, in_flight, earlier.read_only, clean_up, heard_by, keyed))]

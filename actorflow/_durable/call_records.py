"""What the store keeps of the calls that a keyed call makes to other actors."""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from actorflow._model.objects import Failure, Outcome, unpack
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import actors
from actorflow._store.queries.actors import Address
from actorflow._store.records import GIVEN_KEY, PASSING_KEY, RUN_DIGITS, STEP_KEY
from actorflow.workflow._stored import encode

_WHAT = "the record of an inner call"
_ADVICE = "Look at those actors, then make the call under a new key, or name its step in rerun="
_IS_REFUSAL = "_actorflow_refuses_retry"  # An attribute, since stores hold these errors as plain `RuntimeError`s.


def refusal(why: str) -> RuntimeError:
    """The error of an attempt that must not go on. It is marked, so that it also stops the calls further out."""
    error = RuntimeError(f"{why}. {_ADVICE}")
    setattr(error, _IS_REFUSAL, True)
    return error


def refusal_in(outcome: Outcome) -> Exception | None:
    """The outcome's error, if `refusal` made it."""
    with suppress(Exception):  # An error that cannot be loaded is the user's own.
        if type(outcome) is Failure and hasattr(unpack(outcome.payload), _IS_REFUSAL):
            return outcome.error()
    return None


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


def digest_of(state: bytes | None) -> bytes:
    """A digest of an actor's state, by which to tell whether a call changed it."""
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
    # Of an indirect call: one that was made by a task or an actor that the method called.
    by: int = 0  # The number of the method's call to that task or actor.
    through: str = ""  # Its name.
    follows: int = 0  # How many direct calls the method had made by then.

    def __str__(self) -> str:
        """The call as errors name it. A record with no `kind` is of something else, which `method` describes."""
        name = f"{self.kind}({self.key!r}).{self.method}" if self.kind else self.method
        return f"{name} through {self.through}" if self.through else name

    def order(self) -> tuple[int, int]:
        """Sorts records in the order in which their calls were made."""
        return (self.follows, self.number) if self.by else (self.number, 0)

    def target(self) -> tuple[str, str, str]:
        return self.kind, self.key, self.method

    def address(self) -> Address:
        return Address(self.kind, self.key, self.call_key)


class Branch(NamedTuple):
    """A task, or a call to a plain actor, that a keyed call's method started. Calls made through it are indirect."""

    number: int
    name: str
    handling: BaseException | None  # The error that the method was handling when it started this.


class OuterCall(NamedTuple):
    """What an inner call carries to its actor about the keyed call that made it. Stored by position."""

    records: Address  # Where to commit `record`.
    record: Record
    read_only: bool  # The outer call made changes on the strength of this one having made none.
    # If the attempt behind it has failed: the number of the record that stands until the next attempt begins.
    lease: int = 0

    def commit(self, before: bytes | None, after: bytes | None, calls: int) -> Callable[[Tx], None]:
        """The write that records the call's effect, given its actor's states. Raises if it may have no effect."""
        if self.read_only and (before is None or before != after):
            if self.lease:
                raise refusal(f"{self.record} was refused: it comes from an attempt that has since been made again")
            raise refusal(
                f"{self.record} changed nothing in an earlier attempt of the call that makes it, which went on to make "
                "changes that still stand. It would change its actor now, so it was refused"
            )
        record = self.record._replace(before=before and digest_of(before), after=digest_of(after), calls=calls)
        return saving(self.records, record.number, record)

    def commit_failure(self, error: bytes, calls: int) -> Callable[[Tx], None]:
        """The write that records that the call failed, and so changed nothing."""
        record = self.record._replace(before=digest_of(None), after=digest_of(None), calls=calls, error=error)
        return saving(self.records, record.number, record)


def saving(place: Address, number: int, record: Record | Attempt) -> Callable[[Tx], None]:
    """The write that stores a record, as a plain tuple."""
    return functools.partial(actors.save_record, place=place, number=number, record=encode(tuple(record), _WHAT))


class Attempt(NamedTuple):
    """What only the outer call knew when it failed. Stored by position, so a new field goes last."""

    is_reviewed: bool = False
    in_flight: Sequence[tuple[Any, ...]] = ()  # The records of calls that might still take effect.
    read_only: Sequence[int] = ()
    # The calls made while handling its error, tasks too, and whether that is certain or they may have been a fallback.
    clean_up: Mapping[int, bool] = {}
    next_after_reply: Mapping[int, int] = {}  # For each call, the first one that was made after its reply.
    # The calls whose effects have no record, such as those with keys of their own, and whether each was clean-up.
    unrecorded: Sequence[tuple[str, bool]] = ()

"""A call as a row of the inbox holds it, and the store operations that have to decode such a row.

They keep a step's delayed call tied to its run: it is withdrawn when the run ends, restarts or drops the step.
"""

from __future__ import annotations

from typing import NamedTuple

from actorflow._durable.call_records import OuterCall, Record
from actorflow._durable.invocations import RunningCall, key_of_step
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import actors, journal, lookups
from actorflow._store.queries.actors import Address, Posted, Posting
from actorflow._store.records import RUN_DIGITS, STEP_KEY
from actorflow.exceptions import NodeDiedError
from actorflow.workflow._stored import decode, encode

_POSTPONED = 60.0  # After this long it is looked at again, in case its run has ended.


class PostingStep(NamedTuple):
    """The step that made a delayed call."""

    run: int
    step_key: str
    # Format 1 did not store these.
    generation: int | None = None
    at: float = 0  # When the step last posted it.
    due_at: float | None = None
    epoch: int | None = None


class StoredCall(NamedTuple):
    """The request in a row of the inbox. Stored by position, so a new field goes last."""

    method: str
    delay: float | None
    timeout: float
    waiters: tuple[RunningCall, ...]
    args: bytes
    outer_call: OuterCall | None = None
    step: PostingStep | None = None

    def encoded(self) -> bytes:
        """As a stored value of plain tuples, which name no class of ours."""
        outer = self.outer_call
        plain_outer = outer and (tuple(outer.records), tuple(outer.record), outer.read_only, outer.lease)
        plain_step = self.step and tuple(self.step)
        waiters = tuple(map(tuple, self.waiters))
        fields = (self.method, self.delay, self.timeout, waiters, self.args, plain_outer, plain_step)
        return encode(fields, f"a call of {self.method}")


def read_stored_call(stored: bytes, call_key: str) -> StoredCall:
    """The inverse of `StoredCall.encoded`, for any format."""
    request = StoredCall(*decode(stored))
    if request.waiters:
        request = request._replace(waiters=tuple(map(RunningCall._make, request.waiters)))
    if request.outer_call:
        plain = OuterCall(*request.outer_call)
        outer = plain._replace(records=Address(*plain.records), record=Record(*plain.record))
        request = request._replace(outer_call=outer)
    if request.step:
        return request._replace(step=PostingStep(*request.step))
    if request.delay is not None and call_key.startswith(STEP_KEY):  # Format 1 had the step only in the key.
        rest = call_key.removeprefix(STEP_KEY)
        return request._replace(step=PostingStep(int(rest[:RUN_DIGITS]), rest[RUN_DIGITS:]))
    return request


class _DelayedCall(NamedTuple):
    row: Posted
    step: PostingStep

    def due_at(self) -> float:
        """When it was due before any postponement."""
        return self.step.due_at or self.row.due_at or 0

    def is_of(self, run: int, step_key: str) -> bool:
        return (self.step.run, self.step.step_key) == (run, step_key)


def _delayed_by_step(tx: Tx, address: Address) -> _DelayedCall | None:
    """The unanswered call with this key, if a step delayed it."""
    if not (found := actors.unanswered(tx, address)):
        return None
    row, request = found
    step = read_stored_call(request, address.call_key).step
    return step and _DelayedCall(row, step)


def _is_current(step: PostingStep, generation: int | None) -> bool:
    """Whether the step belongs to its run's present generation, which is None if the run has ended."""
    return generation is not None and step.generation in (None, generation)


def withdraw_if_unwanted(tx: Tx, address: Address) -> bool:
    """Remove a step's delayed call if its run has since ended or begun again."""
    found = _delayed_by_step(tx, address)
    if not found or _is_current(found.step, actors.generation_of(tx, found.step.run)):
        return False
    actors.withdraw(tx, found.row.id)
    return True


def _is_catching_up(tx: Tx, step: PostingStep) -> bool:
    """Whether the run has lost the owner that posted the call, and a live node is to take it up."""
    row = None if step.epoch is None else lookups.standing(tx, [step.run]).get(step.run)
    return bool(row and row.status == "RUNNING" and (row.owner is None or row.epoch != step.epoch))


def hold_back(tx: Tx, address: Address) -> bool:
    """Whether a step's delayed call that is due must not be made now.

    It waits to be posted again if the body may yet drop the step: for something that its run has been sent, or for a
    timer that fell due while the run had no owner.
    """
    if withdraw_if_unwanted(tx, address) or not (found := _delayed_by_step(tx, address)):
        return True
    step = found.step
    if in_doubt := actors.was_sent_to(tx, step.run, step.at, found.due_at()) or _is_catching_up(tx, step):
        actors.postpone(tx, found.row.id, tx.now + _POSTPONED)
    return in_doubt


def post(tx: Tx, posting: Posting) -> Posted:
    """Post a call whose key the user gave, which a step that is no longer wanted may have used."""
    withdraw_if_unwanted(tx, posting.address())
    return actors.post(tx, posting)


def post_step(tx: Tx, posting: Posting, request: StoredCall, run: int, epoch: int, step_key: str) -> Posted | Exception:
    """Post a step's call, or post its delayed call again, if this node still owns the run.

    A replaced owner must not bring back a call whose error the run has since acted on.
    """
    if not journal.owns(tx, run, epoch):
        return NodeDiedError("the run has gone to another node")
    if request.delay is None:
        posting = posting._replace(request=request.encoded())
        return actors.post(tx, posting) if posting.call_key.startswith(STEP_KEY) else post(tx, posting)
    generation = actors.generation_of(tx, run)
    found = _delayed_by_step(tx, posting.address())
    if found and not (found.is_of(run, step_key) and _is_current(found.step, generation)):
        found = None
    due_at = min(posting.due_at, found.due_at()) if found else posting.due_at
    stored = request._replace(step=PostingStep(run, step_key, generation, tx.now, due_at, epoch)).encoded()
    return actors.repost(tx, found.row.id, stored, due_at) if found else post(tx, posting._replace(request=stored))


def withdraw_by_key(tx: Tx, address: Address) -> None:
    """Remove the unanswered call with this key, if there is one."""
    if found := actors.unanswered(tx, address):
        row, _ = found
        actors.withdraw(tx, row.id)


def withdraw_step(kind: str, key: str, given: str | None, tx: Tx, run: int, epoch: int, step_key: str) -> None:
    """Remove the delayed call of a step that its body has dropped, and not another's that has the same `given` key."""
    if journal.owns(tx, run, epoch):
        found = _delayed_by_step(tx, Address(kind, key, given or key_of_step(run, step_key)))
        if found and found.is_of(run, step_key):
            actors.withdraw(tx, found.row.id)

"""A call as the inbox keeps it, and the writes that must look into one: a step's delayed call goes with its run."""

from __future__ import annotations

from typing import NamedTuple

from actorflow._durable.call_records import Origin, Record
from actorflow._durable.invocations import Link, key_of_step
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import actors, journal, lookups
from actorflow._store.queries.actors import Address, Posted, Posting
from actorflow._store.records import RUN_DIGITS, STEP_KEY
from actorflow.exceptions import NodeDiedError
from actorflow.workflow._stored import decode, encode

_POSTPONED = 60.0  # After this long it is looked at again, in case its run has ended.


class Maker(NamedTuple):
    """The step that made a delayed call."""

    run: int
    step_key: str
    # Format 1 did not store these.
    generation: int | None = None
    at: float = 0  # When the step last posted it.
    due_at: float | None = None
    epoch: int | None = None


class Request(NamedTuple):
    """Stored by position, so a new field goes last."""

    method: str
    delay: float | None
    timeout: float
    chain: tuple[Link, ...]
    args: bytes
    origin: Origin | None = None
    maker: Maker | None = None

    def encoded(self) -> bytes:
        origin = self.origin and (tuple(self.origin.records), tuple(self.origin.record), *self.origin[2:])
        plain = self._replace(origin=origin, maker=self.maker and tuple(self.maker))  # type: ignore[arg-type]
        return encode(tuple(plain), f"a call of {self.method}")


def read_request(stored: bytes, call_key: str) -> Request:
    request = Request(*decode(stored))
    if request.origin:
        origin = Origin(*request.origin)
        request = request._replace(
            origin=origin._replace(records=Address(*origin.records), record=Record(*origin.record))
        )
    if request.maker:
        return request._replace(maker=Maker(*request.maker))
    if request.delay is not None and call_key.startswith(STEP_KEY):
        rest = call_key.removeprefix(STEP_KEY)
        return request._replace(maker=Maker(int(rest[:RUN_DIGITS]), rest[RUN_DIGITS:]))
    return request


class _Delayed(NamedTuple):
    row: Posted
    maker: Maker

    def due_at(self) -> float:
        """As it was before any postponement."""
        return self.maker.due_at or self.row.due_at or 0

    def is_of(self, run: int, step_key: str) -> bool:
        return (self.maker.run, self.maker.step_key) == (run, step_key)


def _delayed_by_step(tx: Tx, address: Address) -> _Delayed | None:
    """The unanswered call with this key, if a step delayed it."""
    if not (found := actors.unanswered(tx, address)):
        return None
    maker = read_request(found[1], address.call_key).maker
    return maker and _Delayed(found[0], maker)


def _is_current(maker: Maker, generation: int | None) -> bool:
    return generation is not None and maker.generation in (None, generation)


def withdraw_if_unwanted(tx: Tx, address: Address) -> bool:
    """Remove a step's delayed call if its run has since ended or begun again."""
    found = _delayed_by_step(tx, address)
    if not found or _is_current(found.maker, actors.generation_of(tx, found.maker.run)):
        return False
    actors.withdraw(tx, found.row.id)
    return True


def _is_catching_up(tx: Tx, maker: Maker) -> bool:
    """Whether the run has lost the owner that posted the call, and a live node is to take it up."""
    row = None if maker.epoch is None else lookups.standing(tx, [maker.run]).get(maker.run)
    return bool(row and row.status == "RUNNING" and (row.owner is None or row.epoch != maker.epoch))


def hold_back(tx: Tx, address: Address) -> bool:
    """Whether a step's delayed call that is due must not be made now.

    It waits to be posted again if the body may yet drop the step: for something that its run has been sent, or for a
    timer that fell due while the run had no owner.
    """
    if withdraw_if_unwanted(tx, address) or not (found := _delayed_by_step(tx, address)):
        return True
    maker = found.maker
    if in_doubt := actors.was_sent_to(tx, maker.run, maker.at, found.due_at()) or _is_catching_up(tx, maker):
        actors.postpone(tx, found.row.id, tx.now + _POSTPONED)
    return in_doubt


def post(tx: Tx, posting: Posting) -> Posted:
    """Post a call whose key the user gave, which a step that is no longer wanted may have used."""
    withdraw_if_unwanted(tx, posting.address())
    return actors.post(tx, posting)


def post_step(tx: Tx, posting: Posting, request: Request, run: int, epoch: int, step_key: str) -> Posted | Exception:
    """A replaced owner must not bring back a call whose error the run has since acted on."""
    if not journal.owns(tx, run, epoch):
        return NodeDiedError("the run has gone to another node")
    if request.delay is None:
        posting = posting._replace(request=request.encoded())
        return actors.post(tx, posting) if posting.call_key.startswith(STEP_KEY) else post(tx, posting)
    generation, found = actors.generation_of(tx, run), _delayed_by_step(tx, posting.address())
    if found and not (found.is_of(run, step_key) and _is_current(found.maker, generation)):
        found = None
    due_at = min(posting.due_at, found.due_at()) if found else posting.due_at
    stored = request._replace(maker=Maker(run, step_key, generation, tx.now, due_at, epoch)).encoded()
    return actors.repost(tx, found.row.id, stored, due_at) if found else post(tx, posting._replace(request=stored))


def withdraw_by_key(tx: Tx, address: Address) -> None:
    if found := actors.unanswered(tx, address):
        actors.withdraw(tx, found[0].id)


def withdraw_step(kind: str, key: str, given: str | None, tx: Tx, run: int, epoch: int, step_key: str) -> None:
    """Remove the delayed call of a step that its body has dropped, and not another's that has the same `given` key."""
    if journal.owns(tx, run, epoch):
        found = _delayed_by_step(tx, Address(kind, key, given or key_of_step(run, step_key)))
        if found and found.is_of(run, step_key):
            actors.withdraw(tx, found.row.id)

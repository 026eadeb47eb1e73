"""The state of durable actors, and the inbox through which other nodes call them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from actorflow._store.codes import INNER_CALL_RECORD
from actorflow._store.compiled import actors as sql
from actorflow._store.compiled.actors import ActorEpoch as ActorEpoch
from actorflow._store.compiled.actors import Address as Address
from actorflow._store.compiled.actors import Posted as Posted
from actorflow._store.compiled.actors import Posting as Posting
from actorflow._store.compiled.actors import Reply as Reply
from actorflow._store.compiled.actors import Unanswered as Unanswered
from actorflow._store.compiled.actors import Waiting as Waiting
from actorflow._store.driver.sql import Tx, batched
from actorflow._store.records import (
    MADE_UP_KEY,
    PASSING_KEY,
    Topic,
    new_key,
)

DUE_AT_ONCE = 1000
# Of a reply that nobody may ever ask for. Only such replies have an `answered_at`.
_REPLY_LIFE = 7 * 86400
_RECORD_DIGITS = 9


class Claim(NamedTuple):
    """An actor that a node has just taken, with the calls that are due."""

    epoch: int
    state: bytes | None
    waiting: list[Waiting]


class Known(NamedTuple):
    """What the store has of a call's key."""

    row: int = 0
    reply: Reply | None = None
    has_records: bool = False


class Commit(NamedTuple):
    """All that one call of an actor changes."""

    kind: str
    key: str
    epoch: int
    state: bytes | None
    call_key: str | None
    reply: Reply | None
    later: Sequence[Posting]
    deletes: bool
    also: Sequence[Callable[[Tx], object]]  # Further writes, which come before the postings.


class DueCalls(NamedTuple):
    waiting: list[Waiting]
    next_time: float | None


def claim(tx: Tx, kind: str, key: str, node: str, now: float) -> Claim | None:
    """Take an actor for a node. None if another node has it."""
    epoch = new_key()
    claimed = sql.claim(tx, kind, key, node, epoch)
    if claimed is None:
        return None
    waiting = sql.calls_due_for(tx, kind, key, max(now, tx.now))
    if waiting:
        sql.count_try(tx, waiting[0].id)  # In case it is what kills the actor's owners.
        waiting[0] = waiting[0]._replace(tries=waiting[0].tries + 1)
    return Claim(epoch, claimed.state, waiting)


@batched(rank=-3)
def release(tx: Tx, actors: list[ActorEpoch]) -> list[None]:
    """Give actors up. One that has no state is forgotten."""
    sql.delete_stateless(tx, actors)
    sql.release(tx, actors)
    tx.topics |= Topic.CALLS
    return [None] * len(actors)


def _answered_at(tx: Tx, call_key: str) -> float | None:
    """The time from which a row with this key expires, if it does."""
    return tx.now if call_key.startswith((MADE_UP_KEY, PASSING_KEY)) else None


def answer(tx: Tx, kind: str, key: str, call_key: str, reply: Reply) -> None:
    """Store the reply to a call."""
    new_row = new_key()
    if sql.answer(tx, new_row, Address(kind, key, call_key), reply, _answered_at(tx, call_key)) != new_row:
        tx.topics |= Topic.REPLIES  # Only a call that was in the inbox has a caller who waits there.


@batched(rank=-1)
def commit(tx: Tx, commits: list[Commit]) -> list[Sequence[Posted] | None]:
    """Write each call's state, key, reply and delayed calls together. None for a writer that has lost its actor."""
    only_states = not any(entry.call_key or entry.later or entry.deletes or entry.also for entry in commits)
    states = [(entry.kind, entry.key, entry.epoch, entry.state) for entry in commits]
    results: list[Sequence[Posted] | None] = [()] * len(states)
    if sql.save_state(tx, states, whole=only_states) < len(states):
        results = [() if sql.save_state(tx, [state]) else None for state in states]
    if only_states:
        return results
    return [None if saved is None else _commit_rest(tx, entry) for entry, saved in zip(commits, results, strict=True)]


def _commit_rest(tx: Tx, entry: Commit) -> list[Posted]:
    for write in entry.also:
        write(tx)
    if entry.deletes:
        sql.forget_given_keys(tx, entry.kind, entry.key, tx.now)
    if entry.call_key and entry.reply:
        answer(tx, entry.kind, entry.key, entry.call_key, entry.reply)
    return [post(tx, posting) for posting in entry.later]


def owns(tx: Tx, kind: str, key: str, epoch: int) -> bool:
    """Whether the actor is still at this epoch. If so, it is locked against a takeover."""
    return sql.lock_if_owned(tx, ActorEpoch(kind, key, epoch)) is not None


def state_of(tx: Tx, kind: str, key: str) -> bytes | None:
    return sql.state(tx, kind, key)


def _record_address(place: Address, number: int) -> Address:
    return Address(place.kind, place.key, f"{place.call_key}r{number:0{_RECORD_DIGITS}}")


def _record_number(call_key: str) -> int:
    return int(call_key[-_RECORD_DIGITS:])


def _record_range(place: Address) -> tuple[str, str]:
    """The first and the last key that a call's records can have."""
    return _record_address(place, 0).call_key, _record_address(place, 10**_RECORD_DIGITS - 1).call_key


def records(tx: Tx, place: Address) -> dict[int, bytes]:
    """The records of a call's inner calls, by number."""
    rows = sql.records(tx, place.kind, place.key, *_record_range(place))
    return {_record_number(row.call_key): row.record for row in rows}


def lock_record(tx: Tx, place: Address, number: int) -> bool:
    """Whether this record exists, once any transaction that `owns` its actor has ended."""
    sql.lock(tx, place.kind, place.key)
    return sql.by_address(tx, _record_address(place, number)) is not None


def save_record(tx: Tx, place: Address, number: int, record: bytes) -> None:
    sql.save_record(tx, new_key(), _record_address(place, number), record, _answered_at(tx, place.call_key))


def forget_reply(tx: Tx, address: Address) -> None:
    sql.delete_answered(tx, [address])


def forget_records(tx: Tx, place: Address, numbers: Sequence[int]) -> None:
    sql.delete_answered(tx, [_record_address(place, number) for number in numbers])


def take_records_of_given_keys(tx: Tx, kind: str, key: str) -> list[bytes]:
    """Remove the records of an actor's calls that had the user's keys, and give all but those numbered 0."""
    return [row.record for row in sql.take_records_of_given_keys(tx, kind, key) if _record_number(row.call_key)]


def look_up(tx: Tx, address: Address, place_of_records: Address) -> Known:
    known = Known()
    for row in sql.call_and_records(tx, address, *_record_range(place_of_records)):
        if row.failed == INNER_CALL_RECORD:
            known = known._replace(has_records=True)
        else:
            known = known._replace(row=row.id, reply=None if row.reply is None else Reply(row.failed, row.reply))
    return known


def post(tx: Tx, posting: Posting) -> Posted:
    """Put a call in the inbox, unless one with its key is there or has succeeded."""
    sql.post(tx, posting)
    tx.topics |= Topic.CALLS
    posted = sql.by_address(tx, posting.address())
    assert posted
    return posted


def unanswered(tx: Tx, address: Address) -> Unanswered | None:
    """The row and the request of a call that waits in the inbox."""
    return sql.unanswered(tx, address)


def withdraw(tx: Tx, row: int) -> None:
    """Remove a call from the inbox. One whose method is already running still takes effect."""
    if sql.withdraw(tx, row):
        tx.topics |= Topic.REPLIES


def postpone(tx: Tx, row: int, due_at: float) -> None:
    sql.postpone(tx, row, due_at)
    tx.topics |= Topic.REPLIES


def repost(tx: Tx, row: int, request: bytes, due_at: float) -> Posted:
    """Replace the request and the time of a call that waits in the inbox."""
    sql.repost(tx, row, request, due_at)
    tx.topics |= Topic.CALLS
    return Posted(row, due_at)


def due_times(tx: Tx, ids: list[int]) -> dict[int, float | None]:
    """When each of these calls is due, or None if it is answered. One that was withdrawn is absent."""
    return {call.id: call.due_at for call in sql.by_ids(tx, ids)}


def generation_of(tx: Tx, run: int) -> int | None:
    """A run's generation, or None if it has ended or is gone."""
    return sql.generation_of_unfinished(tx, run)


def was_sent_to(tx: Tx, run: int, since: float, until: float) -> bool:
    """Whether a run got a message between these times, or a request to cancel after the first."""
    return sql.message_since(tx, run, since, until) is not None


def due(tx: Tx, kinds: list[str], node: str, in_hand: list[int]) -> DueCalls:
    """The calls that this node could serve now, and when the next delayed one is due."""
    times = [sql.next_time(tx, kind, tx.now) for kind in kinds]  # By kind, each is one look-up.
    return DueCalls(sql.due(tx, kinds, node, in_hand, tx.now, DUE_AT_ONCE), min(filter(None, times), default=None))


def overdue(tx: Tx, by: float) -> dict[str, int]:
    """By class, how many calls have been due for that many seconds with no node taking them up."""
    return {row.kind: row.calls for row in sql.overdue(tx, tx.now - by)}


def replies(tx: Tx, ids: list[int]) -> dict[int, Reply]:
    """The replies to those among these calls that have one."""
    return {call.id: call.reply for call in sql.replies(tx, ids)}


def drop_replies(tx: Tx, ids: list[int]) -> None:
    """Forget replies that have been read, unless their keys must still be known."""
    sql.delete_read_replies(tx, ids)


def drop_expired(tx: Tx, before: float | None = None) -> None:
    sql.delete_expired(tx, tx.now - _REPLY_LIFE if before is None else before)


def prune(tx: Tx) -> None:
    """Forget the calls of runs that are gone."""
    sql.delete_calls_of_deleted_runs(tx)

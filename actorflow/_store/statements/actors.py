"""Statements on durable actors and their inbox."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Text,
    case,
    cast,
    delete,
    func,
    literal,
    null,
    select,
    update,
)

from actorflow._store.codes import INNER_CALL_RECORD
from actorflow._store.records import (
    ENDED,
    GIVEN_KEY,
    MADE_UP_KEY,
    PASSING_KEY,
    RUN_DIGITS,
    STEP_KEY,
    EventKind,
)
from actorflow._store.schema import (
    actor_calls,
    actors,
    inbox,
    nodes,
    runs,
)
from actorflow._store.statements._types import (
    Bytes,
    Condition,
    Count,
    Each,
    Float,
    Given,
    Insert,
    Int,
    Ints,
    Many,
    Maybe,
    Str,
    Strs,
    columns,
)


class Address(NamedTuple):
    """Identifies a call: its actor's class and key, and its own key."""

    kind: str
    key: str
    call_key: str


class ActorEpoch(NamedTuple):
    """An actor, and the epoch at which a node claimed it."""

    kind: str
    key: str
    epoch: int


class Waiting(NamedTuple):
    """A call in the inbox that is due."""

    id: int
    kind: str
    key: str
    call_key: str
    tries: int
    request: bytes


class Reply(NamedTuple):
    failed: int
    payload: bytes


class Posting(NamedTuple):
    """A call to put in the inbox."""

    id: int  # Never used again, as SQLite's own would be, so that nobody reads the reply to another's call.
    kind: str
    key: str
    call_key: str
    request: bytes
    due_at: float

    def address(self) -> Address:
        return Address(self.kind, self.key, self.call_key)


class Posted(NamedTuple):
    """The row of a posting, or of an earlier call with its key."""

    id: int
    due_at: float | None


class Unanswered(NamedTuple):
    row: Posted
    request: bytes


class Answered(NamedTuple):
    id: int
    reply: Reply


class CallRow(NamedTuple):
    id: int
    failed: int
    reply: bytes | None


class RecordRow(NamedTuple):
    call_key: str
    record: bytes


class StateRow(NamedTuple):
    state: bytes | None


class ClassCount(NamedTuple):
    kind: str
    calls: int


_calls = actor_calls.c
_CALL_KEY = ["kind", "key", "call_key"]
_IS_UNANSWERED = _calls.due_at.is_not(None)
_IS_ANSWERED = _calls.due_at.is_(None)
_RECORD_COLUMNS = _calls.call_key, _calls.reply.label("record")


def _is_actor(kind: Str, key: Str) -> Condition:
    return (actors.c.kind == kind) & (actors.c.key == key)


def _is_owned(actor: Given[ActorEpoch]) -> Condition:
    return _is_actor(actor.kind, actor.key) & (actors.c.epoch == actor.epoch)


def _is_call_to(kind: Str, key: Str) -> Condition:
    return (_calls.kind == kind) & (_calls.key == key)


def _is_call(address: Given[Address]) -> Condition:
    return _is_call_to(address.kind, address.key) & (_calls.call_key == address.call_key)


def _are_records(kind: Str, key: Str, first: Str, last: Str) -> Condition:
    return _is_call_to(kind, key) & _calls.call_key.between(first, last) & (_calls.failed == INNER_CALL_RECORD)


def _key_starts_with(prefix: str) -> Condition:
    return func.substr(_calls.call_key, 1, len(prefix)) == prefix


def claim(insert: Insert, kind: Str, key: Str, node: Str, epoch: Int) -> Maybe[StateRow]:
    """Take an actor that no other node has. Gives no row otherwise, or if this node has been taken for dead."""
    free = actors.c.owner.is_(None) | (actors.c.owner == node)
    member = select(kind, key, nodes.c.id, epoch).where(nodes.c.id == node)
    statement = insert(actors).from_select(["kind", "key", "owner", "epoch"], member)
    taking = statement.on_conflict_do_update(
        index_elements=["kind", "key"], set_={"owner": node, "epoch": epoch}, where=free
    )
    return taking.returning(actors.c.state)


def calls_due_for(kind: Str, key: Str, now: Float) -> Many[Waiting]:
    due = select(*columns(actor_calls, Waiting)).where(_is_call_to(kind, key), _calls.due_at <= now)
    return due.order_by(_calls.due_at, _calls.id)


def count_try(id: Int) -> Count:
    return update(actor_calls).where(_calls.id == id).values(tries=_calls.tries + 1)


def delete_stateless(actor: Given[ActorEpoch]) -> Each:
    return delete(actors).where(_is_owned(actor), actors.c.state.is_(None))


def release(actor: Given[ActorEpoch]) -> Each:
    return update(actors).where(_is_owned(actor)).values(owner=None, epoch=actor.epoch + 1)


def save_state(kind: Str, key: Str, epoch: Int, state: Bytes | None) -> Each:
    return update(actors).where(_is_actor(kind, key), actors.c.epoch == epoch).values(state=state)


def answer(insert: Insert, id: Int, call: Given[Address], reply: Given[Reply], at: Float | None) -> Maybe[int]:
    """Store a reply, unless the call has already succeeded. Gives the id of its row."""
    values = {"due_at": None, "answered_at": at, "failed": reply.failed, "reply": reply.payload, "request": None}
    statement = insert(actor_calls).values(id=id, tries=0, **call._asdict(), **values)
    unanswered = _calls.reply.is_(None) | (_calls.failed == 1)
    return statement.on_conflict_do_update(index_elements=_CALL_KEY, set_=values, where=unanswered).returning(_calls.id)


def forget_given_keys(kind: Str, key: Str, now: Float) -> Count:
    """Free the keys of an actor's answered calls. The replies stay a while, since callers may not have read them."""
    answered = update(actor_calls).where(_is_call_to(kind, key), _key_starts_with(GIVEN_KEY), _IS_ANSWERED)
    return answered.values(call_key=literal(PASSING_KEY) + cast(_calls.id, Text), answered_at=now)


def lock_if_owned(actor: Given[ActorEpoch]) -> Maybe[int]:
    return select(actors.c.epoch).where(_is_owned(actor)).with_for_update()


def lock(kind: Str, key: Str) -> Maybe[int]:
    return select(actors.c.epoch).where(_is_actor(kind, key)).with_for_update()


def state(kind: Str, key: Str) -> Maybe[bytes]:
    return select(actors.c.state).where(_is_actor(kind, key))


def records(kind: Str, key: Str, first: Str, last: Str) -> Many[RecordRow]:
    return select(*_RECORD_COLUMNS).where(_are_records(kind, key, first, last))


def save_record(insert: Insert, id: Int, address: Given[Address], record: Bytes, at: Float | None) -> Count:
    values = {"reply": record, "answered_at": at}
    statement = insert(actor_calls).values(id=id, tries=0, failed=INNER_CALL_RECORD, **address._asdict(), **values)
    return statement.on_conflict_do_update(index_elements=_CALL_KEY, set_=values)


def delete_answered(address: Given[Address]) -> Each:
    return delete(actor_calls).where(_is_call(address), _IS_ANSWERED)


def take_records_of_given_keys(kind: Str, key: Str) -> Many[RecordRow]:
    found = (_is_call_to(kind, key), _key_starts_with(GIVEN_KEY), _calls.failed == INNER_CALL_RECORD)
    return delete(actor_calls).where(*found).returning(*_RECORD_COLUMNS)


def by_address(address: Given[Address]) -> Maybe[Posted]:
    return select(*columns(actor_calls, Posted)).where(_is_call(address))


def call_and_records(address: Given[Address], first: Str, last: Str) -> Many[CallRow]:
    """A call's own row, and those of its inner calls' records without their contents."""
    own = select(*columns(actor_calls, CallRow)).where(_is_call(address))
    inner = select(_calls.id, _calls.failed, null()).where(_are_records(address.kind, address.key, first, last))
    return own.union_all(inner)


def post(insert: Insert, call: Given[Posting]) -> Count:
    unanswered = {"tries": 0, "failed": 0, "answered_at": None, "reply": None}
    statement = insert(actor_calls).values(**call._asdict(), **unanswered)
    # A call that raised changed nothing, so its key may be tried again, though not by repeating this very write.
    had_failed = (_calls.failed == 1) & (_calls.id != call.id)
    again = {"request": call.request, "due_at": call.due_at, **unanswered}
    return statement.on_conflict_do_update(index_elements=_CALL_KEY, set_=again, where=had_failed)


def unanswered(address: Given[Address]) -> Maybe[Unanswered]:
    return select(*columns(actor_calls, Posted), _calls.request).where(_is_call(address), _IS_UNANSWERED)


def withdraw(id: Int) -> Count:
    return delete(actor_calls).where(_calls.id == id, _IS_UNANSWERED)


def postpone(id: Int, due_at: Float) -> Count:
    return update(actor_calls).where(_calls.id == id, _IS_UNANSWERED).values(due_at=due_at, tries=0)


def repost(id: Int, request: Bytes, due_at: Float) -> Count:
    return update(actor_calls).where(_calls.id == id, _IS_UNANSWERED).values(request=request, due_at=due_at)


def by_ids(ids: Ints) -> Many[Posted]:
    return select(*columns(actor_calls, Posted)).where(_calls.id.in_(ids))


def generation_of_unfinished(run: Int) -> Maybe[int]:
    return select(runs.c.generation).where(runs.c.key == run, runs.c.status.not_in(ENDED))


def message_since(run: Int, since: Float, until: Float) -> Maybe[int]:
    matters = (inbox.c.kind == EventKind.CANCEL) | (inbox.c.at <= until)
    return select(inbox.c.number).where(inbox.c.run == run, inbox.c.at > since, matters).limit(1)


def due(kinds: Strs, node: Str, in_hand: Ints, now: Float, count: Int) -> Many[Waiting]:
    taken = select(actors.c.key).where(_is_actor(_calls.kind, _calls.key), actors.c.owner != node).exists()
    found = (_calls.kind.in_(kinds), _calls.due_at <= now, _calls.id.not_in(in_hand), ~taken)
    return select(*columns(actor_calls, Waiting)).where(*found).order_by(_calls.due_at, _calls.id).limit(count)


def next_time(kind: Str, now: Float) -> Maybe[float]:
    return select(func.min(_calls.due_at)).where(_calls.kind == kind, _calls.due_at > now)


def overdue(before: Float) -> Many[ClassCount]:
    taken = select(actors.c.key).where(_is_actor(_calls.kind, _calls.key), actors.c.owner.is_not(None)).exists()
    return select(_calls.kind, func.count().label("calls")).where(_calls.due_at < before, ~taken).group_by(_calls.kind)


def replies(ids: Ints) -> Many[Answered]:
    return select(_calls.id, _calls.failed, _calls.reply.label("payload")).where(_calls.id.in_(ids), _IS_ANSWERED)


def delete_read_replies(ids: Ints) -> Count:
    return delete(actor_calls).where(_calls.id.in_(ids), _key_starts_with(MADE_UP_KEY), _IS_ANSWERED)


def delete_expired(before: Float) -> Count:
    return delete(actor_calls).where(_calls.answered_at < before)


def delete_calls_of_deleted_runs() -> Count:
    digits = func.substr(_calls.call_key, len(STEP_KEY) + 1, RUN_DIGITS)
    run = case((_key_starts_with(STEP_KEY), cast(digits, BigInteger)))
    is_kept = select(runs.c.key).where(runs.c.key == run).exists()
    return delete(actor_calls).where(_key_starts_with(STEP_KEY), _IS_ANSWERED, ~is_kept)

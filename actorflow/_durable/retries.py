"""Deciding which of a keyed call's inner calls hold when it is made again.

- After a crash, the method gets the same replies and errors as before, and so goes on from where it was.
- After a failure, the calls whose changes still stand count once. All others are forgotten, and so are made anew.
- Where that could count a change twice or lose one, the call is refused. An indirect call cannot be matched with one
  of the next attempt, so none of their changes may stand.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from actorflow._durable.call_records import Attempt, OuterCall, Record, digest_of, records_of, saving
from actorflow._store.driver.sql import Tx
from actorflow._store.queries import actors
from actorflow._store.queries.actors import Address
from actorflow.workflow._stored import decode


class EarlierAttempts(NamedTuple):
    """What a keyed call's earlier attempts have left for its next one."""

    kept: Mapping[int, Record] = {}
    changes: frozenset[int] = frozenset()  # Among those, the calls that it must make again.
    attempt: Attempt | None = None  # If one has failed.
    refusal: str | None = None  # Why there must be no next attempt.


def _read(tx: Tx, outer: Address) -> tuple[dict[int, Record], Attempt | None]:
    """The records of a call's inner calls, in order and by number, and the note of its last failure, if any."""
    stored = actors.records(tx, records_of(outer))
    attempt = Attempt(*decode(stored.pop(0))) if 0 in stored else None
    records = {record.number: record for record in itertools.starmap(Record, attempt.in_flight if attempt else ())}
    records |= {number: Record(*decode(record)) for number, record in stored.items()}
    return {record.number: record for record in sorted(records.values(), key=Record.order)}, attempt


def _changes(tx: Tx, records: Iterable[Record]) -> list[Record]:
    """The records whose calls changed their actors, or others through their own inner calls, or may have."""
    changes = []
    for record in records:
        if record.calls:
            nested, _ = _read(tx, record.address())
            within = _changes(tx, nested.values())
            # One that failed with changes of its own standing must be made again, to go on from those.
            failed_with_changes = record.error and _not_given_back(within)
            may_have_changes = not record.error and (within or len(nested) < record.calls)
            if failed_with_changes or may_have_changes:
                record = record._replace(before=None, error=None)
        if record.before is None or record.before != record.after:
            changes.append(record)
    return changes


def _not_given_back(changes: Sequence[Record]) -> list[Record]:
    """The changes that still stand.

    One was given back if a later call negated it, or if its actor's changes led back to the state where they began.
    """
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
    """Delete an inner call's reply and nested records, so that it runs anew.

    One that failed keeps its nested records, unless `failed_too`: it reviews those itself when it is made again.
    """
    actors.forget_reply(tx, record.address())
    if record.calls and (failed_too or not record.error):
        nested, _ = _read(tx, record.address())
        for each in nested.values():
            _forget(tx, each, failed_too)
        actors.forget_records(tx, records_of(record.address()), [0, *nested])


def forget_all(tx: Tx, kind: str, key: str) -> None:
    """For an actor that is deleted, forget the inner calls of all its calls that had keys from the user."""
    for stored in actors.take_records_of_given_keys(tx, kind, key):
        _forget(tx, Record(*decode(stored)), failed_too=True)


def _current_reads(tx: Tx, reads: Iterable[Record], standing: Sequence[Record]) -> list[Record]:
    """The reads that came before the call's own change to their actor, which nobody else has changed since.

    Made anew, such a read would see that change, as when a balance is checked and then debited.
    """
    last = {(record.kind, record.key): record for record in standing}
    return [
        read
        for read in reads
        if not read.error
        and (change := last.get((read.kind, read.key)))
        and read.number < change.number
        and change.after == digest_of(actors.state_of(tx, read.kind, read.key))
    ]


def _listed(calls: Sequence[object]) -> str:
    return ", ".join(map(str, calls[:5])) + (f" and {len(calls) - 5} more" if len(calls) > 5 else "")


def _reads_relied_on(reads: Iterable[Record], last_change: int) -> list[Record]:
    """The indirect calls that changed nothing, and came before a change that stands."""
    return [read for read in reads if read.by and read.follows < last_change]


def _keep_only(tx: Tx, outer: Address, records: Mapping[int, Record], kept: Iterable[Record]) -> dict[int, Record]:
    """Forget all the records but those `kept`, and give these by number."""
    by_number = {record.number: record for record in kept}
    for number in records.keys() - by_number:
        _forget(tx, records[number])
    actors.forget_records(tx, records_of(outer), list(records.keys() - by_number))
    return by_number


def review(tx: Tx, outer: Address, epoch: int, name: str) -> EarlierAttempts | None:
    """Decide which inner calls hold for the next attempt, and forget the rest. None for a replaced owner."""
    if not actors.owns(tx, outer.kind, outer.key, epoch):
        return None
    records, attempt = _read(tx, outer)
    changes = _changes(tx, records.values())
    standing = _not_given_back(changes)
    changed = frozenset(record.number for record in changes)
    reads = [record for record in records.values() if record.number not in changed]
    if attempt is None or attempt.is_reviewed:
        # It crashed. If it had given everything back by then, it was about to fail.
        was_failing = not standing and any(record.in_handler for record in changes)
        if not (was_failing or any(record.by for record in changes)):
            direct = [record for record in records.values() if not record.by]
            kept = _keep_only(tx, outer, records, (*direct, *_reads_relied_on(reads, max(changed, default=0))))
            return EarlierAttempts(kept, changed, attempt)
        attempt = Attempt(clean_up={record.by or record.number: False for record in standing if record.in_handler})
    clean_up = [record for record in standing if (record.by or record.number) in attempt.clean_up]
    undoing = [*clean_up, *(call for call, cleans_up in attempt.unrecorded if cleans_up)]
    work = [record for record in standing if (record.by or record.number) not in attempt.clean_up]
    done = [*work, *(call for call, cleans_up in attempt.unrecorded if not cleans_up)]
    if undoing and done:
        return EarlierAttempts(
            refusal=f"{name} cannot be tried again: it called {_listed(done)}, and while handling its error it called "
            f"{_listed(undoing)}, which may or may not have given that back"
        )
    if all(attempt.clean_up[record.by or record.number] and record.after for record in clean_up):
        standing = work
    if indirect := [record for record in standing if record.by]:
        return EarlierAttempts(
            refusal=f"{name} cannot be tried again: it called {_listed(indirect)}, which would count twice. A call "
            "that a task or an actor makes counts once if it has a key, and a workflow if it has a workflow_id"
        )
    last = max((record.number for record in standing), default=0)
    read_only = {read.number for read in reads if attempt.next_after_reply.get(read.number, 0) <= last}
    read_only = {number for number in (*read_only, *attempt.read_only) if number < last}
    attempt = Attempt(True, [tuple(record) for record in standing if record.after is None], sorted(read_only))
    holding = (*standing, *_current_reads(tx, reads, standing), *_reads_relied_on(reads, last))
    kept = _keep_only(tx, outer, records, holding)
    saving(records_of(outer), 0, attempt)(tx)
    return EarlierAttempts(kept, frozenset(record.number for record in standing), attempt)


def admit_late(tx: Tx, outer_call: OuterCall) -> bool:
    """Record that a failed attempt's task makes a call. False if the next attempt has begun without knowing of it."""
    if not actors.lock_record(tx, outer_call.records, outer_call.lease):
        return False
    saving(outer_call.records, outer_call.record.number, outer_call.record)(tx)
    return True

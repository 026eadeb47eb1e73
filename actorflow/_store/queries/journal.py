"""A run's history and large values, and the other things that its owner writes. Each write checks the epoch."""

import os
from collections.abc import Callable, Mapping, Sequence

from actorflow._store.compiled import journal as sql
from actorflow._store.compiled.journal import History as History
from actorflow._store.compiled.journal import NewItem as NewItem
from actorflow._store.compiled.journal import NewLine as NewLine
from actorflow._store.driver.sql import Tx, batched
from actorflow._store.records import (
    Event,
    FencingToken,
    Topic,
)

# Larger values go in `af_payloads`, so that scanning runs and histories stays cheap.
INLINE_IN_EVENT = 8192
INLINE_IN_RUN = 256
KEPT_OUTPUT = 10_000
_LINES_BETWEEN_TRIMS = 1024


def owns(tx: Tx, run: int, epoch: int) -> bool:
    """Whether the run is still at this epoch. If so, it is locked against a takeover."""
    return sql.owned(tx, run, epoch) is not None


def put(tx: Tx, run: int, slot: int, data: bytes) -> None:
    """Store a large value in one of a run's slots."""
    sql.put(tx, run, slot, data)


def get(tx: Tx, run: int, slot: int | None, inline: bytes | None) -> bytes:
    """A value that is either `inline` or in a slot. Empty if it is in neither."""
    if inline is not None:
        return inline
    return sql.get(tx, run, slot) or b""


def inline(data: bytes) -> bytes | None:
    """The value if it is small enough for its run's own row."""
    return data if len(data) <= INLINE_IN_RUN else None


@batched(rank=-1)
def append(tx: Tx, entries: list[tuple[FencingToken, Event]]) -> list[bool]:
    """Add events to histories. Gives for each whether its writer still owns the run."""
    small = [(token, event) for token, event in entries if len(event.payload) <= INLINE_IN_EVENT]
    if sql.append(tx, small, whole=len(small) == len(entries)) == len(entries):
        return [True] * len(entries)
    # Some are large, were refused, or had been written before.
    tokens = {token for token, _ in entries}
    owned = {token: owns(tx, token.run, token.epoch) for token in tokens}
    for token, event in entries:
        if len(event.payload) > INLINE_IN_EVENT:
            _append_large(tx, token, event)
    return [owned[token] for token, _ in entries]


def _append_large(tx: Tx, token: FencingToken, event: Event) -> None:
    slot = int.from_bytes(os.urandom(7))
    if sql.append_large(tx, token, event, slot):
        put(tx, token.run, slot, event.payload)


def append_with(tx: Tx, token: FencingToken, event: Event, effect: Callable[..., object], *arguments: object) -> bool:
    """Record an event, and in the same transaction do what it records: `effect(tx, run, *arguments)`."""
    tx.solitary = False
    (owned,) = append.function(tx, [(token, event)])
    if owned:
        effect(tx, token.run, *arguments)
    return owned


def events_of(tx: Tx, keys: Sequence[int]) -> dict[int, list[Event]]:
    """The current generation of each run's history, with the carried-over events first."""
    found: dict[int, list[Event]] = {key: [] for key in keys}
    for run, slot, event in sql.current_events(tx, list(keys)):
        found[run].append(event if slot is None else event._replace(payload=get(tx, run, slot, None)))
    for events in found.values():
        events.sort()
    return found


def generations(tx: Tx, run: int) -> dict[int, list[Event]]:
    """A run's whole history without its values, oldest first."""
    found: dict[int, list[Event]] = {}
    for generation, event in sql.all_events(tx, run):
        found.setdefault(generation, []).append(event._replace(payload=b""))
    return found


def steps_of(generations: Mapping[int, Sequence[Event]]) -> list[Event]:
    """Each time that a step ended, once however many generations kept it."""
    steps: dict[object, Event] = {}
    for events in generations.values():
        for event in events:
            if event.position > 0 and event.is_step:
                steps.setdefault(event.mark, event)
    return list(steps.values())


def carry_over(tx: Tx, source: History, target: History, events: Sequence[Event]) -> None:
    """Copy events, in this order, from one history to before the start of another.

    The copies take their kind, repeat and details from `events`.
    """
    sql.copy_event(tx, [(source, event, target, position) for position, event in enumerate(events, -len(events))])
    if source.run != target.run:
        sql.copy_payloads(tx, source.run, target.run)


def publish(tx: Tx, run: int, name: str, payload: bytes) -> None:
    sql.publish(tx, run, name, payload)
    tx.topics |= Topic.RUNS


@batched(rank=-1)
def emit(tx: Tx, items: list[NewItem]) -> list[None]:
    """Add items to streams."""
    sql.emit(tx, items, whole=True)
    tx.topics |= Topic.RUNS
    return [None] * len(items)


def emit_one(
    tx: Tx, run: int, epoch: int, stream: str, position: int, step_key: str | None, attempt: int, payload: bytes
) -> None:
    """Add an item to a stream, as a part of a larger operation."""
    sql.emit(tx, [NewItem(run, epoch, stream, position, step_key, attempt, payload)])
    tx.topics |= Topic.RUNS


@batched(rank=-1)
def keep_output(tx: Tx, lines: list[NewLine]) -> list[None]:
    """Store lines that runs have printed. Only a run's latest lines are kept."""
    sql.add_line(tx, lines)
    for run in {line.run for line in lines if line.number % _LINES_BETWEEN_TRIMS == 0}:
        sql.trim_output(tx, run, KEPT_OUTPUT)
    tx.topics |= Topic.OUTPUT
    return [None] * len(lines)


def committed(tx: Tx, run: int, step_key: str) -> bytes | None:
    """The result of a transactional step that has committed before."""
    return sql.committed(tx, run, step_key)


def commit(tx: Tx, run: int, epoch: int, step_key: str, payload: bytes) -> bool:
    """Store a transactional step's result. False if the run has another owner, or the step has committed meanwhile."""
    return sql.commit(tx, run, epoch, step_key, payload) == 1

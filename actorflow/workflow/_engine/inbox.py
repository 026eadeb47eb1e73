"""A loaded run's view of its inbox: the messages that it has read and not yet recorded, and its read of more."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable

from actorflow._store.queries import history
from actorflow._store.records import EventKind, Message
from actorflow._store.replay_records import Loaded
from actorflow.workflow._replay.steps import Timer


class Reading(enum.Enum):
    """Where a run's read of its updates stands. At most one is under way."""

    IDLE = enum.auto()  # Asking makes it UNDER_WAY.
    UNDER_WAY = enum.auto()  # Its answer makes it IDLE, and asking again makes it STALE.
    STALE = enum.auto()  # Its answer starts another read.


class Inbox:
    """It does no I/O. Its run asks it whether to read the store, and tells it what was read."""

    _reading = Reading.IDLE

    def __init__(self, loaded: Loaded, now: float) -> None:
        self.messages = loaded.messages
        self.wakeups = loaded.row.updates  # The store's count of what the run should hear of, as last read.
        self.read_at = now  # Every message that was sent before this has been read.
        numbers = (event.origin for event in loaded.events if event.kind in (EventKind.MESSAGE, EventKind.CANCEL))
        self.last_recorded = max(numbers, default=0)  # The number of the last message in the history.

    def is_reading(self) -> bool:
        return self._reading is not Reading.IDLE

    def begin_read(self) -> bool:
        """Whether a read should start now. If one is under way, another is asked for when that ends."""
        is_idle = self._reading is Reading.IDLE
        self._reading = Reading.UNDER_WAY if is_idle else Reading.STALE
        return is_idle

    def end_read(self) -> bool:
        """Take note that the read has been answered. True if another is wanted."""
        is_stale = self._reading is Reading.STALE
        self._reading = Reading.IDLE
        return is_stale

    def last_read(self) -> int:
        """The number of the last message that has been read."""
        return max([self.last_recorded, *(message.number for message in self.messages)])

    def add(self, updates: history.Updates, asked_at: float) -> None:
        self.wakeups = updates.total
        self.read_at = asked_at
        self.messages += updates.messages

    def take_among(self, timers: Iterable[Timer]) -> list[Message | Timer]:
        """Give up the messages to be recorded, in order of time together with these timers."""
        due: list[tuple[float, Message | Timer]] = [(timer.deadline, timer) for timer in timers]
        if self.messages:
            times = itertools.accumulate((message.at for message in self.messages), max)  # Their order must hold.
            due += zip(times, self.messages, strict=True)
            self.last_recorded = self.messages[-1].number
            self.messages = []
        return [item for _, item in sorted(due, key=lambda pair: pair[0])]

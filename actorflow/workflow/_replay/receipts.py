"""Giving each `receive` of a resumed or forked run the message that it had before."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from actorflow._store.details import RECEIVE, Draw
from actorflow._store.records import Event, EventKind
from actorflow.workflow._replay.cursor import TASK, Cursor


class Receipts:
    """Where the earlier generation received each message: after which call. A message is known by its time."""

    def __init__(self, carried: Iterable[Event], draws: Iterable[Draw], is_ahead: Callable[[str], bool]) -> None:
        topics = {event.at: event.name for event in carried if event.kind == EventKind.MESSAGE}
        receipts = (draw for draw in draws if draw.function == RECEIVE and draw.value in topics)
        self._places = {receipt.value: receipt.place.partition(TASK)[0] for receipt in receipts}
        self._due: dict[tuple[str, str], deque[float]] = defaultdict(deque)  # By topic and place.
        for message, place in self._places.items():
            self._due[topics[message], place].append(message)
        places = Counter(topic for topic, _ in self._due)
        self._among_several = {place for topic, place in self._due if places[topic] > 1}
        self._is_ahead = is_ahead

    def is_one_of_several(self, place: str) -> bool:
        """Whether a topic was received after this call, and after others too."""
        return place in self._among_several

    def choose(self, topic: str, inbox: Iterable[Event], cursor: Cursor) -> Event | None:
        """The message that was received here, or else the first. A task on a new path leaves those of later calls."""
        if due := self._due.get((topic, cursor.last_same)):
            return next((message for message in inbox if message.at == due[0]), None)
        return next((message for message in inbox if not (cursor.diverged and self._is_for_later(message))), None)

    def _is_for_later(self, message: Event) -> bool:
        """Whether a message was received after a call that the body has yet to make again."""
        return message.at in self._places and self._is_ahead(self._places[message.at])

    def consume(self, message: Event) -> None:
        """Note that a message has been received again."""
        if (place := self._places.pop(message.at, None)) is not None:
            self._due[message.name, place].remove(message.at)

"""Setting a body up for its log; the spares of an earlier generation; and replaying with no effects."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any

from actorflow._format.naming import PYTHON
from actorflow._store.control import EFFECTS
from actorflow._store.history import Loaded
from actorflow._store.records import Fact, Kind
from actorflow.exceptions import StoreError
from actorflow.workflow._body import Body, Timer
from actorflow.workflow._graphs import entry_point
from actorflow.workflow._programs import Code
from actorflow.workflow._steps import Step


def body_for(loaded: Loaded, code: Code, fresh: bool, on_fault: Callable[[], object]) -> tuple[Body, Any]:
    """A body, and the function to begin it with."""
    row, facts = loaded.row, loaded.facts
    if facts and facts[-1].position > sum(fact.position > 0 for fact in facts):
        raise StoreError("its history has a gap")
    body = Body(row, code.namespace, on_fault)
    body.replaying = bool(facts and facts[-1].position > 0) or not (fresh or row.resumed_at)
    if facts or loaded.passed:
        body.patches = {fact.name: bool(fact.occurrence) for fact in facts if fact.kind == Kind.PATCH}
        later = (fact.seen + 1 for fact in facts if fact.position > 0 and fact.kind != Kind.PATCH)
        body.passed = max(loaded.passed, max(later, default=0))
    if not code.is_graph:
        body.check_arguments = code.definitions[0]._check
    if (code.python == "3.11") != (PYTHON == "3.11"):
        body.foreign_python = (
            f"it was recorded on Python {code.python}, where asyncio.wait_for behaves otherwise than on {PYTHON}; "
            f"finish it on {code.python}, or fork it"
        )
    given = body.decode(loaded.input)
    if not code.is_graph:
        body.check_arguments(*given)
    return body, entry_point(code, given)


def is_news(fact: Fact) -> bool:
    """Whether recording it takes a run off the path of its earlier generation."""
    return fact.kind != Kind.PATCH and fact.name not in EFFECTS


class Spares:
    """The facts of an earlier generation that a resumed or forked run may use again.

    A step or timer is matched by its name, its arguments and how many like it came before. Of all that match, the one
    that came first back then goes first, so that races end the same way.
    """

    def __init__(self, body: Body, facts: Sequence[Fact]) -> None:
        heard = {fact.origin for fact in facts if fact.position > 0 and fact.kind == Kind.MESSAGE}
        spares = [fact for fact in facts if fact.position < 0 and fact.kind != Kind.PATCH]
        self._body = body
        self._messages = deque(fact for fact in spares if fact.kind == Kind.MESSAGE and fact.origin not in heard)
        self._unmatched = {
            (fact.name, fact.fingerprint, fact.repeat): fact for fact in spares if fact.kind != Kind.MESSAGE
        }
        self._matched: list[tuple[int, Fact, Step | Timer]] = []
        self._scanned: tuple[list[Step], int] = ([], 0)
        anew = (fact for fact in facts if fact.position > 0 and fact.at >= (body.row.resumed_at or 0))
        body.fresh_timers, body.retracing = [], bool(spares) and not any(map(is_news, anew))

    def _match(self, made: Step | Timer) -> None:
        if made.key and (fact := self._unmatched.pop((made.key[1], made.fingerprint, made.repeat), None)):
            if fact.kind == Kind.BEGIN and isinstance(made, Step):
                made.begun = True
            else:
                made.launched = True
                heappush(self._matched, (fact.position, fact, made))

    def take(self) -> Fact | None:
        body = self._body
        steps, scanned = self._scanned
        for step in body.fresh[scanned if steps is body.fresh else 0 :]:
            self._match(step)
        self._scanned = body.fresh, len(body.fresh)
        while body.fresh_timers:
            self._match(body.fresh_timers.pop())
        while self._matched:
            position, fact, made = self._matched[0]
            if made.key in body.steps or made.key in body.timers:
                if self._messages and self._messages[0].position < position:
                    break
                heappop(self._matched)
                origin, _, occurrence = made.key
                return fact._replace(origin=origin, occurrence=occurrence)
            heappop(self._matched)
        return self._messages.popleft() if self._messages else None


def dry_run(loaded: Loaded, code: Code) -> str | None:
    """Why this code does not fit a run's log, if it does not. Must be called by the loop itself, outside any task."""
    body, entry = body_for(loaded, code, False, lambda: None)
    unread = deque(fact for fact in loaded.facts if fact.position > 0)
    with body:
        body.begin(entry)
        while unread and body.outcome is None and not body.fault:
            body.deliver(unread.popleft())
    if body.outcome is not None:
        body.check_finished(unread)
    fault = body.fault
    body.unwind()
    return str(fault) if fault else None

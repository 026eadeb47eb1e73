"""Saying which call each step of a body is: its key and place, and whether it is the one that was recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorflow._core import identity
from actorflow._core.calls import Plan
from actorflow._format import arguments
from actorflow._store.details import Details, Draw, Mismatch
from actorflow._store.records import EFFECTS, Fact, Kind
from actorflow.workflow._carryover import Carryover
from actorflow.workflow._cursor import HANDLING, TIMER, Cursor
from actorflow.workflow._steps import Key, Step, Timer, arguments_fingerprint, digest_of

ADVICE = 'Restore the old code, or put the change behind `if workflow.patched("name"):`, and resume the run'
_OTHER_ARGUMENTS = "with other arguments"


class Asked(NamedTuple):
    """What a step asks for, in the terms by which it is compared with a recorded call."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    identity: str = ""
    on_resume: str | None = None
    parameter_names: Callable[[], Sequence[str]] = tuple
    fingerprint: bytes = b""  # If the caller has taken it already.

    @classmethod
    def of(cls, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked:
        return cls(plan.label, args, kwargs, plan.identity, plan.options.on_resume, plan.parameter_names)


class Objection(NamedTuple):
    """Why a call must not go on: it might repeat a step, or get another call's result."""

    call: Mismatch
    why: str

    @classmethod
    def to(cls, call: Mismatch, recorded: str, change: str) -> Objection:
        name = call.step
        return cls(
            call,
            f"{recorded}, but the code now asks for {name} {change}. Arguments must not depend on the time, on chance "
            f"or on the order of a set. {ADVICE}. Or resume it with keep={name!r} (--keep) to use the recorded result "
            f"all the same, or with rerun={name!r} (--rerun) to let the calls that differ run",
        )


class Matcher:
    def __init__(self, format: int | None, log: Sequence[Fact], carryover: Carryover | None) -> None:
        self._format, self._carryover = format, carryover
        self._recorded = {fact.key: fact for fact in log if fact.kind <= Kind.ERROR or fact.kind == Kind.BEGIN}
        self._repeats: dict[tuple[str, bytes], int] = {}
        self._last_number = carryover.last_number if carryover else 0
        self.draws: list[Draw] = []  # Those that the log does not have yet.

    def name_step(self, step: Step, key: Key, asked: Asked) -> Objection | None:
        """Give a step its fingerprint, key and details. Those of an earlier generation, if that made the same call."""
        name = asked.name
        step.fingerprint = asked.fingerprint or arguments_fingerprint(name, asked.args, asked.kwargs, self._format)
        step.key, step.identity, step.digest = key, asked.identity, digest_of(step.fingerprint, self._format)
        if name in EFFECTS:
            step.repeat = self._next_repeat(name, step.digest)
            if self._carryover:
                self._carryover.match_by_count(step, name)
        else:
            self._place(step, asked)
        if self._recorded and (fact := self._recorded.pop(key, None)) and (change := self._change(step, asked, fact)):
            recorded = f"its history has the step {name} at position {fact.position}"
            return Objection.to(Mismatch(name, step.details.place), recorded, change)
        return None

    def name_timer(self, timer: Timer, key: Key, cursor: Cursor) -> None:
        timer.key, timer.repeat, timer.is_kept = key, self._next_repeat(key[1], timer.fingerprint), False
        (timer.place, followed), timer.path = cursor.branch(TIMER), cursor.path
        if self._carryover:
            self._carryover.match_by_count(timer, key[1], followed)

    def _next_repeat(self, name: str, digest: bytes) -> int:
        repeat = self._repeats.get((name, digest), 0) + 1
        while self._carryover and (name, digest, repeat) in self._carryover.repeats:
            repeat += 1
        self._repeats[name, digest] = repeat
        return repeat

    def _place(self, step: Step, asked: Asked) -> None:
        cursor, own_digest = step.cursor, step.digest
        number, inserted = self._follow(self._carryover, step, asked) if self._carryover else (0, False)
        if not step.is_known:
            step.repeat = self._next_repeat(asked.name, step.digest)
        if not number:
            number = self._last_number = self._last_number + 1
        handling = step.handling or cursor.handling
        step.details = Details(
            number=number,
            place=cursor.place,
            task=cursor.path,
            step=step.identity,
            handling=handling,
            in_place=step.handling,
            in_graph=cursor.in_graph,
            on_resume=asked.on_resume or "",
            sagas=cursor.sagas,
            undoes=cursor.undoes,
            diverged=cursor.diverged,
            inserted=inserted,
            site=step.site if handling else 0,
            key="" if step.digest == own_digest else step.digest.hex(),
        )
        if not step.handling:
            cursor.move(number)

    def _follow(self, carryover: Carryover, step: Step, asked: Asked) -> tuple[int, bool]:
        """Find the call in the earlier generation. Gives its number there, and whether it is an inserted one."""
        cursor, change = step.cursor, functools.partial(self._change, step, asked)
        earlier = carryover.match(step, asked.name, cursor, change)
        if not earlier and (edited := carryover.edited_call(asked.name, cursor)):
            step.change = change(edited.fact) or ""
            earlier = None if cursor.has_inserted else edited
        if earlier and earlier.details.number and not earlier.details.in_place:
            cursor.follow(earlier.details.number)
        inserted = not earlier or earlier.details.inserted
        cursor.has_inserted |= inserted
        return earlier.details.number if earlier and step.is_known else 0, inserted

    def _change(self, step: Step, asked: Asked, fact: Fact) -> str | None:
        """How a call differs from a recorded one of its name, if it does."""
        if step.identity and (other := identity.difference(Details.load(fact.details).step, step.identity)):
            return f"as another function ({other})"
        if step.fingerprint == fact.fingerprint:
            return None
        if not self._format:
            return _OTHER_ARGUMENTS
        other = arguments.difference(fact.fingerprint, asked.args, asked.kwargs, asked.parameter_names())
        return other and f"{_OTHER_ARGUMENTS} ({other})"

    def object_to_running(self, step: Step) -> Objection | None:
        """For a step that is about to run: it may be one whose result was carried over."""
        if step.done() or not (self._carryover and step.key and (found := self._carryover.doubt(step, step.key[1]))):
            return None
        if found is not step.rival:
            change = step.change or _OTHER_ARGUMENTS
        elif identity.is_ambiguous(step.identity):
            change = "at another point, and several steps that cannot be told apart have that name; give each a name="
        else:
            change = "at another point, so that result may belong to a later turn of a loop"
        call = Mismatch(step.key[1], step.details.place)
        return Objection.to(call, f"it has an unused result of the step {call.step} from before", change)

    def draw(self, function: str, make: Callable[[], float], cursor: Cursor, handling: bool, position: int) -> float:
        """The value that an earlier generation drew at this place, or else a new one."""
        value, mark = make(), HANDLING * handling
        if self._carryover and (earlier := self._carryover.draw(cursor.followed + mark, function)) is not None:
            value, cursor.drew = earlier, cursor.drew or cursor.diverged
        elif self._carryover:
            cursor.drew = True
            while function != "now" and value in self._carryover.drawn:
                value = make()
        if self._format:  # The calls of format 1 have no places.
            self.draws.append(Draw(cursor.place + mark, function, value, position))
        return value

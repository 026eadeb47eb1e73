"""The rules of recovery: what a resumed or forked run keeps, what it does again, and what a person must say first.

There is no I/O here, and none of the run's code is needed.
"""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from actorflow._store import details
from actorflow._store.details import Details, Draw, Recovery
from actorflow._store.records import EFFECTS, PUBLISH, Fact, Kind
from actorflow._store.resuming import Past, Plan
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow._answers import ALL, Answers
from actorflow.workflow._carryover import KEEP, RERUN
from actorflow.workflow._cursor import HANDLING, TASK
from actorflow.workflow._past_calls import Aftermath, Entry, Failure, entries_of, failures_of
from actorflow.workflow._steps import new_repeat

_MOST_LISTED = 12


class Child(NamedTuple):
    id: str
    step: int | None  # Its index among its parent's steps.
    is_anew: bool  # It is named in `rerun`, so a new run takes its place.


class Planner:
    """Decides about one run. `on_resume` is what the present code says, by a step's identity or its `name=`."""

    def __init__(
        self, past: Past, answers: Answers, on_resume: Mapping[str, str], from_step: int | None = None
    ) -> None:
        self._past, self._answers, self._on_resume, self._is_fork = past, answers, on_resume, from_step is not None
        self._entries = entries_of(past)
        self._is_midway = past.row.status != "SUCCESSFUL" and any(
            e.succeeded and not e.is_reached for e in self._entries
        )
        self._moved = self._moved_places()
        self._for_all = KEEP if ALL in answers.keep else RERUN if ALL in answers.rerun else ""
        self._indexes = {fact.mark: index for index, fact in enumerate(past.steps)}
        self._changed = self._answers_to_block()
        self.again: set[Entry] = set()  # What is not kept.
        self._new_keys: set[Entry] = set()
        self.questions: list[str] = []
        retried = self._to_retry() if from_step is None else self._cut_from(from_step)
        self._failures = self._without_those_made_good(failures_of(past, self._entries, retried))
        self._aftermaths = _aftermaths(self._failures)
        self.again.update(failure.entry for failure in self._failures if failure.entry)
        self._decide()

    def names(self) -> set[str]:
        return {entry.fact.name for entry in self._entries if entry.is_call} | self._changed.keys()

    def children(self) -> list[Child]:
        """The children that will be called again."""
        calls = [entry for entry in self._entries if entry.is_call and entry.details.target]
        undecided = [entry for entry in calls if entry in self.again or entry.fact.kind == Kind.STOPPED]
        return [Child(e.details.target, self._indexes.get(e.fact.mark), e in self._new_keys) for e in undecided]

    def _moved_places(self) -> dict[str, str]:
        """Where a task stopped among calls that a resume inserted, what was to follow now follows the last of those."""
        calls = [entry.details for entry in self._entries if entry.is_call and entry.is_reached]
        following = {call.place: call for call in calls if not call.in_place}
        inserted, moved = {str(call.number) for call in calls if call.inserted}, {}
        for first in following.keys() - inserted if self._is_midway else ():
            last = first
            while (call := following.get(last)) and call.inserted:
                last = str(call.number)
            if not call:
                moved[first] = last
        return moved

    def _moved_place(self, place: str) -> str:
        moved = self._moved.get(place)
        return moved if moved is not None else re.sub(r"^\d+", lambda call: self._moved.get(call[0], call[0]), place)

    def _answers_to_block(self) -> dict[str, str]:
        """For a blocked run, an answer about the step that blocked it is about that step's changed calls alone."""
        past, answers = self._past, self._answers
        changed = dict(past.recovery.changed) if past.row.status == "BLOCKED" and not self._is_fork else {}
        for name in (ALL, past.mismatch.step) if past.mismatch.step else ():
            for answer, named in ((KEEP, answers.keep), (RERUN, answers.rerun)):
                changed |= {past.mismatch.step: answer} if name in named else {}
        return changed

    def _to_retry(self) -> list[Entry]:
        summary = self._past.summary
        chosen = {*summary.fatal, *summary.overlooked}
        if not self._past.row.format and summary.fatal:  # It did not note them: take those that came with the last.
            chosen.update(entry.fact.position for entry in self._entries if entry.fact.position > max(summary.fatal))
        failed = [e for e in self._entries if e.failed and self._indexes.get(e.fact.mark) not in self._answers.keep]
        if self._answers.retry_failed:
            return failed
        return [entry for entry in failed if entry.fact.position in chosen or self._said(entry) == RERUN]

    def _cut_from(self, from_step: int) -> list[Entry]:
        """Leave out of a fork all from that step on, and gives the failures among that."""
        steps = self._past.steps
        if from_step > len(steps):
            raise ValueError(
                f"from_step is {from_step}, but workflow {self._past.row.id!r} has recorded {len(steps)} steps"
            )
        cut = [entry for entry in self._entries if self._indexes.get(entry.fact.mark, -1) >= from_step]
        first = min((entry.fact.position for entry in cut if entry.is_reached), default=math.inf)
        for entry in self._entries:
            if not entry.fact.is_step and (
                entry.fact.position > first or (from_step < len(steps) and not entry.is_reached)
            ):
                cut.append(entry)
        self.again.update(entry for entry in cut if not (entry.succeeded and self._said(entry) == KEEP))
        self.again.update(entry for entry in self._entries if entry.fact.kind == Kind.BEGIN)
        self._new_keys.update(undone := self._undone())
        self.again.update(undone)
        return [e for e in self._entries if e.failed and (e in self.again or self._said(e) == RERUN)]

    def _undone(self) -> list[Entry]:
        """The steps, and undo steps, of each saga that was undone at the run's end or after the fork's step."""
        calls = [entry for entry in self._entries if entry.is_call and entry.is_reached]
        last = max((entry.called_at for entry in calls if not entry.details.handling), default=-1)
        undoing = [entry for entry in calls if entry.details.undoes]
        sagas = {entry.details.undoes for entry in undoing if entry in self.again or entry.called_at > last}
        return [entry for entry in calls if not sagas.isdisjoint([*entry.details.sagas, entry.details.undoes])]

    def _said(self, entry: Entry) -> str | None:
        """What the person said of this very call, or else of its step."""
        name = None if entry.fact.name in self._changed else entry.fact.name
        for word in (self._indexes.get(entry.fact.mark), name) if entry.is_call else ():
            if word in self._answers.named:
                return KEEP if word in self._answers.keep else RERUN
        return None

    def _declared(self, entry: Entry) -> str:
        return self._on_resume.get(entry.details.step or entry.fact.name) or entry.details.on_resume

    def _answer(self, entry: Entry) -> str:
        """For a call that came after the failure."""
        return self._said(entry) or self._for_all or (RERUN if entry in self.again else self._declared(entry))

    def _undid_nothing(self, entry: Entry) -> bool:
        return (self._said(entry) or self._for_all or self._declared(entry)) == KEEP

    def _without_those_made_good(self, failures: list[Failure]) -> list[Failure]:
        """A failure stands if the body itself tried again and that result is kept, or the step would succeed twice."""
        aftermaths, standing = _aftermaths(failures), set[Entry | None]()
        for entry in self._entries:
            if (made_good := aftermaths[entry.is_reached].made_good(entry)) and self._answer(entry) == KEEP:
                standing.update(failure.entry for failure in made_good)
        standing -= {entry for entry in standing if entry and self._indexes.get(entry.fact.mark) in self._answers.rerun}
        self.again -= standing
        return [failure for failure in failures if not failure.entry or failure.entry not in standing]

    def _decide(self) -> None:
        clean_ups, others = list[Entry](), list[Entry]()
        for entry in self._entries:
            aftermath = self._aftermaths[entry.is_reached]
            if aftermath.is_clean_up(entry) or self._may_be_old_clean_up(entry):
                clean_ups.append(entry)
            elif entry.succeeded and aftermath.is_after(entry) and not aftermath.is_unaffected(entry):
                others.append(entry)
        undecided = [entry for entry in clean_ups if not (self._undid_nothing(entry) or self._is_undone_too(entry))]
        # A name that is in question stands for the calls in question, and any other for all the calls of its step.
        in_question = set() if undecided else {entry.fact.name for entry in others}
        for entry in self._entries:
            by_index = self._indexes.get(entry.fact.mark) in self._answers.rerun
            if self._said(entry) == RERUN and (by_index or entry.fact.name not in in_question):
                self._rerun(entry)
        if undecided:
            self._decide_clean_ups(undecided, set(clean_ups))
        for entry in others:
            if self._answer(entry) == RERUN:
                self._rerun(entry)
            elif self._answer(entry) == KEEP and entry not in self._new_keys:
                self.again.discard(entry)  # A fork had left it out.
        if unanswered := [entry for entry in others if not self._answer(entry)]:
            self.questions.append(self._ask_about(unanswered))

    def _may_be_old_clean_up(self, entry: Entry) -> bool:
        """Format 1 did not note which calls were made by a handler. Of those that a fork leaves out, any may be."""
        is_left_out = self._is_fork and entry.succeeded and entry in self.again
        return is_left_out and not entry.details.number and self._aftermaths[entry.is_reached].is_after(entry)

    def _is_undone_too(self, entry: Entry) -> bool:
        """Whether it is the undo step of a saga whose own steps run again."""
        saga = entry.details.undoes
        return bool(saga) and any(saga in other.details.sagas and other.succeeded for other in self.again)

    def _rerun(self, entry: Entry) -> None:
        self.again.add(entry)
        self._new_keys.add(entry)

    def _decide_clean_ups(self, undecided: list[Entry], clean_ups: Collection[Entry]) -> None:
        last = max(entry.fact.origin if entry.is_reached else math.inf for entry in undecided)
        earlier = [e for e in self._entries if e.succeeded and e not in clean_ups and e.fact.position <= last]
        is_named = any(self._said(entry) == RERUN for entry in earlier)
        declared = [e for e in earlier if self._declared(e) == RERUN and self._said(e) != KEEP]
        for entry in declared:
            self._rerun(entry)
        kept = [entry for entry in earlier if entry not in self.again]
        open_ = [e for e in undecided if not (is_named or (self._answer(e) == RERUN and (declared or not kept)))]
        for entry in undecided:
            self._rerun(entry) if entry.succeeded else self.again.add(entry)
        if open_:
            self.questions.append(self._ask_about_clean_ups(open_, kept))

    def _ask_about_clean_ups(self, clean_ups: list[Entry], earlier: list[Entry]) -> str:
        is_sure = all(entry.details.handling for entry in clean_ups)  # Format 1 did not note it.
        when = "While it handled the error" if is_sure else "After the error, perhaps while handling it"
        text = f"{when}, it called {self._listed(clean_ups)}."
        if not earlier:
            return f"{text}\n{_choices(clean_ups)}"
        return (
            f"{text} That may have undone earlier steps: {self._listed(earlier)}.\n"
            f"  Name those that were undone, and they run again, as in {_option(RERUN, earlier[-1:])}\n"
            f"  If nothing was undone: {_option(KEEP, clean_ups)}"
        )

    def _ask_about(self, others: list[Entry]) -> str:
        lines = [f"After the error, it called {self._listed(others)}.", _choices(others)]
        if retries := [entry for entry in others if self._aftermaths[entry.is_reached].made_good(entry)]:
            names = ", ".join(dict.fromkeys(entry.fact.name for entry in retries))
            lines.append(
                f"  {names} failed and then succeeded with the same arguments. If that is kept, it is not retried."
            )
        first = self._aftermaths[True].first
        if earlier := [entry for entry in self._entries if entry.succeeded and 0 < entry.fact.position <= first]:
            lines.append(f"  If that undid earlier steps, name those in rerun too: {self._listed(earlier)}")
        return "\n".join(lines)

    def _listed(self, entries: Iterable[Entry]) -> str:
        """Steps by name, with how often each was called and, where that is short, their indexes."""
        indexes: dict[str, list[int | None]] = defaultdict(list)
        for entry in entries:
            indexes[entry.fact.name].append(self._indexes.get(entry.fact.mark))
        parts = []
        for name, found in list(indexes.items())[:_MOST_LISTED]:
            shown = ", ".join(str(index) for index in found if index is not None) if len(found) <= 5 else ""
            count = "1 call" if len(found) == 1 else f"{len(found):,} calls"
            parts.append(f"{name} ({count}{shown and f': step {shown}'})")
        return ", ".join(parts) + (f" and {len(indexes) - len(parts)} more" if len(indexes) > len(parts) else "")

    def plan(self) -> Plan:
        """What to carry over. Every question must have been answered."""
        past, first = self._past, self._aftermaths[True].first
        first_again = min((e.fact.position for e in self.again if e.is_reached and e.is_call), default=math.inf)
        # Publishes and emits are made anew from the failure on, or from the first step that has to run again.
        anew_from = min([first, *(entry.fact.position for entry in self._new_keys if entry.is_reached)])
        effects = [entry for entry in self._entries if entry.fact.name in EFFECTS]
        anew = {e for e in effects if self._is_fork or e.called_at >= anew_from or not e.is_reached}
        withdrawn = {entry.details.target for entry in anew if entry.fact.name == PUBLISH and entry.is_reached} - {""}
        anew.update({e.details.target: e for e in effects if e.details.target in withdrawn and e not in anew}.values())
        carried = [
            self._carried(entry, min(first, first_again))
            for entry in self._entries
            if entry.is_call or not (entry in self.again or entry in anew or entry.fact.kind == Kind.CANCEL)
        ]
        earlier = past.recovery if self._is_midway else Recovery()
        retried = {call.fact.name for failure in self._failures for call in failure.calls}
        draws = self._draws()
        recovery = Recovery(
            keep=sorted(word for word in self._answers.keep if isinstance(word, str)),
            rerun=sorted(word for word in self._answers.rerun if isinstance(word, str)),
            changed=self._changed,
            blocked_at=past.mismatch.place,
            retried=sorted({*retried, *earlier.retried}),
            draws=draws,
            draws_may_shift=earlier.draws_may_shift or self._may_shift(draws),
        )
        return Plan(carried, recovery, () if self._is_fork else sorted(withdrawn))

    def _carried(self, entry: Entry, first_change: float) -> Fact:
        fact, about = entry.fact, entry.details._replace(draws=())
        if not self._is_midway:
            about = about._replace(diverged=False, inserted=False)
        if not entry.is_reached:  # If the run succeeded without it, it is kept only for the very same call.
            about = about._replace(place=self._moved_place(about.place), early=about.early and self._is_midway)
        if entry in self.again:
            repeat = new_repeat(fact.repeat, self._past.row.generation + 1) if entry in self._new_keys else fact.repeat
            fact = fact._replace(kind=Kind.STOPPED, repeat=repeat)
        elif entry.is_reached:
            # The calls of format 1 have no places, so any of them might be taken for a new one.
            early = entry.called_at < first_change or not (self._past.row.format or fact.kind == Kind.TIMER)
            late = self._aftermaths[True].is_after(entry)
            early |= entry.is_call and not (late or about.task)  # The body's own task makes no new call before it.
            about = about._replace(early=early, late=late)
        return fact._replace(details=details.dump(about))

    def _draws(self) -> list[Draw]:
        """The values that `now()`, `random()` and `uuid4()` should give again."""
        reached = [Details.load(fact.details).draws for fact in self._past.facts if fact.position > 0]
        draws = [Draw._make(draw) for brought in reached for draw in brought]
        counts, values = Counter(draw[:2] for draw in draws), {draw.value for draw in draws if draw.function != "now"}
        needed = [e for e in self._entries if e.is_call and e.is_reached and e not in self.again]
        needed += [] if self._is_fork else [call for failure in self._failures for call in failure.calls]
        until = max((entry.fact.origin for entry in needed), default=-1)
        draws = [draw for draw in draws if draw.position <= until]
        for draw in map(Draw._make, self._past.recovery.draws):
            counts[draw[:2]] -= 1
            if counts[draw[:2]] < 0 and draw.value not in values:  # This generation did not get to it.
                draws.append(draw._replace(place=self._moved_place(draw.place), position=-1))
        return draws

    def _may_shift(self, draws: Sequence[Draw]) -> bool:
        """Whether a value that was drawn after the failure may now be drawn for something else, or not at all.

        It is safe only after a step that has succeeded since and, in a task that failed, not before that task next
        called the failed step. Until there, a retried call that succeeds may lead another way.
        """
        aftermath = self._aftermaths[True]
        places = {draw.place.partition(TASK)[0] for draw in draws if draw.position >= aftermath.first}
        is_handlers = any(draw.place.endswith(HANDLING) and draw.position >= aftermath.first for draw in draws)
        safe = {str(e.details.number) for e in self._entries if e.succeeded and aftermath.is_after(e)}
        if is_handlers or not places <= safe:
            return True
        following = {e.details.place: e for e in self._entries if e.is_call and not e.details.in_place}
        for call in (call for failure in self._failures for call in failure.calls if places):
            entry: Entry | None = call
            while entry and (entry is call or entry.fact.name != call.fact.name):
                if str(entry.details.number) in places:
                    return True
                entry = following.pop(str(entry.details.number), None)
        return False


def _aftermaths(failures: Sequence[Failure]) -> dict[bool, Aftermath]:
    return {reached: Aftermath([f for f in failures if f.is_reached == reached]) for reached in (True, False)}


def _option(answer: str, entries: Iterable[Entry]) -> str:
    names = list(dict.fromkeys(entry.fact.name for entry in entries))
    names = names if len(names) <= _MOST_LISTED else [ALL]
    return f"{answer}={names!r} ({' '.join(f'--{answer} {shlex.quote(name)}' for name in names)})"


def _choices(entries: Sequence[Entry]) -> str:
    return f"  To keep what was done: {_option(KEEP, entries)}\n  To do it again: {_option(RERUN, entries)}"


def refusal(workflow_id: str, questions: Sequence[str]) -> WorkflowConflictError:
    opening = "cannot go on until you say what holds of the steps that came after its failure. Nothing was changed."
    more = [f"And {len(questions) - _MOST_LISTED:,} more."] * (len(questions) > _MOST_LISTED)
    return WorkflowConflictError(workflow_id, "\n".join([opening, *questions[:_MOST_LISTED], *more]))

"""The wording of what a resume or fork asks. Each question gives the steps, their counts and the exact options."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from actorflow._store.records import EventKind
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow._replay.answers import ALL, KEEP, RERUN
from actorflow.workflow._replay.cursor import TASK
from actorflow.workflow._replay.past_calls import Entry
from actorflow.workflow._replay.recovery import Child, Decision

_MOST_LISTED, _MOST_INDEXES = 12, 20
_OUTCOMES = {EventKind.ERROR: " failed", EventKind.STOPPED: " was interrupted"}


def refusal(workflow_id: str, questions: Sequence[str]) -> WorkflowConflictError:
    """The error of a resume or fork that needs these questions answered."""
    opening = "cannot go on until you say what holds of the steps that came after its failure. Nothing was changed."
    more = [f"And {len(questions) - _MOST_LISTED:,} more."] if len(questions) > _MOST_LISTED else []
    return WorkflowConflictError(workflow_id, "\n".join([opening, *questions[:_MOST_LISTED], *more]))


def listed(decision: Decision, entries: Iterable[Entry]) -> str:
    """Steps by name, with how often each was called and, where that is short, their indexes."""
    calls: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        calls[entry.event.name].append(entry)
    parts = []
    for name, found in list(calls.items())[:_MOST_LISTED]:
        numbered = [(decision.index(entry), _OUTCOMES.get(entry.event.kind, "")) for entry in found[:6]]
        shown = ", ".join(f"{index}{outcome}" for index, outcome in numbered if index is not None)
        count = "1 call" if len(found) == 1 else f"{len(found):,} calls"
        parts.append(f"{name} ({count}: step {shown})" if shown and len(found) <= 5 else f"{name} ({count})")
    return ", ".join(parts) + (f" and {len(calls) - len(parts)} more" if len(calls) > len(parts) else "")


def _option(answer: str, words: Iterable[str | int | None]) -> str:
    """An answer as it is written in Python and on the command line."""
    given = [word for word in dict.fromkeys(words) if word is not None]
    if all(isinstance(word, int) for word in given):
        return f"{answer}={given} (--{answer} {','.join(map(str, given))})"
    given = given if len(given) <= _MOST_LISTED else [ALL]
    return f"{answer}={given!r} ({' '.join(f'--{answer} {shlex.quote(str(word))}' for word in given)})"


def _by_name(answer: str, entries: Iterable[Entry]) -> str:
    return _option(answer, (entry.event.name for entry in entries))


def _choices(entries: Sequence[Entry]) -> list[str]:
    return [f"  To keep what was done: {_by_name(KEEP, entries)}", f"  To do it again: {_by_name(RERUN, entries)}"]


def _retried(decision: Decision, after: Sequence[Entry], is_own: bool) -> list[str]:
    """Says what will be tried again, since the steps after a failure may have done the failed step's work."""
    last = max(entry.called_at for entry in after)
    failed = [f.entry for f in decision.failures if f.entry and f.entry.event.is_step and f.observed_at <= last]
    if not failed or decision.is_fork:
        return []
    line = f"  Either way it tries again {listed(decision, failed)}."
    if len(failed) <= _MOST_INDEXES and is_own:
        line += f" If that has been made up for, let the error stand: {_option(KEEP, map(decision.index, failed))}"
    return [line]


def _likely_undone(decision: Decision, clean_ups: Sequence[Entry], kept: Sequence[Entry]) -> list[Entry]:
    """For each handler, the last step that its own task had completed."""
    by_number, standing = {str(entry.details.number): entry for entry in decision.entries if entry.is_call}, set(kept)
    found: dict[Entry, None] = {}
    for clean_up in clean_ups:
        entry: Entry | None = clean_up
        while entry and entry not in standing:
            entry = by_number.pop(entry.details.place.partition(TASK)[0], None)
        if entry:
            found[entry] = None
    return list(found) or list(kept[-1:])


def about_clean_ups(decision: Decision, clean_ups: Sequence[Entry], relatives: Sequence[Decision], is_own: bool) -> str:
    """Ask what the calls of error handlers undid.

    `is_own` is false for a child, whose steps' indexes are not those that the person can give.
    """
    is_sure = all(entry.details.handling for entry in clean_ups)  # Format 1 did not note it.
    when = "While it handled the error" if is_sure else "After the error, perhaps while handling it"
    text = f"{when}, it called {listed(decision, clean_ups)}."
    kept = [entry for entry in decision.before_clean_ups if entry not in decision.again]
    elsewhere = [(other, entries) for other in relatives if (entries := other.kept_from_before())][:3]
    if not (kept or elsewhere):
        return "\n".join([text, *_choices(clean_ups), *_retried(decision, clean_ups, is_own)])
    earlier = [listed(decision, kept)] if kept else []
    earlier += [f"in {other.past.row.id!r}, {listed(other, entries)}" for other, entries in elsewhere]
    likely = _likely_undone(decision, clean_ups, kept)
    if not likely:
        _, of_first_relative = elsewhere[0]
        likely = of_first_relative[-1:]
    example = _by_name(RERUN, likely)
    likely_names = {entry.event.name for entry in likely}
    if sum(entry.event.name in likely_names for entry in kept) > len(likely):
        example = f"{_option(RERUN, map(decision.index, likely[:_MOST_INDEXES]))}. A name would rerun all its calls"
        if not is_own:
            example += f"; give indexes in a resume of {decision.past.row.id!r} itself"
    return "\n".join(
        [
            f"{text} That may have undone earlier steps: {'; '.join(earlier)}.",
            f"  Name those that were undone, and they run again, as in {example}",
            f"  If nothing was undone: {_by_name(KEEP, clean_ups)}",
            *_retried(decision, clean_ups, is_own),
        ]
    )


def about_others(decision: Decision, is_own: bool) -> str:
    """Ask whether to keep or rerun the other calls that came after the failure."""
    others = decision.unanswered
    is_after_error = all(decision.timelines[entry.is_reached].is_after(entry) for entry in others)
    when = "After the error" if is_after_error else "Between the step that is to run again and its error"
    lines = [f"{when}, it called {listed(decision, others)}.", *_choices(others)]
    if retries := [entry for entry in others if decision.timelines[entry.is_reached].failures_fixed_by(entry)]:
        names = ", ".join(dict.fromkeys(entry.event.name for entry in retries))
        lines.append(
            f"  {names} failed and then succeeded with the same arguments. If that is kept, it is not retried."
        )
    else:
        lines += _retried(decision, others, is_own)
    asked_about = set(others)
    if earlier := [entry for entry in decision.kept_from_before() if entry not in asked_about]:
        lines.append(f"  If that undid earlier steps, name those in rerun too: {listed(decision, earlier)}")
    return "\n".join(lines)


def doubt_refusal(workflow_id: str, decision: Decision) -> WorkflowConflictError:
    """The error for resuming many runs, when one would repeat a step that runs at most once."""
    where = "" if decision.past.row.id == workflow_id else f" in its child {decision.past.row.id!r}"
    return WorkflowConflictError(
        workflow_id,
        f"was not resumed: {listed(decision, decision.in_doubt())}{where} runs at most once, and may have had its "
        f"effect. If it has not, resume this one run: actorflow workflow resume {shlex.quote(workflow_id)}",
    )


def about_dropped_child(child: Child) -> str:
    return (
        f"Its child {child.id!r} has completed steps. A fork would start it afresh, and repeat those. "
        f"To allow that: {_by_name(RERUN, [child.entry])}"
    )


def about_fresh_child(child: Decision, names: Iterable[str]) -> str:
    return (
        f"A fork starts its child {child.past.row.id!r} afresh, so it cannot keep {', '.join(sorted(names))} there. "
        "To keep what the child has done, resume the run."
    )


def about_undone_child(parent: Decision, child: Child, is_own: bool) -> str:
    where, step = "" if is_own else f", in a resume of {parent.past.row.id!r}", [parent.index(child.entry)]
    return (
        f"Its child {child.id!r} has run its undo steps, so it cannot go on.\n"
        f"  To start a new one in its place{where}: {_option(RERUN, step)}\n"
        f"  To let its failure stand{where}: {_option(KEEP, step)}"
    )


def about_taken_id(child: Child) -> str:
    return (
        f"Its child {child.id!r} cannot run anew while that id is taken. Delete that run, or give the child another id."
    )


def about_own_keys(decision: Decision, entries: Sequence[Entry]) -> str:
    return (
        f"{listed(decision, entries)} cannot take effect again, since the body gives it a key= that has been used. "
        f"Give it another key in the code, and do not name it in rerun; or {_by_name(KEEP, entries)}"
    )

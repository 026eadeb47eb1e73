"""Planning a resume or fork for a run and the children that go on with it, from what the store has of them."""

from __future__ import annotations

import asyncio
import difflib

from actorflow._core.functions import resume_answers
from actorflow._store import resuming, runs
from actorflow._store.details import Recovery
from actorflow._store.records import ENDED, RunRow
from actorflow._store.resuming import Past, Plan
from actorflow._store.sql import Tx
from actorflow._store.store import Store
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow._answers import ALL, Answers
from actorflow.workflow._recovery import Child, Planner, refusal


def answers_for_children(recovery: Recovery) -> Answers:
    return Answers(False, frozenset(recovery.keep), frozenset(recovery.rerun), strict=False)


async def plan_resume(store: Store, row: RunRow, answers: Answers) -> Plan | None:
    """None if the run just goes on where it is. Raises `WorkflowConflictError` if a person must say more first."""
    past = await store.read(resuming.past, row)
    if past.summary.undone:
        raise WorkflowConflictError(
            row.id, "has run its undo steps, so it cannot go on; fork it, or start it under a new id"
        )
    # An answer that is for many runs, or stands in a script, must not make a blocked run begin anew each time.
    is_answered = (
        bool(answers.named) if answers.strict else past.mismatch.step and {ALL, past.mismatch.step} & answers.named
    )
    if row.status in ENDED or (row.status == "BLOCKED" and is_answered):
        return await _plan(store, past, answers, None)
    return None


async def plan_fork(store: Store, row: RunRow, answers: Answers, from_step: int) -> Plan:
    return await _plan(store, await store.read(resuming.past, row), answers, from_step)


async def _planner(past: Past, answers: Answers, from_step: int | None = None) -> Planner:
    return await asyncio.to_thread(Planner, past, answers, dict(resume_answers), from_step)


async def _plan(store: Store, past: Past, answers: Answers, from_step: int | None) -> Plan:
    planner = await _planner(past, answers, from_step)
    plan = await asyncio.to_thread(planner.plan)
    questions, names = list(planner.questions), planner.names()
    pending = [(past.row, planner)] if from_step is None else []  # A fork has children of its own.
    while pending:
        parent, of_parent = pending.pop()
        for child in of_parent.children():
            if (row := await store.read(_by_id, child.id)) is None:
                continue
            if child.is_anew and not child.id.startswith(f"{parent.id[:400]}/"):
                questions.append(f"Its child {child.id!r} cannot run anew while that id is taken. Delete that run.")
            if child.is_anew or row.status not in ("FAILED", "CANCELED"):
                continue
            if (of_child := await store.read(resuming.past, row)).summary.undone:
                questions.append(_ask_about_undone(child, parent, past.row))
            else:
                pending.append((row, await _planner(of_child, answers_for_children(plan.recovery))))
                questions += [f"In its child {child.id!r}: {question}" for question in pending[-1][1].questions]
                names |= pending[-1][1].names()
    if answers.strict:
        _require_known(past, answers, names)
    if questions:
        raise refusal(past.row.id, questions)
    return plan


def _by_id(tx: Tx, workflow_id: str) -> RunRow | None:
    return runs.by_id(tx, workflow_id)


def _ask_about_undone(child: Child, parent: RunRow, resumed: RunRow) -> str:
    where = "" if parent is resumed else f", in a resume of {parent.id!r}"
    return (
        f"Its child {child.id!r} has run its undo steps, so it cannot go on.\n"
        f"  To start a new one in its place{where}: rerun=[{child.step}] (--rerun {child.step})\n"
        f"  To let its failure stand{where}: keep=[{child.step}] (--keep {child.step})"
    )


def _require_known(past: Past, answers: Answers, names: set[str]) -> None:
    for word in answers.named - {ALL, *names, *(step.name for step in past.steps)}:
        if isinstance(word, str):
            close = difflib.get_close_matches(word, names, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(sorted(names)[:20]) or 'none'}"
            raise ValueError(f"workflow {past.row.id!r} has no step named {word!r}; {advice}")
        if word >= len(past.steps):
            raise ValueError(f"workflow {past.row.id!r} has no step {word}; it has recorded {len(past.steps)}")

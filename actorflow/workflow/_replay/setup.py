"""Setting a body up for its log, and replaying it with no effects."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from actorflow._api import functions
from actorflow._format.naming import PYTHON
from actorflow._store.details import Recovery
from actorflow._store.queries.history import Loaded
from actorflow._store.records import EFFECTS, Event, EventKind
from actorflow.exceptions import StoreError
from actorflow.workflow._graphs import entry_point
from actorflow.workflow._programs import Code
from actorflow.workflow._replay import patches
from actorflow.workflow._replay.body import Body
from actorflow.workflow._replay.carryover import Carryover
from actorflow.workflow._replay.matching import Matcher
from actorflow.workflow._stored import decode


def body_for(loaded: Loaded, code: Code, fresh: bool, on_fault: Callable[[], object]) -> tuple[Body, Any]:
    """A body, and the function to begin it with."""
    row, facts = loaded.row, loaded.facts
    if facts and facts[-1].position > sum(fact.position > 0 for fact in facts):
        raise StoreError("its history has a gap")
    body = Body(row, code.namespace, decode, on_fault)
    log = [fact for fact in facts if fact.position > 0]
    recovery = body.recovery = Recovery.load(loaded.recovery) if loaded.recovery else body.recovery
    is_first_owner = fresh or (bool(loaded.recovery) and row.epoch == recovery.epoch + 1)
    body.replaying = not is_first_owner
    body.patches = patches.Patches(facts, loaded.unreached, patch_count(code), is_first_owner)
    if len(facts) > len(log) or recovery.draws:
        body.carryover = Carryover(row, facts, recovery, functools.partial(_is_defined, code))
        anew = (fact for fact in log if fact.at >= (row.resumed_at or 0))
        body.patches.retracing = not any(map(is_news, anew))
    if not code.is_graph:
        body.check_arguments = code.definitions[0]._check
    if (code.python == "3.11") != (PYTHON == "3.11"):
        body.foreign_python = (
            f"it was recorded on Python {code.python}, where asyncio.wait_for behaves otherwise than on {PYTHON}; "
            f"finish it on {code.python}, or fork it"
        )
    given = body.decode(loaded.input)
    body.matcher = Matcher(row.format, log, body.carryover)
    if not code.is_graph:
        body.check_arguments(*given)
    return body, entry_point(code, given)


def _is_defined(code: Code, name: str) -> bool:
    """Whether the run's code, or this process, has a step of this name."""
    copies = (item for item in code.namespace.values() if isinstance(item, functions.RemoteFunction))
    return name in functions.step_names or name in map(functions.step_name, copies)


def patch_count(code: Code) -> int:
    return 0 if code.is_graph else code.definitions[0]._base._patch_count


def is_news(fact: Event) -> bool:
    """Whether recording it takes a run off the path of its earlier generation."""
    return fact.kind not in (EventKind.PATCH, EventKind.STOPPED) and fact.name not in EFFECTS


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

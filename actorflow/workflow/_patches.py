"""Deciding whether a run takes a patch: it does unless an owner whose code lacked the patch got that far."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from actorflow._store.history import Loaded
from actorflow._store.records import Kind

_LONGEST_NAME = 512


def names_in(function: Callable[..., Any]) -> Sequence[str]:
    """The patches that a workflow's code has: the texts in each function that it reaches and that says `patched`.

    One that is missed counts as unknown to this code, which after a crash can only keep a run on the old branch.
    """
    body = inspect.unwrap(function)
    names: set[str] = set()
    pending, seen = [getattr(body, "__func__", body)], set[int]()
    while pending:
        if not isinstance(reached := pending.pop(), FunctionType) or id(reached) in seen:
            continue
        seen.add(id(reached))
        for code in _codes(reached.__code__):
            used = list(_used(reached, code.co_names))
            if "patched" in code.co_names:
                names.update(item for item in (*code.co_consts, *used) if type(item) is str)
            pending += [item for item in used if isinstance(item, FunctionType) and _is_beside(item, body)]
    return sorted(name for name in names if len(name) <= _LONGEST_NAME)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _used(function: FunctionType, names: Sequence[str]) -> Iterator[object]:
    """The globals of these names, the same names within modules and classes among them, and its closure."""
    for name in names:
        yield (value := function.__globals__.get(name))
        if isinstance(value, ModuleType | type):
            yield from (vars(value).get(inner) for inner in names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not yet assigned.
            yield cell.cell_contents


def _is_beside(function: FunctionType, body: Any) -> bool:
    """Whether it may be the user's own, and not a library's."""
    package = (function.__module__ or "").partition(".")[0]
    if package == (body.__module__ or "").partition(".")[0]:
        return True
    is_library = package in sys.stdlib_module_names or "site-packages" in function.__code__.co_filename
    return package != "actorflow" and not is_library


def as_text(known_since: dict[str, int]) -> str | None:
    return json.dumps(known_since, sort_keys=True) if known_since else None


class Patches:
    """An owner records its answer before it starts any step of either branch. So where there is no answer, an
    earlier owner either lacked the patch or did nothing past it.
    """

    retracing = False  # The body is going over what an earlier generation did.

    def __init__(self, loaded: Loaded, names: Sequence[str], is_first_owner: bool) -> None:
        log = [fact for fact in loaded.facts if fact.position > 0]
        self._answers = {fact.name: bool(fact.occurrence) for fact in loaded.facts if fact.kind == Kind.PATCH}
        self.unrecorded: list[tuple[str, bool]] = []
        # An earlier owner may have acted on each position before the first, and did on each before the second.
        self._unreached = 0 if is_first_owner else len(log) + 1
        self._acted = max((fact.seen + 1 for fact in log if fact.kind != Kind.PATCH), default=0)
        stored = json.loads(loaded.patches) if loaded.patches else {}
        self.known_since = {name: stored.get(name, self._unreached) for name in names}

    def answer(self, name: str, position: int) -> bool:
        if name not in self._answers:
            since = max(self.known_since.get(name, self._unreached), self._acted)
            self._answers[name] = position >= since and not self.retracing
            self.unrecorded.append((name, self._answers[name]))
        return self._answers[name]

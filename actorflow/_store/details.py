"""What a run keeps, as JSON, so that a resume can decide about its steps without having its code."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

# Stands for a summary where the run was blocked by a failed undo step, and in format 1 wherever undo steps ran.
UNDONE = '"undone"'
RECEIVE = "receive"
_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_encode = json.JSONEncoder(separators=(",", ":"), default=dict).encode


def dump(record: Details | Summary | Mismatch | Recovery) -> str:
    """As JSON, without most fields that are empty."""
    if type(record) is Details and record[_USUAL:] == _PLAIN:  # Most steps. Only their identity needs escaping.
        number, place, task, step = record[:_USUAL]
        return f'{{"number":{number},"place":"{place}","task":"{task}","step":{_quoted(str(step))}}}'
    return _encode({name: value for name, value in zip(record._fields, record, strict=True) if value})


@functools.lru_cache(maxsize=256)
def _quoted(text: str) -> str:
    return _encode(text)


class Draw(NamedTuple):
    """A value that `workflow.now()`, `random()` or `uuid4()` gave. For `RECEIVE`, the time of the message's fact."""

    place: str
    function: str
    value: float
    position: int  # How many facts the body had been told.
    # After an error: checksums of the instruction that drew it, and of the code that this is in.
    site: int = 0
    code: int = 0


class Details(NamedTuple):
    """Where in its body a call was made. A fact of format 1 has none of this."""

    number: int = 0  # Of the call within its run, from 1. It keeps that through resumes.
    place: str = ""  # The number of the call that its task made before; for a task's first, where that task began.
    task: str = ""  # The way from the body's own task to the caller, as /ORDINAL@POSITION for each task on it.
    step: str = ""  # The identity of its function.
    handling: bool = False  # An error was being handled,
    in_place: bool = False  # by its own task, so that it left that task's place as it was.
    in_graph: bool = False
    on_resume: str = ""
    sagas: Sequence[int] = ()  # Those whose blocks it was in.
    undoes: int = 0  # The saga of which it is an undo step.
    # Until a resumed run has got to all that was carried over:
    diverged: bool = False  # The resume ran it,
    inserted: bool = False  # and no earlier generation had made it.
    lost: bool = False  # See `Cursor.lost`.
    site: int = 0  # While `handling`: a checksum of the lines of code that led to it.
    target: str = ""  # The id of a child, or the key of a published value.
    own_key: bool = False  # The body chose its durable call's `key`, or its child's `workflow_id`.
    in_doubt: bool = False  # It runs at most once, and failed in a way that leaves its effect unknown.
    key: str = ""  # In hex, the digest in its step key, if that is not the start of its fingerprint.
    draws: Sequence[Any] = ()  # All that the body drew since the fact before. Any kind of fact may bring them.
    # Of a fact that is carried over:
    early: bool = False  # Unchanged code asks for it again before it makes any new call.
    late: bool = False  # It was called after the failure.
    is_rerun: bool = False  # It had succeeded, and a person said to run it again.
    unfinished: bool = False  # It is a child that gave no result, but has results, step keys or messages of its own.

    @classmethod
    def plain(cls, number: int, place: str, task: str, step: str) -> Details:
        """The same as the constructor, which is slow to fill in this many defaults for every step."""
        return tuple.__new__(cls, (number, place, task, step, *_PLAIN))

    @classmethod
    def load(cls, text: str | None) -> Details:
        return cls(**json.loads(text or "{}"))


_USUAL = Details._fields.index("handling")
_PLAIN = Details()[_USUAL:]


class Summary(NamedTuple):
    """What a body that has ended knew of its errors. Each is given by the position of its fact."""

    fatal: Sequence[int] = ()  # Those in the exception that ended it.
    overlooked: Sequence[int] = ()  # Those that it never looked at.
    heard: Sequence[Sequence[int]] = ()  # Each that it learned of later than it was told, and when; 0 for never.
    raised: int = 0  # One more than the position at which an error of the body's own began, if that ended it.
    before: Sequence[int] = ()  # The numbers of the calls that it made at such a position, but before the error.
    undone: bool = False

    @classmethod
    def load(cls, text: str | None) -> Summary:
        stored = json.loads(text or "{}")
        return cls(undone=True) if text == UNDONE else cls(stored) if isinstance(stored, list) else cls(**stored)


class Mismatch(NamedTuple):
    """The call that blocked a run, mostly because it might have repeated a recorded one."""

    step: str = ""
    place: str = ""
    arguments: Sequence[int] = ()  # Which of them differ.
    unloadable: str = ""  # In place of those: the step whose recorded outcome cannot be loaded.

    @classmethod
    def load(cls, text: str | None) -> Mismatch:
        return cls(**json.loads(text or "{}"))


class Recovery(NamedTuple):
    """What a resumed or forked run is to do beyond using the facts that were carried over."""

    epoch: int = 0  # The run's when it was resumed.
    keep: Sequence[str] = ()  # What the person answered, which holds for the run's children too.
    rerun: Sequence[str] = ()
    undo_answered: bool = False
    changed: Mapping[str, str] = _NOTHING  # By step: "keep" or "rerun", for its calls that now have other arguments.
    may_differ: Mapping[str, Sequence[int]] = _NOTHING  # By step: the arguments that the person was shown to differ.
    new_calls: Sequence[Sequence[str]] = ()  # The step and place of each call that a person said is new.
    blocked_at: str = ""  # The place of the call that had blocked it.
    retried: Sequence[str] = ()  # The names of the steps that are tried again.
    draws: Sequence[Any] = ()
    draws_may_shift: bool = False  # A value that was drawn after the failure might now go to another call.

    @classmethod
    def load(cls, text: str | None) -> Recovery:
        return cls(**json.loads(text or "{}"))

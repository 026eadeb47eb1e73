"""Comparing a call's arguments with a fingerprint of format 1.

That fingerprint also hashed what says nothing of a value, such as a field that holds its default, and did not note
what it had hashed. So arguments that give another one are hashed again in other forms, all of which are equal.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from actorflow._format import fingerprint_v1, gained, layouts
from actorflow._format.fields import Field, private_fields_of
from actorflow._format.fingerprint_v1 import Row

# One way in which a value may have differed then: a class and a field that it lacked, or a label and a detail.
_Guess = tuple[Any, Any]
_MOST_FORMS = 256
_PRIVATE = "__pydantic_private__"


class _ObjectRow(NamedTuple):
    """The row that `fingerprint_v1` makes of what pickle would store of an object."""

    label: str
    make: object
    arguments: Any
    state: Any
    contents: object


def fingerprint(value: object) -> bytes:
    """What the release that wrote format 1 would give for this value, had it made or loaded the value itself."""
    return fingerprint_v1.fingerprint(value, _Form(()).revise)


def matches(recorded: bytes, take: Callable[[Callable[[object], bytes]], bytes]) -> bool:
    """Whether equal arguments gave the recorded fingerprint. `take` makes one, given a function that hashes."""

    def is_recorded(form: _Form) -> bool:
        with suppress(Exception):  # Format 1 cannot have recorded what it cannot hash.
            return take(lambda value: fingerprint_v1.fingerprint(value, form.revise)) == recorded
        return False

    if is_recorded(likeliest := _Form((), lists_guesses=True)):
        return True
    return any(map(is_recorded, map(_Form, itertools.islice(_sets_of(list(likeliest.possible)), _MOST_FORMS))))


def _sets_of(guesses: list[_Guess]) -> Iterator[Collection[_Guess]]:
    """The combinations of guesses to try, likeliest first: fields are mostly added at the end, and few at a time."""
    groups = defaultdict(list)
    for guess in guesses:
        groups[guess[0]].append(guess)
    for group in groups.values():
        yield from (group[-count:] for count in range(1, len(group) + 1))
    for count in range(1, len(guesses) + 1):
        yield from itertools.combinations(guesses[::-1], count)


class _Form:
    """One form in which format 1 may have hashed the arguments: the likeliest, changed by the given guesses.

    While it revises rows, it collects in `possible` the other guesses that would have made a difference.
    """

    def __init__(self, guesses: Collection[_Guess], lists_guesses: bool = False) -> None:
        self._guesses, self._lists_guesses = guesses, lists_guesses
        self.possible: dict[_Guess, None] = {}

    def _is_guessed(self, *guess: Any) -> bool:
        self.possible[guess] = None
        return guess in self._guesses

    def revise(self, value: Any, row: Row) -> Row:
        """The row to hash for an object."""
        if row[0] != "object":
            return row
        return tuple(self._revise_object(value, _ObjectRow._make(row)))  # marshal takes no subclass of tuple.

    def _revise_object(self, value: Any, row: _ObjectRow) -> _ObjectRow:
        cls: Any = type(value)
        if isinstance(value, BaseException):
            return row if row.state else row._replace(state=self._empty_state(cls))
        if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            # An array with gaps in memory is pickled another way, and has none once it is loaded.
            if self._is_guessed("had gaps", (value.shape, value.dtype.str)):
                make, arguments, state = value.__reduce__()
                return _ObjectRow("object", make.__qualname__, arguments, state, None)
            return row
        return self._as_record(value, row) if self._lists_guesses or self._guesses or gained.fields(value) else row

    def _as_record(self, value: Any, row: _ObjectRow) -> _ObjectRow:
        """Leave out of a row the fields that its class may have gained since."""
        cls: Any = type(value)
        if names := self._lacked(cls, value):
            row = _without(names, value, row)
        if (private := getattr(cls, "__private_attributes__", None)) and layouts.named_fields(cls) is not None:
            # A model has None for them if its class has none, and an empty dict if none of them has a value.
            had_none = _PRIVATE in gained.fields(value) or names >= private.keys()
            empty: object = None if had_none != self._is_guessed("had private attributes", cls) else {}
            return row._replace(state=row.state | {_PRIVATE: row.state[_PRIVATE] or empty})
        return row

    def _empty_state(self, cls: type[BaseException]) -> dict[str, Any] | None:
        """The state that format 1 saw of an error with no attributes: `{}` once `__dict__` had been read, else None."""
        has_own_reduce = any(isinstance(hook, FunctionType) for hook in (cls.__reduce__, cls.__reduce_ex__))
        was_read = isinstance(cls.__init__, FunctionType) and not has_own_reduce
        return {} if was_read != self._is_guessed("was read", cls) else None

    def _lacked(self, cls: Any, value: object) -> set[str]:
        """The fields to leave out. Each holds its default, which a value that lacks it is loaded with."""
        given = gained.fields(value)
        if given and self._is_guessed("were set", cls):
            given = ()
        return {
            field.name
            for field in _with_defaults(cls)
            if (self._lists_guesses or field.name in given or (cls, field.name) in self._guesses)
            and _holds_default(value, field)
            and (field.name in given or self._is_guessed(cls, field.name))
        }


@functools.lru_cache(maxsize=1024)
def _with_defaults(cls: type) -> list[Field]:
    fields = layouts.named_fields(cls)
    return [] if fields is None else [field for field in (*fields, *private_fields_of(cls)) if field.has_default]


def _holds_default(instance: object, field: Field) -> bool:
    value, default = getattr(instance, field.name, field), field.default()
    if type(value) is not type(default) or (type(value) in (list, dict, tuple) and len(value) != len(default)):
        return False
    try:
        return value is default or fingerprint_v1.fingerprint(value) == fingerprint_v1.fingerprint(default)
    except Exception:  # No value that can be an argument equals this default.
        return False


def _without(names: set[str], value: Any, row: _ObjectRow) -> _ObjectRow:
    """The row that the value would have if its class lacked these fields."""
    arguments, state = row.arguments, row.state
    if isinstance(value, tuple):
        arguments = arguments[: 1 + _kept_by_position(type(value), names)]
    elif isinstance(state, list):
        state = state[: _kept_by_position(type(value), names)]
    elif isinstance(state, tuple):  # Its `__dict__`, and its slots.
        state = tuple(_others(names, part) for part in state)
    elif state and "__pydantic_fields_set__" in state:
        state = state | {
            "__dict__": _others(names, state["__dict__"]) or {},
            "__pydantic_fields_set__": state["__pydantic_fields_set__"] - names,
            _PRIVATE: _others(names, state[_PRIVATE]),
        }
    else:
        state = _others(names, state)
    return row._replace(arguments=arguments, state=state)


def _others(names: set[str], attributes: dict[str, Any] | None) -> dict[str, Any] | None:
    return {name: item for name, item in (attributes or {}).items() if name not in names} or None


def _kept_by_position(cls: type, names: set[str]) -> int:
    """How many fields stay. All do, unless those before have no defaults: a new one could be any that has."""
    fields = layouts.named_fields(cls) or ()
    kept = [field for field in fields if field.name not in names]
    is_clear = kept == list(fields[: len(kept)]) and not any(field.has_default for field in kept)
    return len(kept if is_clear else fields)

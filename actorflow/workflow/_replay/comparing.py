"""Comparing what a step asks for with a recorded call, in the format of its run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorflow._format import arguments
from actorflow._model.specs import CallSpec
from actorflow._store.details import Mismatch
from actorflow.exceptions import SerializationError

OTHER_ARGUMENTS = "with other arguments"
ADVICE = 'Restore the old code, or put the change behind `if workflow.patched("name"):`, and resume the run'


class Objection(NamedTuple):
    """Why a call must block its run: it might repeat a step, or get another call's result."""

    call: Mismatch
    why: str


class Asked(NamedTuple):
    """What a step asks for, in the terms by which it is compared with a recorded call."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    identity: str = ""
    on_resume: str | None = None
    parameter_names: Callable[[], Sequence[str]] = tuple
    fingerprint: bytes = b""  # If the caller has taken it already.
    own_name: str = ""  # Its function's, whatever `name=` says.
    is_child: bool = False
    child_id: str | None = None  # The `workflow_id` that a child was given.

    @classmethod
    def of(cls, spec: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked:
        of_spec = spec.identity, spec.options.on_resume, spec.parameter_names
        return tuple.__new__(cls, (spec.label, args, kwargs, *of_spec, b"", spec.name, False, None))  # Twice as fast.


def arguments_fingerprint(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], format: int | None) -> bytes:
    """The fingerprint of a call's arguments in its run's `format`, which is None for format 1."""
    try:
        if format:
            return arguments.fingerprint_arguments(args, kwargs)
        from actorflow._format import arguments_v1

        return arguments_v1.fingerprint([args, kwargs] if kwargs else args)
    except Exception as error:
        raise SerializationError(f"the arguments of {name} cannot be compared with a later call's: {error}") from None


def digest_of(fingerprint: bytes, format: int | None) -> bytes:
    """The part of a fingerprint that safe edits leave as it is."""
    return fingerprint[:16] if format else fingerprint


def change_of_arguments(recorded: bytes, asked: Asked, format: int | None) -> str | None:
    """How the arguments differ from those of another fingerprint. None if they are equal all the same."""
    if not format:
        from actorflow._format import arguments_v1

        take = functools.partial(_in_format_1, asked)
        # A fingerprint that the caller took may be of more than the arguments.
        is_whole = not asked.fingerprint or asked.fingerprint == take(arguments_v1.fingerprint)
        return None if is_whole and arguments_v1.matches(recorded, take) else OTHER_ARGUMENTS
    other = arguments.difference(recorded, asked.args, asked.kwargs, asked.parameter_names())
    return other and f"{OTHER_ARGUMENTS} ({other})"


def start_in_format_1(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What format 1 hashed of the start of a workflow."""
    return (name, *args, kwargs) if kwargs else (name, *args)


def _in_format_1(asked: Asked, hash_of: Callable[[object], bytes]) -> bytes:
    """The fingerprint that format 1 took of a call, given the function that hashes."""
    if asked.is_child:
        start = start_in_format_1(asked.name.removesuffix(".start"), asked.args, asked.kwargs)
        return hash_of((asked.child_id, hash_of(start)))
    return hash_of([asked.args, asked.kwargs] if asked.kwargs else asked.args)

"""Comparing what a step asks for with a recorded call, in the format of its run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorflow._core.calls import Plan
from actorflow._format import arguments, fingerprint_v1
from actorflow.exceptions import SerializationError

OTHER_ARGUMENTS = "with other arguments"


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

    @classmethod
    def of(cls, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked:
        of_plan = plan.identity, plan.options.on_resume, plan.parameter_names
        return tuple.__new__(cls, (plan.label, args, kwargs, *of_plan, b"", plan.name, False))  # Twice as fast.


def arguments_fingerprint(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], format: int | None) -> bytes:
    """`format` is the run's, and None for one that format 1 stored."""
    try:
        if format:
            return arguments.fingerprint_arguments(args, kwargs)
        return fingerprint_v1.fingerprint([args, kwargs] if kwargs else args)
    except Exception as error:
        raise SerializationError(f"the arguments of {name} cannot be compared with a later call's: {error}") from None


def digest_of(fingerprint: bytes, format: int | None) -> bytes:
    """The part of a fingerprint that safe edits leave as it is."""
    return fingerprint[:16] if format else fingerprint


def change_of_arguments(recorded: bytes, asked: Asked, format: int | None) -> str | None:
    """How the arguments differ from those of another fingerprint. None if they are equal all the same."""
    if not format:
        return OTHER_ARGUMENTS
    other = arguments.difference(recorded, asked.args, asked.kwargs, asked.parameter_names())
    return other and f"{OTHER_ARGUMENTS} ({other})"

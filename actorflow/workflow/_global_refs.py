"""The refs among the globals that a workflow's code uses. A stored copy of that code needs their values."""

from __future__ import annotations

import asyncio
import inspect
import logging
from contextlib import suppress
from typing import Any

from actorflow._format.naming import Definition
from actorflow._format.values import Snapshot
from actorflow._model.call_state import Call
from actorflow._model.identity import innermost
from actorflow._model.objects import ObjectRef
from actorflow.exceptions import SerializationError
from actorflow.workflow._sources import Source
from actorflow.workflow._stored import unready, value_behind

QUIET_WAIT = 2.0  # A longer wait for a value is logged.
log = logging.getLogger("actorflow")


async def await_values(source: Source) -> None:
    """Wait for the calls under way. A delayed call may be days off, so it raises `SerializationError` instead."""
    for root in source.refs:
        for ref in unready([root]):
            if isinstance(ref._state, Call) and ref._state.is_delayed:
                raise _cannot_send(source, root, "it holds the ref of a delayed call that has not been made yet")
            with suppress(TimeoutError):
                await asyncio.wait_for(ref._done(), QUIET_WAIT)
            if ref._outcome is None:
                name, holder = source.definitions[0].__name__, _holder(source, root)
                log.warning("%s will start once the ref in %s has its value, which goes with the code", name, holder)
                await ref._done()


def stored_values(source: Source, must_travel: bool) -> dict[int, bytes] | None:
    """The values by the ids of their refs. None if one cannot be had, and the code can do without a copy."""
    values = {}
    for ref in source.refs:
        try:
            values[ref._identify()] = value_behind(ref, "it")
        except Exception as error:
            if not must_travel:
                return None
            is_ours = isinstance(error, SerializationError)
            why = str(error) if is_ours else f"it holds a ref whose call ended with {error!r}"
            raise _cannot_send(source, ref, why) from None if is_ours else error
    return values


def _cannot_send(source: Source, ref: ObjectRef[Any], why: str) -> SerializationError:
    return SerializationError(
        f"the workflow cannot be sent to the manager, since its code uses {_holder(source, ref)}: {why}. Move that "
        "into a module of its own, or run the workflow in this process with af.init(detach=False)"
    )


def _holder(source: Source, ref: ObjectRef[Any]) -> str:
    """Name the variable that holds a ref: one with data if there is any, and else the class or function around it."""
    variables: dict[str, object] = {}
    for definition in source.definitions:
        if inspect.isfunction(function := innermost(definition.__wrapped__)):
            variables |= function.__globals__
            with suppress(ValueError):  # An empty cell.
                variables |= inspect.getclosurevars(function).nonlocals
    used = [name for name in variables if name.encode() in (source.copy or b"")]
    used.sort(key=lambda name: _distance(variables[name]))
    name = next((name for name in used if _holds(variables[name], ref)), None)
    return f"the global {name}" if name else "a global"


def _distance(value: object) -> int:
    """How likely it is that a value only refers to the holder of a ref."""
    inner = value.__wrapped__ if isinstance(value, Definition) else value
    return 2 if inspect.isroutine(inner) else int(inspect.isclass(inner))


def _holds(value: object, ref: ObjectRef[Any]) -> bool:
    with suppress(Exception):  # What cannot be pickled is not in the copy.
        return ref in Snapshot(value).shared
    return False

"""From a name and JSON arguments to a workflow of this process and the values that it takes."""

from __future__ import annotations

import inspect
import json
import types
import typing
import weakref
from contextlib import suppress
from typing import Any

import pydantic
from aiohttp import web

from actorflow.web._guard import explain
from actorflow.workflow import _programs
from actorflow.workflow._definition import Workflow

Adapters = dict[str, pydantic.TypeAdapter[Any]]
_known: weakref.WeakKeyDictionary[Workflow[..., Any], tuple[inspect.Signature, Adapters]] = weakref.WeakKeyDictionary()


def registered() -> dict[str, Workflow[..., Any]]:
    """By name, or as MODULE:NAME where several have one name."""
    by_name: dict[str, list[Workflow[..., Any]]] = {}
    for workflow in list(_programs.defined.values()):
        if not workflow.__module__.startswith("actorflow."):  # Such as Tune's, which trust their arguments.
            by_name.setdefault(workflow.name, []).append(workflow)
    return {
        name if len(same) == 1 else f"{workflow.__module__}:{workflow.__qualname__}": workflow
        for name, same in by_name.items()
        for workflow in same
    }


def named(name: str) -> Workflow[..., Any]:
    if name not in (known := registered()):
        have = f"it has {', '.join(sorted(known)[:50])}" if known else "start the dashboard with `--app MODULE`"
        raise web.HTTPNotFound(text=f"this process has no workflow named {name!r}; {have}")
    return known[name]


def _adapters(workflow: Workflow[..., Any]) -> tuple[inspect.Signature, Adapters]:
    if workflow not in _known:
        signature, adapters = inspect.signature(workflow.__wrapped__, follow_wrapped=False), Adapters()
        scope = inspect.unwrap(workflow.__wrapped__).__globals__
        for name, parameter in signature.parameters.items():
            holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
            # An annotation that exists only for type checkers, or that pydantic cannot build, leaves its value as sent.
            with suppress(NameError, pydantic.PydanticUserError):
                kind = typing.get_type_hints(holder, scope, include_extras=True)[name]
                if parameter.kind == parameter.VAR_POSITIONAL:
                    kind = types.GenericAlias(tuple, (kind, ...))
                elif parameter.kind == parameter.VAR_KEYWORD:
                    kind = types.GenericAlias(dict, (str, kind))
                if parameter.annotation is not parameter.empty:
                    adapters[name] = pydantic.TypeAdapter(kind)
        _known[workflow] = signature, adapters
    return _known[workflow]


def arguments(workflow: Workflow[..., Any], args: list[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """JSON values as the types that the parameters are annotated with, such as dataclasses, models and dates."""
    signature, adapters = _adapters(workflow)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{workflow.name}(): {error}") from None
    for name, value in bound.arguments.items():
        if name in adapters:
            try:
                bound.arguments[name] = adapters[name].validate_json(json.dumps(value))
            except pydantic.ValidationError as error:
                raise ValueError(f"{workflow.name}(): {explain(error, name)}") from None
    return bound

"""The request to start a run, and whether it is the same as an earlier one under its id."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from actorflow._format import arguments_v1
from actorflow._format.arguments import difference
from actorflow._model import identity, observing, runtime
from actorflow._model.objects import Payload, pack
from actorflow._store.records import APP_ROUTE, FINGERPRINTS, NewRun, RunRow, metadata_text
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow import _programs
from actorflow.workflow._replay.body import Body
from actorflow.workflow._replay.comparing import arguments_fingerprint, start_in_format_1
from actorflow.workflow._stored import decode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _AsGiven(tuple[Any, ...]):
    """The caller's own arguments, which do not travel with a request: another process gets an empty tuple."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Request(NamedTuple):
    """All that it takes to start a run."""

    name: str
    source: _programs.Source
    input: Payload
    fingerprint: bytes  # Empty while there are refs in its arguments.
    options: dict[str, Any]
    as_given: tuple[Any, ...] = ()

    @property
    def definition(self) -> str:
        """The identities of its workflow, or of its graph's functions, a line each."""
        return "\n".join(getattr(item, "_identity", "") for item in self.source.definitions)

    def arguments(self, stored: bytes) -> Arguments:
        """What its fingerprint is taken of, from its input as it is stored."""
        definitions: Any = self.source.definitions
        if self.source.is_graph:
            return (graph_outline(definitions, decode(stored)),), {}
        return definitions[0]._by_name(*decode(stored))  # type: ignore[no-any-return]


def target_name(target: Any) -> str:
    return str(getattr(target, "name", None) or getattr(target, "__name__", None) or target._name)


def graph_outline(definitions: Sequence[Any], stored: Sequence[Any]) -> tuple[Any, ...]:
    """Each node of a stored graph by its name and arguments, without the options, which may be edited."""
    return tuple(
        (target_name(definitions[target.place] if isinstance(target, StoredTarget) else target), args, kwargs)
        for target, args, kwargs in stored
    )


class StoredTarget(NamedTuple):
    """A definition in a stored graph: its place in the run's code, and the options that this node adds."""

    place: int
    given: dict[str, Any]


def first_fingerprint(name: str, is_graph: bool, arguments: Arguments) -> bytes:
    """That of a start, as format 1 took it."""
    return arguments_fingerprint(name, _first_hashed(name, is_graph, arguments), {}, None)


def _first_hashed(name: str, is_graph: bool, arguments: Arguments) -> tuple[Any, ...]:
    return arguments[0][0] if is_graph else start_in_format_1(name, *arguments)


def _is_first_start(request: Request, run: NewRun, recorded: bytes) -> bool:
    """Whether format 1 recorded this start. It hashed the caller's own values, and a copy may pickle otherwise."""

    def matches(arguments: Arguments) -> bool:
        hashed = _first_hashed(run.name, request.source.is_graph, arguments)
        return arguments_v1.matches(recorded, lambda hash_of: hash_of(hashed))

    if request.as_given:
        args, kwargs = request.as_given
        is_unchanged = arguments_fingerprint(run.name, args, kwargs, FINGERPRINTS) == request.fingerprint
        if is_unchanged and matches((args, kwargs)):
            return True
    return matches(request.arguments(run.input))


def require_same(request: Request, run: NewRun, existing: RunRow) -> None:
    """Refuse a start whose id belongs to a run of another workflow or with other arguments."""
    if other := _other_workflow(request, run, existing):
        why = f"another workflow, {other}"
    elif existing.fingerprint == run.fingerprint:
        return
    elif existing.definition is None:
        if _is_first_start(request, run, existing.fingerprint):
            return
        why = "other arguments"
    elif change := difference(existing.fingerprint, *request.arguments(run.input), parameter_names(request.source)):
        why = "other arguments" if request.source.is_graph else f"other arguments ({change})"
    else:
        return
    raise WorkflowConflictError(run.id, f"was already started with {why}; choose another id, or delete that run")


def _other_workflow(request: Request, run: NewRun, existing: RunRow) -> str | None:
    if existing.name != run.name:
        return existing.name
    if existing.definition is None:  # Format 1 noted only where an application's workflow is.
        routes = {existing.route, run.route}
        is_other = len(routes) > 1 and all(route in _programs.defined for route in routes)
        return existing.route.removeprefix(APP_ROUTE) if is_other else None
    for old, new in zip(existing.definition.split("\n"), request.definition.split("\n"), strict=False):
        # What a graph's functions are bound to may be edited, and their nodes then run again.
        if (change := identity.difference(old, new)) and not (
            request.source.is_graph and identity.is_same_function(old, new)
        ):
            return f"{existing.name} ({change})"
    return None


def parameter_names(source: _programs.Source) -> Sequence[str]:
    return () if source.is_graph else list(inspect.signature(source.definitions[0].__wrapped__).parameters)


def travels() -> bool:
    """Whether runs started here go to another process, which has only a copy of their code."""
    settings = getattr(runtime.current(), "settings", None)
    return settings is None or settings.kind.uses_manager


def request_of(
    name: str, source: _programs.Source, given: Any, arguments: Arguments, options: dict[str, Any]
) -> Request:
    if not options.get("queue") and (stray := [key for key in ("key", "priority") if options.get(key)]):
        raise ValueError(f"{stray[0]} orders the runs of a queue, so it needs queue= as well")
    if observing.is_tracing and (trace := observing.current_trace()):  # Stored, so that it outlives this process.
        options = options | {"metadata": metadata_text(trace | json.loads(options.get("metadata") or "{}"))}
    payload = pack(given, f"an argument of {name}")
    within = runtime.scope.get()
    is_whole = not (getattr(payload, "refs", None) or (isinstance(within, Body) and within.unfinished))
    check = arguments_fingerprint(name, *arguments, FINGERPRINTS) if is_whole else b""
    return Request(name, source, payload, check, options, _AsGiven(arguments) if check else ())

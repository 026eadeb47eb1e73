"""How a run names its code: by address, with a by-value copy of whatever came from a script or notebook."""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from actorflow._api import functions
from actorflow._format import stored
from actorflow._format.naming import INTERACTIVE, PYTHON, Definition, find_here, is_script, require_python
from actorflow._format.values import Namespace, Snapshot, explain, load_snapshot
from actorflow._manager.contexts import Context
from actorflow._model import objects
from actorflow._model.closures import Closure, differences
from actorflow._model.identity import innermost
from actorflow._model.settings import Settings
from actorflow._store.records import APP_ROUTE, Program
from actorflow.exceptions import SerializationError
from actorflow.workflow import _global_refs
from actorflow.workflow._stored import as_payload, decode

# The workflows that this process defines, by the home of their runs.
defined: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# Those with no name that a function made, or that are of a method or a partial, oldest first.
_made: dict[str, weakref.WeakKeyDictionary[Any, _Making]] = {}
_NAME_THEM = "give each its own name with @workflow.define(name=...)"


@dataclasses.dataclass
class _Making:
    identity: tuple[int, ...]  # What tells it apart within this process, beyond its data.
    node: str | None = None  # The last that started it.


def register(workflow: Any, named: bool) -> None:
    earlier, defined[workflow._home] = defined.get(workflow._home), workflow
    is_bound = not inspect.isfunction(inspect.unwrap(workflow.__wrapped__)) or inspect.ismethod(workflow.__wrapped__)
    if named or not (is_bound or "<locals>" in workflow.__qualname__):
        if earlier:
            earlier._replaced = True
        return
    closure, code = Closure(workflow.__wrapped__), innermost(workflow.__wrapped__).__code__
    workflow._variety = closure.digests
    workflow._serial = os.urandom(8).hex() if closure.objects else None
    family = _made.setdefault(workflow._home, weakref.WeakKeyDictionary())
    if earlier and workflow._address[0] == INTERACTIVE and innermost(earlier.__wrapped__).__code__ is not code:
        family.clear()  # Its cell was run again.
    family[workflow] = _Making((code.co_firstlineno, *closure.objects))


def _alike(route: str, variety: dict[str, str]) -> dict[Any, _Making]:
    family = list(_made.get(route, {}).items())
    return {other: making for other, making in family if not differences(other._variety, variety)}


def require_distinct(workflow: Any, node: str) -> None:
    """Before a node first starts a workflow that a function made."""
    alike = _alike(workflow._home, workflow._variety)
    if own := alike.get(workflow):
        if any(other.node == node and other.identity != own.identity for other in alike.values()):
            raise ValueError(
                f"{workflow.__qualname__} was made more than once, with no data that differs, so after a restart its "
                f"runs could not be told apart; {_NAME_THEM}"
            )
        own.node = node


def _own_workflow(details: dict[str, Any]) -> Any:
    """Raises `SerializationError` rather than give one that may have closed over something else."""
    route, variety = details["app_home"], details["variety"]
    latest = defined.get(route)
    if latest is None or latest._variety is None:
        return latest
    variety = variety or {}  # Format 1 noted nothing of a method or a partial.
    take_all = f"@workflow.define(name={route.removeprefix(APP_ROUTE)!r}) makes one workflow take up all these runs"
    if not (alike := _alike(route, variety)):
        changed = ", ".join(differences(latest._variety, variety))
        raise SerializationError(
            f"{latest.__qualname__} was started with another value of {changed} than it has in this process. Make it "
            f"again with that value; or {take_all}"
        )
    if same := [workflow for workflow in alike if details["serial"] and workflow._serial == details["serial"]]:
        return same[0]
    if len({making.identity for making in alike.values()}) > 1 or any(
        differences(one._variety, next(iter(alike))._variety) for one in alike
    ):
        raise SerializationError(
            f"{latest.__qualname__} is made more than once, with no data that differs, so it is not known which one "
            f"was started. {take_all}; for new runs, {_NAME_THEM}"
        )
    return next(reversed(alike))


def graph_route(origin: str) -> str:
    return f"{APP_ROUTE}{origin}:<graph>"


def app_routes() -> list[str]:
    return [*defined, *map(graph_route, functions.origins)]


class Code(NamedTuple):
    """A run's code, loaded: one workflow, or the functions of a graph."""

    definitions: Sequence[Any]
    is_graph: bool
    namespace: Namespace
    python: str


class Source(NamedTuple):
    """The code of a run that is about to start."""

    definitions: Sequence[Definition]
    is_graph: bool
    app_route: str
    copy: bytes | None
    refs: Sequence[Any]  # Those among the globals in the copy.


def capture(definitions: Sequence[Definition], is_graph: bool, app_route: str, must_travel: bool) -> Source:
    """A node that runs the code itself needs no copy, and does without one if the code uses something unpicklable."""
    try:
        snapshot = Snapshot(list(definitions))
        return Source(definitions, is_graph, app_route, snapshot.data, snapshot.shared)
    except Exception as error:
        if not must_travel:
            return Source(definitions, is_graph, app_route, None, ())
        reason = explain(error, [(item.__name__, item) for item in definitions])
        raise SerializationError(
            f"the workflow cannot be sent to the manager: {reason}. Move that into a module of its own, or run the "
            "workflow in this process with af.init(detach=False)"
        ) from None


def script_digest(path: str) -> str | None:
    with suppress(OSError):
        return blake2b(Path(path).read_bytes(), digest_size=8).hexdigest()
    return None


def _is_made_by_a_module(source: Source) -> bool:
    """Its application makes such a workflow again, so a copy would only store what it closed over, such as settings."""
    if source.is_graph:
        return False
    origin, qualname = source.definitions[0]._address
    return "<locals>" in qualname and not is_script(origin)


def needs_copy(settings: Settings) -> bool:
    """Whether the runs that this node starts are run from a copy of their code."""
    return settings.kind.uses_manager or bool(settings.manager and not settings.kind.adopts_work)


def program_of(source: Source, settings: Settings) -> Program:
    """The program to store. As in `capture`, a node that runs the code itself can do without a copy."""
    addresses = [item._address for item in source.definitions]
    details = {
        "addresses": addresses,
        "is_graph": source.is_graph,
        "app_home": source.app_route,
        "variety": None if source.is_graph else getattr(source.definitions[0], "_variety", None),
        "serial": None if source.is_graph else getattr(source.definitions[0], "_serial", None),
        "python": PYTHON,
        "by_value": any(is_script(origin) or "<locals>" in name for origin, name in addresses),
        "scripts": {path: script_digest(path) for path, _ in addresses if is_script(path) and path != INTERACTIVE},
        "context": Context.here(settings).storable(),
    }
    data = None
    if source.copy and (settings.kind.uses_manager or settings.manager or not _is_made_by_a_module(source)):
        values = _global_refs.stored_values(source, needs_copy(settings))
        if values is not None:
            data = stored.wrap_plain((stored.wrap(source.copy, is_code=True), values))
    text = json.dumps(details)
    return Program(blake2b(text.encode() + (data or b""), digest_size=16).digest(), text, data)


def find_live(details: dict[str, Any]) -> list[Any] | None:
    """This process's own definitions of a stored program, if it has them all."""
    if not details["is_graph"]:
        with suppress(SerializationError):
            return [own] if (own := _own_workflow(details)) else None
        return None
    found = [find_here(tuple(address)) for address in details["addresses"]]
    return [item._base for item in found] if all(isinstance(item, Definition) for item in found) else None


def load(program: Program, prefer_copy: bool) -> Code:
    """A manager's node prefers copies: it is given many versions of one function, and must run the very one."""
    details = json.loads(program.details)
    if (live := find_live(details)) and not (details["by_value"] and prefer_copy and program.data):
        return Code(live, details["is_graph"], {}, details["python"])
    if not (details["is_graph"] or (prefer_copy and program.data)):
        _own_workflow(details)  # Says why none fits. A copy would go on with stale code and clients.
    names = ", ".join(f"{name} of {origin}" for origin, name in details["addresses"][:3])
    if program.data is None:
        raise SerializationError(f"{names} is not defined in this process, and has no stored copy; start its program")
    if details["by_value"]:
        require_python(details["python"], names)
    data, values = decode(program.data)
    refs = {number: objects.known(number) or objects.ObjectRef(as_payload(value)) for number, value in values.items()}
    for number, ref in refs.items():  # Globals that were refs stay refs.
        ref._identify(number)
    definitions, namespace = load_snapshot(stored.as_pickle(data))
    return Code(definitions, details["is_graph"], namespace, details["python"])

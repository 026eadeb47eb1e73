"""How a run names its code: by address, with a by-value copy of whatever came from a script or notebook."""

from __future__ import annotations

import json
import pickle
import weakref
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from actorflow._cluster.contexts import Context
from actorflow._core import functions, objects
from actorflow._core.node import Settings
from actorflow._store.records import APP_HOME, Program
from actorflow._wire.fingerprint import fingerprint
from actorflow._wire.naming import INTERACTIVE, PYTHON, Definition, find_here, is_script, require_python
from actorflow._wire.values import Namespace, Snapshot, explain, load_snapshot
from actorflow.exceptions import SerializationError
from actorflow.workflow._stored import value_behind

# The workflows that this process defines, by the home of their runs.
defined: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
siblings: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()  # Also by variety.


def variety_of(function: Any) -> str:
    """What tells apart the workflows that one factory makes: the plain values that each has closed over."""
    values = list(function.__defaults__ or ()) if hasattr(function, "__defaults__") else []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # Not yet assigned.
            values.append(cell.cell_contents)
    return fingerprint([value for value in values if isinstance(value, str | bytes | int | float)]).hex()


def graph_home(origin: str) -> str:
    return f"{APP_HOME}{origin}:<graph>"


def app_homes() -> list[str]:
    return [*defined, *map(graph_home, functions.origins)]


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
    app_home: str
    copy: bytes | None
    refs: Sequence[Any]  # Those among the globals in the copy.


def capture(definitions: Sequence[Definition], is_graph: bool, app_home: str, must_travel: bool) -> Source:
    """A node that runs the code itself needs no copy, and does without one if the code uses something unpicklable."""
    try:
        snapshot = Snapshot(list(definitions))
        return Source(definitions, is_graph, app_home, snapshot.data, snapshot.shared)
    except Exception as error:
        if not must_travel:
            return Source(definitions, is_graph, app_home, None, ())
        reason = explain(error, [(item.__name__, item) for item in definitions])
        raise SerializationError(
            f"the workflow cannot be sent to the manager: {reason}. Move that into a module of its own, or run the "
            "workflow in this process with af.init(detach=False)"
        ) from None


def script_digest(path: str) -> str | None:
    with suppress(OSError):
        return blake2b(Path(path).read_bytes(), digest_size=8).hexdigest()
    return None


def program_of(source: Source, settings: Settings) -> Program:
    """The source's refs must be done."""
    addresses = [item._address for item in source.definitions]
    details = {
        "addresses": addresses,
        "is_graph": source.is_graph,
        "app_home": source.app_home,
        "variety": None if source.is_graph else getattr(source.definitions[0], "_variety", None),
        "python": PYTHON,
        "by_value": any(is_script(origin) or "<locals>" in name for origin, name in addresses),
        "scripts": {path: script_digest(path) for path, _ in addresses if is_script(path) and path != INTERACTIVE},
        "context": Context.here(settings).storable(),
    }
    data = None
    if source.copy:
        with suppress(*() if settings.detach else [SerializationError]):  # As in `capture`, it does without a copy.
            values = {ref._identify(): value_behind(ref, "a global of the workflow") for ref in source.refs}
            data = pickle.dumps((source.copy, values), 5)
    text = json.dumps(details)
    return Program(blake2b(text.encode() + (data or b""), digest_size=16).digest(), text, data)


def find_live(details: dict[str, Any]) -> list[Any] | None:
    """This process's own definitions of a stored program, if it has them all."""
    if not details["is_graph"]:
        own = siblings.get((details["app_home"], details["variety"])) or defined.get(details["app_home"])
        return [own] if own else None
    found = [find_here(tuple(address)) for address in details["addresses"]]
    return [item._base for item in found] if all(isinstance(item, Definition) for item in found) else None


def load(program: Program, prefer_copy: bool) -> Code:
    """A manager's node prefers copies: it is given many versions of one function, and must run the very one."""
    details = json.loads(program.details)
    if (live := find_live(details)) and not (details["by_value"] and prefer_copy and program.data):
        return Code(live, details["is_graph"], {}, details["python"])
    names = ", ".join(f"{name} of {origin}" for origin, name in details["addresses"][:3])
    if program.data is None:
        raise SerializationError(f"{names} is not defined in this process, and could not be copied; start its program")
    if details["by_value"]:
        require_python(details["python"], names)
    data, values = pickle.loads(program.data)
    refs = {number: objects.known(number) or objects.ObjectRef(value) for number, value in values.items()}
    for number, ref in refs.items():  # Globals that were refs stay refs.
        ref._identify(number)
    definitions, namespace = load_snapshot(data)
    return Code(definitions, details["is_graph"], namespace, details["python"])

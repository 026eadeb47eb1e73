"""Finding out, before new code is deployed, which unfinished runs it would block."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from actorflow._format.errors import describe, printable
from actorflow._format.naming import Definition, is_script
from actorflow._format.values import Namespace, preferred
from actorflow._node.node import LocalNode
from actorflow._store.driver.store import Store
from actorflow._store.queries import history, lookups, publications, runs
from actorflow._store.queries.history import Loaded
from actorflow._store.records import Event, EventKind, Search
from actorflow.exceptions import ActorflowError
from actorflow.workflow import _programs
from actorflow.workflow._replay.setup import dry_run
from actorflow.workflow._stored import decode

_PAGE = 200


def _own_code(details: dict[str, Any]) -> _programs.Code | None:
    live = _programs.find_live(details)
    if live is None and not details["is_graph"]:
        # A script that is imported to be checked has its module's name, and not its path.
        ((origin, qualname),) = details["addresses"]
        parts = origin.removesuffix(".py").split("/")
        addresses = {(".".join(parts[start:]), qualname) for start in range(len(parts))}
        routes = [item._home for item in _programs.defined.values() if item._address in addresses]
        live = _programs.find_live(details | {"app_home": routes[0]}) if routes else None
    return _programs.Code(live, details["is_graph"], _namespace(details, live), details["python"]) if live else None


def _namespace(details: dict[str, Any], live: Sequence[Definition]) -> Namespace:
    """The classes of a script that was imported as a module, under the addresses by which its values know them."""
    namespace: Namespace = {}
    for (origin, _), definition in zip(details["addresses"], live, strict=False):
        scopes: list[object] = [sys.modules.get(definition.__module__)] if is_script(origin) else []
        for scope in scopes:
            for item in getattr(scope, "__dict__", {}).values():
                is_own = isinstance(item, type | Definition) and item.__module__ == definition.__module__
                if is_own and (origin, item.__qualname__) not in namespace:
                    namespace[origin, item.__qualname__] = item
                    scopes.append(item)
    return namespace


def _label(fact: Event) -> str:
    if fact.kind == EventKind.MESSAGE:
        return f"a message on {fact.name!r}"
    return f"the {'recorded' if fact.position > 0 else 'carried-over'} outcome of the step {fact.name}"


async def _held_values(store: Store, loaded: Loaded) -> AsyncIterator[tuple[str, bytes]]:
    """Every stored value of a run, with words for what it is."""
    yield "its arguments", loaded.input
    for fact in loaded.facts:
        if fact.kind in (EventKind.RESULT, EventKind.ERROR, EventKind.MESSAGE):
            yield _label(fact), fact.payload
    for letter in loaded.letters:
        if letter.kind == EventKind.MESSAGE:
            yield f"an unread message on {letter.topic!r}", letter.payload
    for name, payload in await store.read(publications.of_run, loaded.row.key):
        yield f"the value published as {name!r}", payload
    for stream in loaded.offsets:
        offset = 0
        while items := await store.read(publications.emitted, loaded.row.id, stream, offset):
            for offset, payload in items:
                yield f"item {offset} of the stream {stream!r}", payload
            offset += 1


async def _unloadable(store: Store, loaded: Loaded, code: _programs.Code) -> str | None:
    """Which of a run's values no longer load, one for each cause."""
    causes: dict[str, str] = {}
    async for what, payload in _held_values(store, loaded):
        token = preferred.set(code.namespace)
        try:
            decode(payload)
        except ActorflowError as error:
            causes.setdefault(str(error), what)
        finally:
            preferred.reset(token)
    return "\n".join(f"{what} cannot be loaded: {cause}" for cause, what in causes.items()) or None


async def _replayed(node: LocalNode, loaded: Loaded, code: _programs.Code) -> str | None:
    """A replay is called by the loop itself, outside any task."""
    done: asyncio.Future[str | None] = node.loop.create_future()
    node.loop.call_soon(lambda: done.set_result(_verdict(loaded, code)))
    return await done


def _verdict(loaded: Loaded, code: _programs.Code) -> str | None:
    try:
        return dry_run(loaded, code)
    except Exception as error:
        return f"its arguments no longer fit:\n{describe(error)}"


async def check_runs(node: LocalNode) -> list[dict[str, Any]]:
    """The id, name and fault, if any, of each unfinished run whose workflow this process defines."""
    verdicts: list[dict[str, Any]] = []
    store, codes = await node.storage.existing(), dict[bytes, _programs.Code | None]()
    search = Search(("PENDING", "RUNNING", "RESUMABLE", "BLOCKED"), limit=_PAGE)
    while store and (rows := await store.read(lookups.find, search)):
        search = search._replace(after=rows[-1].id)
        for digest in {row.code for row in rows} - codes.keys():
            codes[digest] = _own_code(json.loads((await store.read(runs.program, digest)).details))
        for loaded in await store.read(history.load, [row for row in rows if codes[row.code]]):
            code = codes[loaded.row.code]
            assert code
            fault = await _unloadable(store, loaded, code) or await _replayed(node, loaded, code)
            verdicts.append({"id": loaded.row.id, "name": loaded.row.name, "error": fault and printable(fault)})
    return verdicts

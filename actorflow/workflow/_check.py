"""Finding out, before new code is deployed, which unfinished runs it would block."""

from __future__ import annotations

import json
from typing import Any

from actorflow._cluster.access import Access
from actorflow._core.node import LocalNode
from actorflow._format.errors import describe, printable
from actorflow._store import history, queries, runs
from actorflow._store.history import Loaded
from actorflow._store.records import Search
from actorflow.workflow import _programs
from actorflow.workflow._replay import dry_run

_PAGE = 200


def _own_code(details: dict[str, Any]) -> _programs.Code | None:
    live = _programs.find_live(details)
    if live is None and not details["is_graph"]:
        # A script that is imported to be checked has its module's name, and not its path.
        ((origin, qualname),) = details["addresses"]
        parts = origin.removesuffix(".py").split("/")
        addresses = {(".".join(parts[start:]), qualname) for start in range(len(parts))}
        homes = [item._home for item in _programs.defined.values() if item._address in addresses]
        live = _programs.find_live(details | {"app_home": homes[0]}) if homes else None
    return _programs.Code(live, details["is_graph"], {}, details["python"]) if live else None


def _verdict(loaded: Loaded, code: _programs.Code) -> str | None:
    try:
        return dry_run(loaded, code)
    except Exception as error:
        return f"its arguments cannot be loaded, or no longer fit:\n{describe(error)}"


async def check_runs(node: LocalNode) -> list[dict[str, Any]]:
    """The id, name and fault, if any, of each unfinished run whose workflow this process defines."""
    verdicts: list[dict[str, Any]] = []
    store, codes = await node.part(Access).existing(), dict[bytes, _programs.Code | None]()
    search = Search(("PENDING", "RUNNING", "RESUMABLE", "BLOCKED"), limit=_PAGE)
    while store and (rows := await store.read(queries.find, search)):
        search = search._replace(after=rows[-1].id)
        for digest in {row.code for row in rows} - codes.keys():
            codes[digest] = _own_code(json.loads((await store.read(runs.program, digest)).details))
        for loaded in await store.read(history.load, [row for row in rows if codes[row.code]]):
            done = node.loop.create_future()
            node.loop.call_soon(
                lambda *given: given[0].set_result(_verdict(*given[1:])), done, loaded, codes[loaded.row.code]
            )
            fault = await done
            verdicts.append({"id": loaded.row.id, "name": loaded.row.name, "error": fault and printable(fault)})
    return verdicts

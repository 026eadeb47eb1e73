"""Deciding where a run goes, and putting its code in the store."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
import time
from typing import Any, NamedTuple

from actorflow._format.naming import INTERACTIVE, PYTHON
from actorflow._manager.client import Launcher
from actorflow._manager.contexts import Context
from actorflow._model import runtime
from actorflow._node.node import LocalNode
from actorflow._store.queries import lookups, moves, runs
from actorflow._store.records import APP_ROUTE, MANAGER_ROUTE, PINNED_ROUTE, Program, RunRow
from actorflow._system import imports
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow import _global_refs, _programs
from actorflow.workflow._engine.engine import Engine
from actorflow.workflow._requests import Request
from actorflow.workflow._stored import frozen

# Pruning spares unused code for an hour, so code that is still being started is saved again well before that.
_SAVED_FOR = 600.0
# A script that starts runs in a burst asks the manager once.
_HOME_KEPT_FOR = 0.2
log = logging.getLogger("actorflow")


class Placed(NamedTuple):
    route: str
    program: Program
    code: _programs.Code
    input: bytes


class Placement:
    def __init__(self, node: LocalNode, engine: Engine) -> None:
        self._node, self._engine, self._settings = node, engine, node.settings
        self._programs: dict[object, tuple[_programs.Source, Program]] = {}
        self._saved: dict[bytes, float] = {}
        self._last_home: tuple[object, str, float] = (None, "", 0.0)
        self._compared: dict[tuple[bytes, bytes], tuple[float, bool]] = {}

    async def place(self, request: Request, save: bool) -> Placed:
        source, what = request.source, f"an argument of {request.name}"
        given = await frozen(request.input, what)
        program = await self._program(source, save)
        code = _programs.Code(source.definitions, source.is_graph, {}, PYTHON)
        if self._settings.manager:
            code = self._engine.code_of(program)  # Classes in its values must be those of the code that runs.
        else:
            self._engine.remember(program.digest, code)
        route = await (self._pinned_home() if request.options.get("pinned") else self._home(source, program, save))
        if (within := runtime.scope.get()) and within.trail:
            within.trail.note_start(request.name, bool(request.options.get("workflow_id")))
        return Placed(route, program, code, given)

    async def _program(self, source: _programs.Source, save: bool) -> Program:
        known = self._programs.get(key := (source.copy, source.app_route, *map(id, source.definitions)))
        if not known or (self._settings.kind.uses_manager and time.monotonic() > self._last_home[2]):
            if _programs.needs_copy(self._settings):
                await _global_refs.await_values(source)
            if len(self._programs) >= 256:
                self._programs.clear()
                self._saved.clear()
            known = self._programs[key] = source, _programs.program_of(source, self._settings)
        program = known[1]
        if save and time.monotonic() > self._saved.get(program.digest, 0):
            await (await self._node.storage.open()).write(runs.save_program, program)
            self._saved[program.digest] = time.monotonic() + _SAVED_FOR
        return program

    async def _home(self, source: _programs.Source, program: Program, wait: bool = True) -> str:
        settings, engine, route = self._settings, self._engine, source.app_route
        if settings.kind.uses_manager:
            # Decoding the environment would take longer than the start itself.
            surroundings = (dict(vars(os.environ)["_data"]), os.getcwd(), *sys.path)
            same = (surroundings, program.digest, *map(id, source.definitions))
            if same != self._last_home[0] or time.monotonic() > self._last_home[2]:
                self._last_home = (
                    same,
                    await self._under_manager(Context.here(settings)),
                    time.monotonic() + _HOME_KEPT_FOR,
                )
            return self._last_home[1]
        if settings.kind.only_starts or engine.serves(route):
            return route
        if settings.kind.adopts_work and (not settings.manager or route in _programs.app_routes()):
            await self._serve(None, wait)
            return route
        return await self._own_home(wait)

    async def _serve(self, route: str | None, wait: bool) -> None:
        """Serving a home writes to the store, which a caller who holds its write lock cannot wait for."""
        if wait:
            await self._engine.serve(route)
        else:
            self._node.spawn(self._engine.serve(route))

    async def _own_home(self, wait: bool = True) -> str:
        route = self._engine.route or f"{MANAGER_ROUTE}{self._node.node_id}/own"
        if not self._engine.serves(route):
            await self._serve(route, wait)
        return route

    async def _pinned_home(self) -> str:
        await self._engine.pin(route := f"{PINNED_ROUTE}{self._node.node_id}")
        return route

    async def _under_manager(self, context: Context) -> str:
        return (await self._node.part(Launcher).attach(context)).route

    async def place_again(self, row: RunRow) -> tuple[str, bytes]:
        """The home and code with which a stored run should go on: the newest code that is to be had."""
        if row.route.startswith(PINNED_ROUTE):
            raise WorkflowConflictError(row.id, "runs only in the program that started it; restore it from there")
        store, settings = await self._node.storage.open(), self._settings
        details = json.loads((await store.read(runs.program, row.code)).details)
        if row.route.startswith(APP_ROUTE) and (
            settings.kind.only_starts or row.route in (await store.read(lookups.Coverage)).routes
        ):
            return row.route, row.code
        if not settings.kind.only_starts and (live := await self._place_live(details)):
            return live
        for path, digest in details["scripts"].items():
            if _programs.script_digest(path) not in (digest, None):
                log.warning(
                    "workflow %r goes on with the code saved at its start; to use %s as it is now, run it", row.id, path
                )
        if not (
            settings.kind.uses_manager or settings.kind.adopts_work or settings.kind.only_starts or settings.manager
        ):
            return await self._own_home(), row.code
        return await self._under_manager(Context.revived(details["context"])), row.code

    async def _place_live(self, details: dict[str, Any]) -> moves.Destination | None:
        """Place this process's own definitions of a stored program, if it has them all."""
        if (live := _programs.find_live(details)) is None:
            return None
        source = _programs.capture(live, details["is_graph"], details["app_home"], self._settings.kind.uses_manager)
        program = await self._program(source, True)
        return moves.Destination(await self._home(source, program), program.digest)

    async def move(self, row: RunRow, request: Request) -> list[RunRow]:
        """Move a script's run and its unfinished children to this script's code and environment, if those are new.

        Gives the children that are blocked. Applications move nothing, since old and new nodes start the same ids in
        a rolling deploy; nor do steps, whose code may be the old one.
        """
        settings = self._settings
        if settings.manager or settings.kind.adopts_work or settings.kind.only_starts or request.options.get("pinned"):
            return []
        if not row.route.startswith(MANAGER_ROUTE):
            return []
        program = await self._program(request.source, True)
        destination = moves.Destination(await self._home(request.source, program), program.digest)
        if destination == (row.route, row.code) or not await self._is_new(row, destination.route, program):
            return []
        graph = await frozen(request.input, f"an argument of {request.name}") if request.source.is_graph else None
        await (await self._node.storage.open()).write(moves.move, row.key, destination, graph)
        return await self._move_children(row.key, destination.route)

    async def _is_new(self, row: RunRow, route: str, program: Program) -> bool:
        """Whether this script's files or variables differ from the run's.

        Another digest alone does not show that, since a global may hold the time. Another home does only if the same
        manager gave both, and not to a job on a cluster, which always gets one of its own.
        """
        same_manager = route.rpartition("/")[0] == row.route.rpartition("/")[0]
        if route != row.route and same_manager and not self._settings.joined:
            return True
        if (key := (row.code, program.digest)) not in self._compared:  # A script may start many ids again.
            if len(self._compared) >= 256:
                self._compared.clear()
            self._compared[key] = imports.last_edit(), await self._differs(row.code, program)
        edited_at, differs = self._compared[key]
        return differs or edited_at > (row.resumed_at or row.created_at)

    async def _differs(self, code: bytes, program: Program) -> bool:
        if program.digest == code:
            return False
        stored: Program = await (await self._node.storage.open()).read(runs.program, code)
        before, now = json.loads(stored.details), json.loads(program.details)
        if before["scripts"] != now["scripts"] or any(origin == INTERACTIVE for origin, _ in now["addresses"]):
            return True
        try:
            _programs.load(stored, prefer_copy=True)
        except Exception:  # As when a secret that it uses has changed.
            return True
        return False

    async def _move_children(self, parent: int, route: str) -> list[RunRow]:
        store, parents, blocked = await self._node.storage.open(), [parent], []
        placed: dict[bytes, moves.Destination] = {}
        while children := await store.read(moves.unfinished_children, parents):
            movable = [child for child in children if child.route.startswith(MANAGER_ROUTE)]
            for code in {child.code for child in movable} - placed.keys():
                details = json.loads((await store.read(runs.program, code)).details)
                placed[code] = await self._place_live(details) or moves.Destination(route, code)
            await asyncio.gather(*(store.write(moves.move, child.key, placed[child.code], None) for child in movable))
            blocked += [child for child in movable if child.status == "BLOCKED"]
            parents = [child.key for child in children]
        return blocked

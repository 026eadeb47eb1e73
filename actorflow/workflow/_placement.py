"""Deciding where a run goes, and putting its code in the store."""

from __future__ import annotations

import json
import logging
import os
import sys
import time
from typing import NamedTuple

from actorflow._cluster.access import Access
from actorflow._cluster.contexts import Context
from actorflow._cluster.launcher import Launcher
from actorflow._core.node import LocalNode
from actorflow._format.fingerprint import fingerprint
from actorflow._format.naming import PYTHON
from actorflow._store import queries, runs
from actorflow._store.records import APP_HOME, MANAGER_HOME, PINNED_HOME, Program, RunRow
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow import _programs
from actorflow.workflow._definition import Request
from actorflow.workflow._engine import Engine
from actorflow.workflow._stored import await_values, decode, frozen

# Pruning spares unused code for an hour, so code that is still being started is saved again well before that.
_SAVED_FOR = 600.0
# A script that starts runs in a burst asks the manager once.
_HOME_KEPT_FOR = 0.2
log = logging.getLogger("actorflow")


class Placed(NamedTuple):
    home: str
    program: Program
    code: _programs.Code
    input: bytes
    fingerprint: bytes


class Placement:
    def __init__(self, node: LocalNode, engine: Engine) -> None:
        self._node, self._engine, self._settings = node, engine, node.settings
        self._programs: dict[object, tuple[_programs.Source, Program]] = {}
        self._saved: dict[bytes, float] = {}
        self._last_home: tuple[object, str, float] = (None, "", 0.0)

    async def place(self, request: Request, save: bool) -> Placed:
        source, what = request.source, f"an argument of {request.name}"
        given = await frozen(request.input, what)
        program = await self._program(source, save)
        code = _programs.Code(source.definitions, source.is_graph, {}, PYTHON)
        if self._settings.manager:
            code = self._engine.code_of(program)  # Classes in its values must be those of the code that runs.
        else:
            self._engine.remember(program.digest, code)
        if not isinstance(check := request.fingerprint, bytes):
            check = fingerprint(decode(await frozen(check, what)))
        home = await (self._pinned_home() if request.options.get("pinned") else self._home(source, program, save))
        return Placed(home, program, code, given, check)

    async def _program(self, source: _programs.Source, save: bool) -> Program:
        known = self._programs.get(key := (source.copy, source.app_home, *map(id, source.definitions)))
        if not known or (self._settings.detach and time.monotonic() > self._last_home[2]):
            await await_values(source.refs)
            if len(self._programs) >= 256:
                self._programs.clear()
                self._saved.clear()
            known = self._programs[key] = source, _programs.program_of(source, self._settings)
        program = known[1]
        if save and time.monotonic() > self._saved.get(program.digest, 0):
            await (await self._node.part(Access).open()).write(runs.save_program, program)
            self._saved[program.digest] = time.monotonic() + _SAVED_FOR
        return program

    async def _home(self, source: _programs.Source, program: Program, wait: bool = True) -> str:
        settings, engine, home = self._settings, self._engine, source.app_home
        if settings.detach:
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
        if settings.client or engine.serves(home):
            return home
        if settings.adopt and (not settings.manager or home in _programs.app_homes()):
            await self._serve(None, wait)
            return home
        return await self._own_home(wait)

    async def _serve(self, home: str | None, wait: bool) -> None:
        """Serving a home writes to the store, which a caller who holds its write lock cannot wait for."""
        if wait:
            await self._engine.serve(home)
        else:
            self._node.spawn(self._engine.serve(home))

    async def _own_home(self, wait: bool = True) -> str:
        home = self._engine.home or f"{MANAGER_HOME}{self._node.node_id}/own"
        if not self._engine.serves(home):
            await self._serve(home, wait)
        return home

    async def _pinned_home(self) -> str:
        await self._engine.pin(home := f"{PINNED_HOME}{self._node.node_id}")
        return home

    async def _under_manager(self, context: Context) -> str:
        return (await self._node.part(Launcher).attach(context)).home

    async def place_again(self, row: RunRow) -> tuple[str, bytes]:
        """The home and code with which a stored run should go on: the newest code that is to be had."""
        if row.home.startswith(PINNED_HOME):
            raise WorkflowConflictError(row.id, "runs only in the program that started it; restore it from there")
        store, settings = await self._node.part(Access).open(), self._settings
        details = json.loads((await store.read(runs.program, row.code)).details)
        if row.home.startswith(APP_HOME) and (settings.client or row.home in (await store.read(queries.Cover)).homes):
            return row.home, row.code
        if (live := _programs.find_live(details)) is not None and not settings.client:
            source = _programs.capture(live, details["is_graph"], details["app_home"], settings.detach)
            program = await self._program(source, True)
            return await self._home(source, program), program.digest
        for path, digest in details["scripts"].items():
            if _programs.script_digest(path) not in (digest, None):
                log.warning(
                    "workflow %r goes on with the code saved at its start; to use %s as it is now, run it", row.id, path
                )
        if not (settings.detach or settings.adopt or settings.client or settings.manager):
            return await self._own_home(), row.code
        return await self._under_manager(Context.revived(details["context"])), row.code

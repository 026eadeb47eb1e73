"""Preparing a run that a client started by name, on the first node that takes it up.

The converted arguments are stored before the body sees them, so a field whose default is random or the time is the same
on every replay.
"""

from __future__ import annotations

import asyncio

from actorflow._model.objects import Failure
from actorflow._store.driver.store import Store
from actorflow._store.queries import conversions, runs
from actorflow._store.records import Ending
from actorflow._store.replay_records import Loaded
from actorflow.workflow import _registry
from actorflow.workflow._engine.ending import log_ending
from actorflow.workflow._engine.routing import Router
from actorflow.workflow._options import RunOptions
from actorflow.workflow._requests import source_of
from actorflow.workflow._stored import decode, encode_without_node, stored_error


def _converted(workflow: _registry.WorkflowDefinition, stored: bytes) -> bytes:
    """Convert a stored input. This runs on a thread, since importing pydantic would hold up the loop."""
    from actorflow.workflow._plain_data import convert

    return encode_without_node(convert(workflow, *decode(stored)), f"an argument of {workflow.name}")


async def convert_run(store: Store, router: Router, loaded: Loaded) -> Loaded | None:
    """Store a run's code, converted arguments and default options, and give it as it then is.

    Gives None if it has gone to its workflow's queue unconverted, or has failed because its arguments do not fit.
    """
    row = loaded.row
    workflow = _registry.find_sole(row.route)
    try:
        given = await asyncio.to_thread(_converted, workflow, loaded.input)
    except Exception as error:
        text, payload = stored_error(Failure.of(error.with_traceback(None)))
        if ending := await store.write(runs.end_one, Ending(row.key, row.epoch, "FAILED", text, None, payload)):
            log_ending(row.id, ending)
        return None
    program = await router.program(source_of(workflow), True)
    options = RunOptions(**workflow._given)
    queue = options.queue._limits() if options.queue else None
    conversion = conversions.Conversion(workflow.name, program.digest, given, options.timeout, queue)
    if not await store.write(conversions.convert, row, conversion):
        return None
    timeout = options.timeout if row.timeout is None else row.timeout
    return loaded._replace(row=row._replace(name=workflow.name, code=program.digest, timeout=timeout), input=given)

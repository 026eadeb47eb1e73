"""Ways to wait for a run, and to look into the store."""

import pytest
from sqlalchemy import create_engine, text
from support import eventually

import actorflow as af
from actorflow import workflow
from actorflow._store import location


async def reaches(run, status=None, *, waiting_for=None, unloaded=False):
    """Wait until a run is in some state, and give its info."""

    async def look():
        info = await run.info()
        fits = status in (None, info.status) and waiting_for in (None, info.waiting_for)
        return fits and not (unloaded and info.owner) and info

    return await eventually(look)


async def why_blocked(run):
    with pytest.raises(workflow.WorkflowBlockedError):
        await run.result()
    return (await run.info()).error


async def refusal(going_on):
    with pytest.raises(workflow.WorkflowConflictError) as raised:
        await going_on
    return str(raised.value)


def a_node(**options):
    """One that hands its runs back in the middle of their steps, as a crash would."""
    return af.Node(grace=0, **options)


def sql(statement):
    """Run a statement on the default store, and give its rows."""
    url = location.locate(None).replace("postgresql://", "postgresql+psycopg://")
    engine = create_engine(url, connect_args={"options": "-c search_path=actorflow"} if "psycopg" in url else {})
    try:
        with engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()

"""The JSON API. A run's id goes in the query, since no path can hold an id such as `..`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web

from actorflow._display import parse_since, to_json
from actorflow._store.compiled.lookups import Item as StoredItem
from actorflow._store.records import ENDED
from actorflow.exceptions import ActorflowError, GetTimeoutError
from actorflow.web import _models as models
from actorflow.web import _openapi, _starting, _values
from actorflow.web._openapi import operation
from actorflow.web._openapi import routes as routes
from actorflow.web._render import root_of
from actorflow.workflow import _operations, _plain_data
from actorflow.workflow._handle import find, handle
from actorflow.workflow._operations import on_runs

# A stream that is silent says something this often, which keeps proxies from closing it and finds clients that left.
HEARTBEAT = 10.0
waiting = web.AppKey("waiting", set[asyncio.Task[Any]])


@contextmanager
def _dismissible(request: web.Request) -> Iterator[None]:
    """Let a server that is stopping cancel this request, which only waits."""
    task = asyncio.current_task()
    assert task
    request.app[waiting].add(task)
    try:
        yield
    finally:
        request.app[waiting].discard(task)


async def dismiss_waiting(app: web.Application) -> None:
    for task in app[waiting]:
        task.cancel()


@routes.get("/api/openapi.json")
async def describe(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_openapi.document, root_of(request)))


@operation("GET", "/api/workflows")
async def list_workflows(request: web.Request) -> models.Workflows:
    """The workflows that can be started here."""
    return models.Workflows(workflows=sorted(_starting.registered()))


@operation("GET", "/api/runs")
async def list_runs(request: web.Request, query: models.Filters) -> models.RunPage:
    """List runs, newest first."""
    found = await find(
        status=query.status.split(",") if query.status else None,
        name=query.name,
        since=parse_since(query.since) if query.since else None,
        metadata=_openapi.parse_object(query.metadata, "metadata") if query.metadata else None,
        waiting_for=query.waiting_for,
        limit=query.limit + 1,
        after=query.after,
    )
    return models.RunPage(runs=found[: query.limit], next=found[-2].id if len(found) > query.limit else None)


@operation("POST", "/api/runs", 201)
async def start(request: web.Request, body: models.Start) -> models.Accepted:
    """Start a workflow.

    It answers once the start is on disk. Arguments become the types that the workflow's parameters are annotated with.
    """
    workflow = _starting.named(body.workflow)
    args, kwargs = _plain_data.convert(workflow, body.args, body.kwargs)
    options = body.model_dump(include={"metadata", "timeout", "delay", "key", "priority"})
    chosen = {name: value for name, value in (options | {"workflow_id": body.id}).items() if value is not None}
    return models.Accepted(id=(await workflow.options(**chosen).start(*args, **kwargs)).id)


@operation("GET", "/api/run")
async def show(request: web.Request, query: models.OneRun) -> models.RunDetail:
    """Show a run and its steps."""
    run = handle(query.id)
    return models.RunDetail(run=await run.info(), steps=await run.steps())


@operation("GET", "/api/run/result")
async def result(request: web.Request, query: models.Wait) -> models.Result | web.Response:
    """Give a run's status, and its result or error if it has one.

    A client that stops waiting does not touch the run.
    """
    with _dismissible(request):
        try:
            finish = await on_runs(_operations.finish, query.id, None, query.timeout)
        except GetTimeoutError:
            info = await handle(query.id).info()
            if info.status not in ENDED:
                return models.Result(id=info.id, status=info.status, error=info.error)
            finish = await on_runs(_operations.finish, query.id, None, None)
    fields = {"id": finish.id, "status": finish.status, "error": finish.error}
    value = finish.result if finish.status == "SUCCESSFUL" else None
    return web.json_response(text=await asyncio.to_thread(_values.json_with, fields, "result", value))


@operation("POST", "/api/run/send")
async def send(request: web.Request, query: models.OneRun, body: models.Message) -> models.Sent:
    """Send a run a message.

    `sent` is false if its key was sent before.
    """
    return models.Sent(sent=await handle(query.id).send(body.topic, body.value, body.key))


@operation("POST", "/api/run/cancel", 202)
async def cancel(request: web.Request, query: models.OneRun, body: models.Cancel) -> models.Accepted:
    """Cancel a run. Its clean-up steps still run."""
    await (handle(query.id).kill() if body.kill else handle(query.id).cancel())
    return models.Accepted(id=query.id)


@operation("POST", "/api/run/resume", 202)
async def resume(request: web.Request, query: models.OneRun, body: models.Resume) -> models.Accepted:
    """Carry a run on from its last completed step.

    It answers 409, and changes nothing, while `keep` and `rerun` leave a question about the run's steps open.
    """
    await handle(query.id).resume(body.retry_failed, body.keep, body.rerun)
    return models.Accepted(id=query.id)


@operation("POST", "/api/run/fork", 201)
async def fork(request: web.Request, query: models.OneRun, body: models.Fork) -> models.Accepted:
    """Start a new run that keeps the results before a step."""
    return models.Accepted(id=(await handle(query.id).fork(body.from_step, body.id, body.keep, body.rerun)).id)


def _events(items: list[StoredItem]) -> bytes:
    """A stream's items as server-sent events."""
    events = []
    for offset, payload, step_key, attempt in items:
        item = _values.json_with({"offset": offset, "step_key": step_key, "attempt": attempt}, "value", payload)
        events.append(f"id: {offset}\ndata: {item}\n\n")
    return "".join(events).encode()


@operation("GET", "/api/run/stream")
async def stream(request: web.Request, query: models.Stream) -> web.StreamResponse:
    """Follow what a run emits, as server-sent events.

    Each message has `offset`, `value`, `step_key` and `attempt`. The last event is `end`, with the run's `status`,
    or `problem`, with an `error`. A client that rejoins after the end gets 204, which stops an `EventSource`.
    """
    offset, last = query.offset, request.headers.get("Last-Event-ID", "")
    if last and last != "end":
        offset = models.Stream.model_validate(vars(query) | {"offset": last}).offset + 1
    await handle(query.id).info()  # An unknown run is an error of the request, not an event.
    if last == "end":
        return web.Response(status=204)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    with _dismissible(request), suppress(ConnectionError):
        await response.prepare(request)
        await response.write(b"retry: 1000\n\n")
        try:
            while (items := await _next_items(query, offset)) != []:
                await response.write(await asyncio.to_thread(_events, items) if items else b":\n\n")
                offset = items[-1].position + 1 if items else offset
            ending = f"id: end\nevent: end\ndata: {to_json({'status': await handle(query.id).status()})}"
        except ActorflowError as error:
            ending = f"retry: {HEARTBEAT * 1000:.0f}\nevent: problem\ndata: {to_json({'error': str(error)})}"
        await response.write(f"{ending}\n\n".encode())
    return response


async def _next_items(query: models.Stream, offset: int) -> list[StoredItem] | None:
    """Wait for a stream's next items. Empty once the run has ended, and None if it is only silent."""
    return await on_runs(_operations.items, query.id, query.name, offset, HEARTBEAT)

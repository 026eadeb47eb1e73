import asyncio
import io
import json
import os
import pickle
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families
from support import eventually
from web_support import MARKUP, TOKEN, approval, fixed, fragile, instant, relay, serving, settled, waits

import actorflow as af
from actorflow import workflow
from actorflow._model import runtime
from actorflow.web import _api
from actorflow.workflow._engine.runs import Runs


@pytest.fixture
async def client():
    async with serving() as client:
        yield client


async def call(client, path, body=None, status=200, /, **query):
    response = await client.request("GET" if body is None else "POST", f"/admin/api/{path}", json=body, params=query)
    assert response.status == status, await response.text()
    return await response.json()


async def refusal(client, path, body, status, /, **query):
    return (await call(client, path, body, status, **query))["error"]["message"]


async def test_a_run_is_started_steered_and_read_under_any_id(storage):
    async with serving() as client:
        for name in ("..", "a/b c?d#e&id=%2F+", "-🙂", MARKUP):
            start = {"workflow": "approval", "id": name, "args": [1], "metadata": {"for": name}}
            assert await call(client, "runs", start, 201) == await call(client, "runs", start, 201) == {"id": name}
            await waits(name, "answer")
            assert (await call(client, "run/result", id=name))["status"] == "RUNNING"
            (listed,) = (await call(client, "runs", waiting_for="answer", metadata=json.dumps({"for": name})))["runs"]
            assert listed["id"] == name
            message = {"topic": "answer", "value": {"n": 2**70}, "key": "once"}
            assert await call(client, "run/send", message, id=name) == {"sent": True}
            assert await call(client, "run/send", message, id=name) == {"sent": False}
            assert (await call(client, "run/result", id=name, timeout=30))["result"] == {"n": 2**70}
            (step,) = (await call(client, "run", id=name))["steps"]
            assert (step["name"], step["status"], step["attempts"]) == ("repeat", "SUCCESSFUL", 2)

        first = await call(client, "runs", limit=3, status="successful,failed", since="1h")
        second = await call(client, "runs", limit=3, after=first["next"])
        assert (len(first["runs"]), [run["id"] for run in second["runs"]], second["next"]) == (3, [".."], None)


async def test_a_resume_or_fork_is_refused_until_its_question_is_answered(client):
    effects = []

    @af.remote
    async def act(name):
        effects.append(name)
        assert effects != ["charge", "ship"]

    @workflow.define
    async def order():
        await act.options(name="charge").remote("charge")
        try:
            await act.options(name="ship").remote("ship")
        except AssertionError:
            await act.options(name="refund").remote("refund")
            raise

    await asyncio.gather(order.options(workflow_id="o")(), return_exceptions=True)
    assert "called refund" in await refusal(client, "run/resume", {}, 409, id="o")
    assert "called refund" in await refusal(client, "run/fork", {"from_step": 1}, 409, id="o")
    assert "no step named" in await refusal(client, "run/resume", {"keep": "rfund"}, 400, id="o")
    assert await call(client, "run/fork", {"from_step": 1, "id": "f", "keep": "all"}, 201, id="o") == {"id": "f"}
    await workflow.handle("f").result()
    await call(client, "run/resume", {"rerun": [0]}, 202, id="o")
    await workflow.handle("o").result()
    assert effects == ["charge", "ship", "refund", "ship", "charge", "ship"]
    assert [step["superseded"] for step in (await call(client, "run", id="o"))["steps"]] == [True] * 3 + [False] * 2


async def test_runs_are_cancelled_and_resumed(client):
    await approval.options(workflow_id="waiting").start()
    await call(client, "run/cancel", {}, 202, id="waiting")
    assert (await call(client, "run/result", id="waiting", timeout=30))["status"] == "CANCELED"
    assert "cannot be resumed" in await refusal(client, "run/resume", {}, 409, id="waiting")

    run = await fragile.start("no luck")
    failed = await call(client, "run/result", id=run.id, timeout=30)
    assert failed["status"] == "FAILED" and failed["error"].endswith("RuntimeError: no luck\n")
    fixed.add(run.id)
    assert (await client.post("/admin/api/run/resume", params={"id": run.id})).status == 202  # With no body.
    assert (await call(client, "run/result", id=run.id, timeout=30))["result"] == "fixed"


async def test_arguments_become_the_annotated_types(client):
    parcel = {"grams": 20, "due": "2027-01-04"}
    start = {"workflow": "weigh", "args": [parcel, "2030-01-01"], "kwargs": {"note": [1]}}
    result = await call(client, "run/result", timeout=30, **await call(client, "runs", start, 201))
    assert result["result"] == {"parcel": parcel, "weekday": 0, "extra": [2030], "note": [1]}
    assert "parcel.due" in await refusal(client, "runs", start | {"args": [parcel | {"due": "soon"}]}, 400)
    assert "'parcel'" in await refusal(client, "runs", {"workflow": "weigh"}, 400)


async def test_bad_requests_are_refused_with_their_cause(client):
    await instant.options(workflow_id="done")(1)
    assert af.train  # Its own workflow is now defined.
    for path, body, query, status, cause in [
        ("runs", {"workflow": "actorflow.train"}, {}, 404, "no workflow named"),
        ("runs", {"workflow": "os:system"}, {}, 404, "no workflow named 'os:system'"),
        ("runs", {"workflow": "instant", "id": "done", "args": [2]}, {}, 409, "other arguments"),
        ("runs", {"workflow": "instant", "arguments": []}, {}, 400, "arguments: Extra"),
        ("runs", {"workflow": "instant", "id": "a\0b"}, {}, 400, "printable"),
        ("runs", {"workflow": "instant", "args": [float("nan")]}, {}, 400, "finite"),
        ("runs", {"workflow": "instant", "priority": 1}, {}, 400, "needs queue="),
        ("runs", ["instant"], {}, 400, "JSON object"),
        ("runs", None, {"status": "done"}, 400, "not a status"),
        ("runs", None, {"since": "1/2/2027"}, 400, "reads one way"),
        ("runs", None, {"limit": 5000}, 400, "limit"),
        ("run", None, {}, 400, "id: Field required"),
        ("run/stream", None, {"id": "absent", "name": "x"}, 404, "not in this store"),
        ("run/send", {"topic": "late"}, {"id": "done"}, 409, "has ended"),
        ("run/cancel", {"kill": "no"}, {"id": "done"}, 400, "kill"),
        ("run/cancel", None, {"id": "done"}, 405, "Not Allowed"),
        ("absent", None, {}, 404, "Not Found"),
    ]:
        assert cause in await refusal(client, path, body, status, **query)

    for data, kind, status, cause in [
        (pickle.dumps({"workflow": "instant"}), "application/octet-stream", 415, "must be JSON"),
        (pickle.dumps({"workflow": "instant"}), "application/json", 400, "not JSON"),
        (b"[" * 100_000, "application/json", 400, "not JSON"),
        (b'{"workflow": "instant", "workflow": "relay"}', "application/json", 400, "twice"),
        (b" " * (1 << 20) + b"{}", "application/json", 413, "1,048,576 bytes"),
    ]:
        response = await client.post("/admin/api/runs", data=io.BytesIO(data), headers={"Content-Type": kind})
        assert response.status == status and cause in await response.text()
    assert len(await workflow.find()) == 1


async def test_everything_needs_the_token_and_other_sites_are_refused(client):
    for weak in ("", "short", None, "sixteen letters and spaces"):
        with pytest.raises(ValueError, match="token must be"):
            af.web.dashboard(weak)

    run = await approval.start()
    async with aiohttp.ClientSession(client.make_url("/"), cookie_jar=aiohttp.CookieJar(unsafe=True)) as visitor:

        async def status(method, path, **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            async with visitor.request(method, path, headers=headers) as response:
                return response.status

        for route in client.app.router.routes():
            if "/static" not in (path := route.resource.canonical):
                assert await status(route.method, path) == 401, path
        assert await status("GET", "/admin/static/../api/runs") == 401
        assert await status("GET", "/admin/?token=wrong-é") == 401
        assert await status("GET", "/admin/metrics", Authorization=f"Bearer {TOKEN}x") == 401

        async with visitor.get("/admin", params={"token": TOKEN, "status": "running"}) as response:
            assert (response.status, response.url.path_qs) == (200, "/admin/?status=running")
            assert "HttpOnly" in response.history[0].headers["Set-Cookie"]
            assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        cancel = f"/admin/api/run/cancel?id={run.id}"
        assert await status("POST", cancel, Sec_Fetch_Site="same-site") == 403  # Another port of this host.
        assert await status("POST", cancel, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == 403
        assert await status("POST", cancel, Origin="null") == 403
        assert await status("GET", "/admin/api/runs", Origin="http://elsewhere.invalid") == 403
        assert await status("GET", "/admin/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == 200
        assert await run.status() == "RUNNING"
        assert await status("POST", cancel, Origin=str(client.make_url("/").origin())) == 202


async def test_openapi_describes_every_operation_and_reading_makes_no_store(client):
    document = await call(client, "openapi.json")
    validate(document)
    served = {(route.method.lower(), route.resource.canonical) for route in client.app.router.routes()}
    described = {(method, "/admin" + path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(method, path) for method, path in served if "/api/" in path and "openapi" not in path}
    assert "weigh" in (await call(client, "workflows"))["workflows"]

    for path in ("", "nodes", "actors", "queues", "schedules", "metrics", "api/runs"):
        assert (await client.get(f"/admin/{path}")).status == 200
    assert (await client.get("/admin/run?id=absent")).status == 404
    assert not os.path.exists(os.environ["ACTORFLOW_STORAGE"])


async def next_event(response):
    while True:
        lines = (await response.content.readuntil(b"\n\n")).decode().splitlines()
        if "data" in (event := dict(line.split(": ", 1) for line in lines if ": " in line)):
            return event | {"data": json.loads(event["data"])}


async def test_a_stream_is_rejoined_where_it_was_left(client, monkeypatch):
    monkeypatch.setattr(_api, "HEARTBEAT", 0.05)
    run = await relay.start()

    def follow(last=None):
        headers = {"Last-Event-ID": last} if last else {}
        return client.get("/admin/api/run/stream", params={"id": run.id, "name": "said"}, headers=headers)

    async with follow() as response:
        await response.content.readuntil(b":\n\n")
        await run.send("say", "one\n\nevent: end")
        first = await next_event(response)
        assert first["data"]["value"] == "one\n\nevent: end"
    await run.send("say", "two")
    await run.send("say", None)
    async with follow(first["id"]) as response:
        assert (await next_event(response))["data"] == {"offset": 1, "value": "two", "step_key": None, "attempt": 1}
        last = await next_event(response)
        assert (last["event"], last["data"], await response.read()) == ("end", {"status": "SUCCESSFUL"}, b"")
    async with follow(last["id"]) as response:
        assert response.status == 204


@workflow.define
async def unreplayable():
    await anext(workflow.handle("other").stream("said"))


async def test_a_stream_says_why_its_run_is_blocked(client):
    run = await unreplayable.start()
    async with client.get("/admin/api/run/stream", params={"id": run.id, "name": "said"}) as response:
        event = await next_event(response)
    assert event["event"] == "problem" and "BLOCKED" in event["data"]["error"]
    assert (await call(client, "run/result", id=run.id))["status"] == "BLOCKED"
    assert "Why it is blocked" in await (await client.get("/admin/run", params={"id": run.id})).text()


async def test_clients_that_leave_free_what_waited_for_them(client):
    run = await relay.start()
    futures = runtime.active.part(Runs).stored.waiters._awaited
    waiting = [asyncio.create_task(call(client, "run/result", id=run.id, timeout=300)) for _ in range(5)]
    await eventually(lambda: sum(len(run.futures) for run in futures.values()) == 5)
    for request in waiting:
        request.cancel()
    await eventually(lambda: not futures)
    await run.send("say", None)
    assert (await call(client, "run/result", id=run.id, timeout=30))["status"] == "SUCCESSFUL"


async def test_a_locked_store_holds_up_only_those_who_write(client):
    await instant(0)
    (file,) = Path(os.environ["ACTORFLOW_STORAGE"]).glob("*.db")
    with closing(sqlite3.connect(file, isolation_level=None)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        start = asyncio.create_task(call(client, "runs", {"workflow": "instant", "id": "late"}, 201))
        began = time.monotonic()
        # The lock is on this thread, so a loop that waited for it would never get here.
        while time.monotonic() < began + 0.5:
            assert len((await call(client, "runs"))["runs"]) == 1
            await asyncio.sleep(0.05)
        assert not start.done()
    assert await start == {"id": "late"}


async def test_metrics_and_pages_count_what_the_store_holds(storage):
    async with serving() as client:
        queue = workflow.Queue('one "at" a time', concurrency=1)
        for index in range(3):
            await relay.options(workflow_id=f"queued-{index}", queue=queue).start()
        failed = await settled(await fragile.start("no luck"))
        await waits("queued-0", "say")

        families = text_string_to_metric_families(await (await client.get("/admin/metrics")).text())
        samples = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
        by_status = [samples["actorflow_runs", status] for status in ("RUNNING", "PENDING", "FAILED", "RESUMABLE")]
        assert by_status == [1, 2, 1, 0]
        assert [samples["actorflow_queue_entries", queue.name, state] for state in ("running", "waiting")] == [1, 2]
        assert samples["actorflow_nodes", "app"] == 1
        for path, text in [("", "<strong>2</strong> <span>Pending"), (f"run?id={failed.id}", "no luck")]:
            assert text in await (await client.get(f"/admin/{path}")).text()
        assert runtime.active.node_id in await (await client.get("/admin/nodes")).text()

    async with serving(adopt=False) as client:
        assert 'actorflow_runs{status="RESUMABLE"} 3.0' in await (await client.get("/admin/metrics")).text()

"""Requests made from the API's own description, with awkward values in every place."""

import asyncio
import json
import logging
import random
from collections import defaultdict
from contextlib import suppress
from urllib.parse import urlencode

import fuzzing
from web_support import TOKEN, serving
from yarl import URL

from actorflow import workflow

PAGES = ["", "run", "search", "training", "tune", "actors", "metrics"]
HEADERS = ["Authorization", "Content-Encoding", "Content-Type", "Cookie", "Host", "Last-Event-ID", "Origin", "Range"]
CALLS = [
    ("instant", [1]),
    ("approval", []),
    ("relay", []),
    ("fragile", ["no"]),
    ("weigh", [{"grams": 1, "due": "2027-01-31"}]),
]


class Requests:
    def __init__(self, document, chance):
        self.chance, self.ids, self.operations = chance, ["unknown"], []
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                body = operation.get("requestBody", {}).get("content", {}).get("application/json")
                schema = body and document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
                query = {parameter["name"]: parameter["required"] for parameter in operation["parameters"]}
                fields = schema and {name: name in schema.get("required", ()) for name in schema["properties"]}
                self.operations += [(method.upper(), path, query, fields)] * (3 if path == "/api/runs" else 1)
        filters = dict.fromkeys(["status", "name", "since", "waiting_for", "after", "before", "token"], False)
        self.operations.append(("GET", None, filters | {"id": True}, None))

    def sound(self, name):
        """What often gets past the checks, so that most requests reach the store."""
        chance = self.chance
        choices = {
            "id": self.ids[-8:],
            "after": self.ids,
            "name": ["said", "relay"],
            "topic": ["say", "answer"],
            "status": ["RUNNING", "failed,blocked", "RESUMABLE"],
            "since": ["2h", "2027-01-31"],
            "kwargs": [{}],
            "metadata": [{fuzzing.text(chance): fuzzing.value(chance)}],
            "value": [fuzzing.value(chance)],
            **{name: [True, False] for name in ("kill", "retry_failed")},
            **{
                name: [1, chance.choice(fuzzing.NUMBERS)]
                for name in ("limit", "offset", "priority", "timeout", "delay")
            },
        }
        return chance.choice(choices.get(name) or [fuzzing.text(chance)])

    def fill(self, fields):
        names = [name for name, required in fields.items() if self.chance.random() < (0.98 if required else 0.3)]
        return {name: self.sound(name) for name in names}

    def next(self):
        chance = self.chance
        method, path, parameters, fields = chance.choice(self.operations)
        query, body = self.fill(parameters), self.fill(fields or {})
        if "workflow" in body:
            body["workflow"], args = chance.choice(CALLS)
            body["args"] = chance.choice([args, [fuzzing.value(chance)]])
            body["id"] = chance.choice([f"run-{len(self.ids)}", fuzzing.text(chance)])
        for given in (query, body):
            if chance.random() < 0.25:
                given[chance.choice([*given, *given, fuzzing.text(chance)])] = fuzzing.value(chance)
        if path == "/api/run/result":  # Or it would rightly wait.
            query["timeout"] = chance.choice([0, 0.001, -1, "nan", 301, "1e-320", "x"])
        query = {name: item if isinstance(item, str) else json.dumps(item) for name, item in query.items()}
        data = json.dumps(body).encode() if fields else None
        if data and chance.random() < 0.1:
            data = chance.choice([fuzzing.damaged(chance, data), b"[" * 5000, data.decode().encode("utf-16")])
        target = f"/admin{path or '/' + chance.choice(PAGES)}?{urlencode(query, errors='surrogatepass')}"
        return method, target[:8000], data


async def ask(client, requests):
    method, target, data = request = requests.next()
    headers = {"Content-Type": "application/json"}
    async with client.request(method, URL(target, encoded=True), data=data, headers=headers) as reply:
        if reply.content_type == "text/event-stream":
            assert await reply.content.readline(), request
        elif "/api/" in target and reply.status < 500:
            answer = json.loads(await reply.text(), parse_constant=lambda name: 1 / 0)
            assert reply.ok or answer["error"]["message"], request
            requests.ids += [answer["id"]] if reply.status == 201 else []
        return reply.status, request


async def ask_with_odd_headers(client, requests):
    chance, (method, target, data) = requests.chance, requests.next()
    headers = {"Host": "a", "Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    odd = chance.choice(
        ["gzip", "end", "9" * 30, "application/json; charset=no", "[", "a:b", "\udcff", "\u00b2", "=;="]
    )
    headers |= {chance.choice(HEADERS): odd, "Content-Length": len(data or b"")}
    head = "".join(f"{name}: {item}\r\n" for name, item in headers.items())
    reader, writer = await asyncio.open_connection(client.host, client.port)
    writer.write(
        request := f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode(errors="surrogateescape") + (data or b"")
    )
    try:
        return int((await reader.readline()).split()[1]), request
    finally:
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()


async def test_no_request_gets_a_server_error_or_goes_unanswered(storage, caplog):
    answers = defaultdict(list)
    async with serving(grace=0) as client:
        document = await (await client.get("/admin/api/openapi.json")).json()
        requests = Requests(document, random.Random(fuzzing.SEED))
        for turn in range(200 * fuzzing.SCALE):
            status, request = await (ask if turn % 6 else ask_with_odd_headers)(client, requests)
            answers[status].append(request)
        assert not await workflow.find(status="BLOCKED")
    print({status: len(asked) for status, asked in sorted(answers.items())})
    assert not [asked[:5] for status, asked in answers.items() if status >= 500]
    assert answers.keys() >= {200, 201, 400, 404}
    assert not [record for record in caplog.records if record.name == "actorflow" and record.levelno >= logging.ERROR]

"""No credential of the environment or of an HTTP request reaches the store or a log."""

import asyncio
import base64
import json
import os
import pathlib
import re
import shlex
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import aiohttp
import httpx
import pytest
import requests
import sqlalchemy
from runs_support import PRELUDE, kill_managers, reaches

import actorflow as af
from actorflow import workflow
from actorflow._format.secrets import holds_secret
from actorflow._model.objects import Failure
from actorflow.exceptions import SerializationError
from actorflow.workflow._stored import decode, encode, stored_error

SECRET = "sk-a1b2" + os.urandom(6).hex()
OTHER = "sk-c3d4" + os.urandom(6).hex()


def on_disk():
    files = pathlib.Path(os.environ["ACTORFLOW_STORAGE"]).rglob("*")
    return b"".join(file.read_bytes() for file in files if file.is_file())


def is_stored(text):
    return text.encode() in on_disk()


class WrappingError(Exception):
    """As the SDKs of web services raise."""

    def __init__(self, response):
        super().__init__(f"the service said {response.status_code} to {response.request.headers['x-api-key']}")
        self.details = {"response": response}


HEADERS = {"X-Api-Key": f"{SECRET}-key", "Cookie": f"a=b; sid={SECRET}-cookie", "X-Ours": f"{SECRET}-custom"}


def address(port, user=f"me:{SECRET}-password@"):
    return f"http://{user}127.0.0.1:{port}/moved?page=2&access_token={SECRET}-query&key=hunter2"


async def with_httpx(port):
    async with httpx.AsyncClient(trust_env=False, follow_redirects=True) as client:
        response = await client.post(address(port), headers=HEADERS, data={"client_secret": f"{SECRET}-form"})
        response.raise_for_status()


async def with_aiohttp(port):
    async with aiohttp.ClientSession(raise_for_status=True) as client:
        await client.get(address(port), headers=HEADERS)


async def with_requests(port):
    with requests.Session() as session:
        session.trust_env, body = False, {"password": f"{SECRET}-json"}
        (await asyncio.to_thread(session.post, address(port), headers=HEADERS, json=body)).raise_for_status()


async def with_urllib(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        await asyncio.to_thread(opener.open, urllib.request.Request(address(port, ""), headers=HEADERS))
    except urllib.error.HTTPError as error:
        error.close()
        raise


async def with_a_wrapper(port):
    try:
        await with_httpx(port)
    except httpx.HTTPStatusError as error:
        raise WrappingError(error.response) from None


CLIENTS = {
    with_httpx: (httpx.HTTPStatusError, lambda error: (error.response.status_code, error.response.headers)),
    with_aiohttp: (aiohttp.ClientResponseError, lambda error: (error.status, error.headers)),
    with_requests: (requests.HTTPError, lambda error: (error.response.status_code, error.response.headers)),
    with_urllib: (urllib.error.HTTPError, lambda error: (error.code, error.headers)),
    with_a_wrapper: (WrappingError, lambda error: ((got := error.details["response"]).status_code, got.headers)),
}


async def answer(reader, writer):
    request = await reader.readuntil(b"\r\n\r\n")
    length = request.lower().partition(b"content-length:")[2].partition(b"\r")[0]
    await reader.readexactly(int(length or 0))
    status = f"307 Moved\r\nLocation: /?sig={SECRET}-moved" if b"/moved" in request.split()[1] else "503 Busy"
    if request.startswith(b"POST"):
        status = status.replace("307", "303")
    headers = f"Retry-After: 7\r\nSet-Cookie: sid={SECRET}-set\r\nContent-Length: 0\r\nConnection: close"
    writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode())
    writer.close()


@af.remote
async def fetch(client, port):
    await client(port)


@af.remote
async def fetch_or_error(client, port):
    try:
        await client(port)
    except Exception as error:
        return [error]


@workflow.define
async def fetching(client, port):
    await fetch_or_error.remote(client, port)
    await fetch.remote(client, port)


@pytest.mark.parametrize("client", CLIENTS)
async def test_an_http_error_keeps_its_type_and_status_but_no_credential(client, caplog):
    kind, status_of = CLIENTS[client]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with await asyncio.start_server(answer, "127.0.0.1") as server, af.Node():
            with pytest.raises(kind) as caught:
                await fetching(client, server.sockets[0].getsockname()[1])
            with pytest.raises((OSError, httpx.ConnectError)):
                await fetching(client, closed.getsockname()[1])
    status, headers = status_of(caught.value)
    assert (status, headers["Retry-After"]) == (503, "7")
    basic = base64.b64encode(f"me:{SECRET}-password".encode()).decode()
    for secret in (SECRET, "hunter2", basic):
        assert not is_stored(secret)
        assert secret not in "".join(record.getMessage() for record in caplog.records if record.name == "actorflow")


def test_a_credential_is_masked_as_a_message_escapes_it(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", password := "Zq7x\\Kp9'3mW")
    text, payload = stored_error(Failure.of(OSError(["dump", password])))
    assert "Zq7x" not in text and b"Zq7x" not in payload


def test_any_error_is_stored_without_the_environments_credentials_and_those_in_urls(monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", SECRET)
    monkeypatch.setenv("DB_PASSWORD", "subprocess")  # Also the name of the error's module.
    error = subprocess.CalledProcessError(7, ["curl", f"https://chat/bot{SECRET}/send", "ftp://me:pw@host/?page=2"])
    text, stored = stored_error(Failure.of(error))
    loaded = decode(stored)
    assert (loaded.returncode, loaded.cmd) == (7, ["curl", "https://chat/bot***/send", "ftp://me:***@host/?page=2"])
    assert SECRET not in text
    assert "subprocess" not in text


@pytest.mark.parametrize(
    ("name", "value", "text", "expected"),
    [
        ("OPENAI_API_KEY", SECRET, f"Bearer {SECRET}", True),
        ("PGPASSWORD", "hunter2", "hunter2", True),
        ("SLACK_WEBHOOK_URL", f"https://chat/{SECRET}", f"https://chat/{SECRET}", True),
        ("DATABASE_URL", f"postgres://me:{SECRET}@db/app", f"postgresql+psycopg://me:{SECRET}@db/app", True),
        ("DATABASE_URL", "postgres://me:word@db/app", "a word", False),
        ("DATABASE_URL", "postgres://me:hunter2@db/app", "hunter2", True),
        ("POSTGRES_PASSWORD", "postgres", "postgresql", False),
        ("TOKEN_URL", "https://login/token", "https://login/token", False),
        ("MAX_TOKENS", "100000000", "100000000", False),
        ("USE_AUTH", "true", "true", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, __file__, False),
        ("REGION", "eu-west-1", "eu-west-1", False),
    ],
    ids=range(12),
)
def test_what_counts_as_a_credential(monkeypatch, name, value, text, expected):
    monkeypatch.setenv(name, value)
    assert holds_secret(text) is expected


def test_code_in_a_value_needs_its_credential_but_plain_data_is_stored_as_given(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    header = f"Bearer {SECRET}"
    function, data = encode(lambda: header, "a function"), encode([header], "data")
    assert SECRET.encode() not in function
    assert decode(function)() == header
    monkeypatch.setenv("SHOP_TOKEN", OTHER)
    assert decode(data) == [header]
    with pytest.raises(SerializationError, match=r"SHOP_TOKEN, .* has another value"):
        decode(function)


@pytest.mark.parametrize("user", ["a", "an", "ann"])
def test_a_credential_that_a_client_has_encoded_is_withheld_too(monkeypatch, user):
    monkeypatch.setenv("SHOP_PASSWORD", password := f"{SECRET}/?>>> é")
    auth, url = httpx.BasicAuth(user, password), f"https://shop/?p={urllib.parse.quote_plus(password)}"
    stored = encode(lambda: (auth._auth_header, url), "a function")
    assert auth._auth_header[16:26].encode() not in stored and SECRET.encode() not in stored
    assert decode(stored)() == (auth._auth_header, url)
    monkeypatch.delenv("SHOP_PASSWORD")
    with pytest.raises(SerializationError, match="SHOP_PASSWORD"):
        decode(stored)


PEM = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
ACCOUNT = {
    "type": "service_account",
    "project_id": "shop-production-481516",
    "private_key": PEM,
    "client_email": "runner@shop-production-481516.example.com",
    "client_id": "104815162342108151623",
    "token_uri": "https://login.example.com/token",
    "auth_provider_x509_cert_url": "https://login.example.com/certs",
    "universe_domain": "example.com",
}
PARSED = {
    "strip": ("PAY_TOKEN", f" {SECRET}\n", str.strip),
    "quotes": ("PAY_TOKEN", f'"{SECRET}"', lambda value: value.strip('"')),
    "list": ("API_KEYS", f"{OTHER}, {SECRET}", lambda value: value.split(",")),
    "scheme": ("AUTHORIZATION", f"Bearer {SECRET}", str.split),
    "user": ("BASIC_AUTH", f"ann@example.com:{SECRET}", lambda value: value.split(":")),
    "pairs": ("API_KEYS", f"north={OTHER};south={SECRET}", lambda value: re.split("[=;]", value)),
    "keywords": ("DATABASE", f"host=db password='{SECRET} x'", shlex.split),
    "url": ("DATABASE_URL", f"postgresql://app:p%40{SECRET}@db/app", lambda value: sqlalchemy.make_url(value)),
    "query": ("FEED_URL", f"https://feed/?page=2&token=%2B{SECRET}", lambda value: urllib.parse.parse_qs(value)),
    "json": ("GOOGLE_CREDENTIALS", json.dumps(ACCOUNT), json.loads),
    "json list": ("API_KEYS", json.dumps([SECRET, OTHER]), json.loads),
    "json by customer": ("API_KEYS", json.dumps({"north": SECRET}), json.loads),
    "json of settings": ("SERVICES", json.dumps({"db": [{"password": SECRET, "odd": "\ud800"}]}), json.loads),
    "url in json": ("SERVICES", json.dumps({"db": {"uri": f"db://me:{SECRET}@db"}}), json.loads),
    "base64": ("ACCOUNT_KEY", base64.b64encode(json.dumps(ACCOUNT).encode()).decode(), base64.b64decode),
    "json in base64": (
        "ACCOUNT_KEY",
        base64.b64encode(json.dumps(ACCOUNT).encode()).decode(),
        lambda value: json.loads(base64.b64decode(value)),
    ),
    "hex": ("SIGNING_KEY", (bytes(range(128, 144)) + SECRET.encode()).hex(), bytes.fromhex),
    "line ends": ("PRIVATE_KEY", PEM.replace("\n", "\\n"), lambda value: value.replace("\\n", "\n")),
}


@pytest.mark.parametrize(("name", "value", "parse"), PARSED.values(), ids=PARSED)
def test_a_credential_that_a_script_has_parsed_is_withheld_too(monkeypatch, name, value, parse):
    monkeypatch.setenv(name, value)
    parsed = parse(value)
    stored = encode(lambda: parsed, "a function")
    assert SECRET.encode() not in stored
    assert decode(stored)() == parsed
    monkeypatch.delenv(name)
    with pytest.raises(SerializationError, match=name):
        decode(stored)


def test_the_harmless_parts_of_a_credential_are_neither_withheld_nor_masked(monkeypatch):
    variables = {
        "GOOGLE_CREDENTIALS": json.dumps(ACCOUNT),
        "PRIVATE_KEY": PEM,
        "BASIC_AUTH": f"ann@example.com:{SECRET}",
        "DATABASE_DSN": f"host=db.example.com dbname=shop_orders sslmode=verify-full password={SECRET}",
        "TABLES": json.dumps({"sort_key": "created_at", "auth": "kerberos-v5", "build": "0123456789abcdef0123"}),
        "SORT_KEYS": "created_at,customer_id",
        "OPTIONS": "--key=customer_id --max-tokens=100000000",
    }
    harmless = [item for name, item in ACCOUNT.items() if name != "private_key"]
    harmless += ["-----BEGIN PRIVATE KEY-----", "ann@example.com", "db.example.com", "shop_orders", "verify-full"]
    harmless += ["created_at", "kerberos-v5", "0123456789abcdef0123", "customer_id", "100000000"]
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        stored = encode(lambda: harmless, "a function")
        assert repr(harmless) in stored_error(Failure.of(ValueError(harmless)))[0]
    assert decode(stored)() == harmless


SCRIPT = """
import dataclasses

TOKEN = os.environ["SHOP_TOKEN"]
HEADERS = {"Authorization": f"Bearer {TOKEN}"}

@dataclasses.dataclass
class Receipt:
    number: int

    def token(self):
        return TOKEN

def closing_over(token):
    return lambda: token

closure = closing_over(TOKEN.encode())

@af.remote
async def order():
    note("order")
    return Receipt(1)

@af.remote(runtime_env={"env_vars": {"PASSED_ON": TOKEN}})
def use(receipt, default=TOKEN):
    gate("open")
    note({TOKEN, HEADERS["Authorization"][7:], closure().decode(), default, receipt.token(), os.environ["PASSED_ON"]})

@workflow.define
async def job():
    receipt = await order.remote()
    await workflow.publish("ordered", True)
    await use.remote(receipt)

done = workflow.run_async(job.bind(), workflow_id="a")
if os.path.exists("open"):
    af.get(done)
else:
    asyncio.run(workflow.handle("a").get("ordered"))
"""


@pytest.mark.parametrize("value", [SECRET, OTHER], ids=["same", "new"])
def test_a_scripts_credential_is_taken_from_the_environment_at_a_resume(project, value):
    project.run(PRELUDE + SCRIPT, env={"SHOP_TOKEN": SECRET})
    kill_managers()
    reaches("a", "RESUMABLE")
    project.write("open", "")
    env = {"SHOP_TOKEN": value}
    if value == SECRET:
        assert (
            "SHOP_TOKEN, which is never stored, and which is not set"
            in project.cli("workflow", "resume", "a", code=1).stderr
        )
        project.cli("workflow", "resume", "a", env=env)
    else:
        assert "has another value" in project.cli("workflow", "resume", "a", code=1, env=env).stderr
        project.python("script.py", env=env)
    reaches("a", "SUCCESSFUL")
    assert project.lines("effects") == ["order", str({value})]
    assert not is_stored(SECRET)
    assert not is_stored(OTHER)


def make_workflow(token):
    @af.remote
    async def measure():
        return len(token)

    @workflow.define
    async def made():
        return await measure.remote()

    return made


def make_step(token):
    return af.remote(mode="loop")(lambda: len(token))


async def test_what_a_modules_function_gives_to_a_workflow_is_not_stored():
    async with af.Node():
        assert await make_workflow(SECRET)() == len(SECRET)
    assert not is_stored(SECRET)


def test_a_graph_is_stored_without_the_credentials_of_its_steps_and_options(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    af.init(num_cpus=1, detach=False)
    read = af.remote(os.getenv).options(runtime_env={"env_vars": {"PASSED_ON": SECRET}})
    assert workflow.run(make_step(SECRET).bind()) == len(SECRET)
    assert workflow.run(read.bind("UNSET", "default")) == "default"
    af.shutdown()
    assert not is_stored(SECRET)


def test_a_clusters_deployment_gets_its_credentials_but_the_store_does_not(project):
    source = """
from actorflow import serve

TOKEN = os.environ.get("SHOP_TOKEN")

@serve.deployment(user_config=TOKEN, ray_actor_options={"runtime_env": {"env_vars": {"PASSED_ON": TOKEN}}})
class Shop:
    def reconfigure(self, token):
        self.token = token

    def __call__(self):
        return {TOKEN, self.token, os.environ["PASSED_ON"]}

af.init(address="auto")
assert serve.run(Shop.bind()).remote().result() == {TOKEN}
"""
    project.cli("start", "--num-cpus", "2")
    starting = "import actorflow as af; af.init(address='auto'); af.serve.start(http_options={'port': 0})"
    project.python("-c", starting)
    project.run(PRELUDE + source, env={"SHOP_TOKEN": SECRET})
    project.cli("stop")
    assert is_stored("PASSED_ON")
    assert not is_stored(SECRET)

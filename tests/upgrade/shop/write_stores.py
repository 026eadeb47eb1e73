"""Writes the stores with the old release, killing each writer in the middle of its work. See ../README.md."""

import asyncio
import base64
import json
import lzma
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psutil

# The stores are written long ago, so that on any later day the same timers are due. A schedule fires at the new year.
NEW_YEAR = datetime(2020, 1, 1, tzinfo=UTC).timestamp()
SITE = """
import socket, time
time.time = lambda real=time.time: real() - {}
socket.gethostname = lambda: "shop"
"""
SERVE_PORT = 18473  # Below those that the system hands out.


def effects():
    return [json.loads(line) for line in Path("effects").read_text().splitlines()] if Path("effects").exists() else []


async def until(condition):
    async with asyncio.timeout(60):
        while not (await value if asyncio.iscoroutine(value := condition()) else value):
            await asyncio.sleep(0.05)


async def noted(workflow_id, label):
    await until(lambda: [workflow_id, label] in [effect[:2] for effect in effects()])


async def settle():
    """Wait until nothing more is written."""
    with closing(sqlite3.connect("store.db")) as connection:
        before = None
        while before != (before := connection.execute("SELECT count(*) FROM af_log").fetchone()):
            await asyncio.sleep(2)


def start(flow, workflow_id, *args, **kwargs):
    return flow.options(workflow_id=workflow_id).start(*args, **kwargs)


async def first_deploy():
    import shop

    import actorflow as af

    async with af.Node():
        await start(shop.patches, "patched once")
        await start(shop.recovers, "resumed by a run")
        await start(shop.recovers, "being resumed")
        await start(shop.retried, "resumed in flight")
        await start(shop.changes, "changed")
        await (await start(shop.fails_twice, "resumed", waits=True)).send("mail", "kept")
        await (await start(shop.fails_twice, "failed again", waits=False)).send("mail", "kept")
        await noted("new_year@2020-01-01T00:00:00+00:00", "greet")
        await settle()


def stall_after_effect():
    """Hold two steps of actorflow's own between their effect and their record, where a kill can find them."""
    from actorflow.workflow import _bridge, _handle

    on_node, send = _bridge.on_node, _handle.Run.send

    async def stalling_on_node(*request):
        result = await on_node(*request)
        return await asyncio.Event().wait() if request[:2] == ("resume", "being resumed") else result

    async def stalling_send(run, topic, value=None, key=None):
        result = await send(run, topic, value, key)
        return await asyncio.Event().wait() if key and value == "stalled" else result

    _bridge.on_node, _handle.Run.send = stalling_on_node, stalling_send


async def start_runs(shop, workflow):
    await start(shop.simple, "finished")
    for name in ("values", "finished values"):
        await start(shop.values, name, shop.ORDER, level=shop.Level.GOLD)
    for name in ("large", "finished large"):
        await start(shop.large, name, shop.LARGE)
    for name, timeout in {"waiting": None, "timed out": shop.HOUR, "in time": shop.HOUR}.items():
        await start(shop.waits, name, timeout)
    await shop.waits.options(workflow_id="overdue", timeout=shop.HOUR).start()
    for name, duration in {"due": shop.HOUR, "not due": shop.NEVER}.items():
        await start(shop.sleeps, f"sleep {name}", duration)
        await shop.simple.options(workflow_id=f"delay {name}", delay=duration, metadata={"team": "a"}).start()
    await shop.waits.options(workflow_id="first in queue", queue=shop.one_run).start()
    await shop.simple.options(workflow_id="second in queue", queue=shop.one_run).start()
    for name, flow in {
        "draws": shop.draws,
        "unread": shop.reads,
        "recipient": shop.reads,
        "late": shop.publishes_late,
        "restarted": shop.counts,
        "patched twice": shop.patches,
        "patched in flight": shop.patched_in_flight,
        "pending saga": shop.sells,
        "blocked": shop.blocks,
        "failed": shop.fails,
        "failed together": shop.fails_together,
        "failed in child": shop.fails_in_child,
        "failed locked": shop.fails_locked,
        "failed beside": shop.fails_beside,
        "failed by a bug": shop.has_a_bug,
        "failed by a timeout": shop.times_out,
        "failed in a loop": shop.tries_again,
        "failed undo": shop.cannot_undo,
        "nightly": shop.nightly,
        **shop.greeters,
    }.items():
        await start(flow, name)
    await start(shop.sells, "undone saga", fails=True)
    for name, step in {"cancelled": "do", "killed": "do", "cleaning up": "stall"}.items():
        await start(shop.cleans_up, name, step)
    for name, graph in {
        "finished graph": shop.graph(shop.do.bind("last")),
        "failed graph": shop.flaky.bind("flaky", reference=shop.graph(shop.do.bind("last"))),
        "graph": shop.graph(workflow.wait_for_event(shop.Doorbell, "front")),
        "graph in flight": shop.stall.bind(shop.do.options(**workflow.options(checkpoint=False)).bind("unstored")),
    }.items():
        await asyncio.to_thread(workflow.run_async, graph, workflow_id=name)


async def second_deploy():
    import shop

    import actorflow as af
    from actorflow import workflow

    stall_after_effect()
    await af.Node(num_cpus=2).start()
    _printer, run, saver = shop.Printer.options(name="printer").remote(), workflow.handle, shop.Account.get("saver")
    await saver.deposit.options(key="first").remote(5)
    await saver.deposit.remote(2)
    await shop.Account.get("promised").promise.remote(1, shop.HOUR)
    shop.Account.get("promised").deposit.options(delay=shop.HOUR).remote(10)
    shop.Account.get("promised").deposit.options(delay=shop.NEVER).remote(100)
    await start_runs(shop, workflow)
    await settle()

    await run("finished values").send("go", shop.Size(1, 1))
    await run("finished large").send("go", shop.LARGE)
    for number in (1, 2):
        await run("restarted").send("add", number)
        await run("unread").send("mail", shop.Size(number, number), key=f"mail {number}")
    for name in ("resumed", "failed again"):
        await run(name).resume()
    await run("resumed in flight").resume(retry_failed=True)
    await run("changed").send("go", "sent")
    await run("cancelled").cancel()
    await run("cleaning up").cancel()
    await run("killed").kill()
    await run("waiting").fork(1, workflow_id="forked")
    await settle()

    kinds = "async", "plain", "at most once", "queued", "durable", "delayed call", "named actor", "child"
    for kind in (*kinds, "send", "get", "result", "resume"):
        await start(shop.in_flight, kind, kind)
    await noted("plain", "stalled")
    await settle()
    await start(shop.in_flight, "transaction", "transaction")  # Last, since it holds the write lock.
    await noted("transaction", "stalled")
    os.kill(os.getpid(), signal.SIGKILL)


async def send_to_a_dead_node():
    import actorflow as af

    async with af.Node(adopt=False):
        await af.workflow.handle("in time").send("go", "in time")
        await af.workflow.handle("unread").send("mail", "in the inbox")


async def fit():
    import models

    import actorflow as af

    await asyncio.to_thread(af.init, num_cpus=2)
    _fits = [asyncio.create_task(asyncio.to_thread(make().fit)) for make in (models.tuner, models.trainer)]
    await noted(None, "width 2 epoch 2")
    await noted(None, "training epoch 2")
    await settle()
    os.kill(os.getpid(), signal.SIGKILL)


async def deploy_greeter():
    import models

    import actorflow as af
    from actorflow import serve

    await asyncio.to_thread(af.init, address="auto")
    await serve.start_async(http_options={"port": SERVE_PORT})
    await serve.run_async(models.Greeter.bind("hello"), name="greeter", route_prefix="/greet")


def python(*arguments, deploy=2, killed=False):
    """With no variables but these."""
    here = Path.cwd()
    env = {"ACTORFLOW_STORAGE": f"sqlite:///{here}/store.db", "PYTHONPATH": f"{here}/site", "SHOP_DEPLOY": str(deploy)}
    code = subprocess.run([sys.executable, *arguments], env=env).returncode
    assert code == (-signal.SIGKILL if killed else 0), arguments


def kill_manager():
    asyncio.run(settle())
    with closing(sqlite3.connect("store.db")) as connection:
        [(pid,)] = connection.execute("SELECT pid FROM af_nodes WHERE role IN ('manager', 'server')")
    processes = [manager := psutil.Process(pid), *manager.children()]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=2)


def write_app():
    python(__file__, "first_deploy", deploy=1)
    python(__file__, "second_deploy", killed=True)
    python(__file__, "send_to_a_dead_node")


def write_script():
    python("report.py", "stalls", "fails", "graph")
    for workflow_id in ("stalls", "fails", "graph"):
        asyncio.run(noted(workflow_id, "send"))
    kill_manager()


def write_trials():
    python(__file__, "fit", killed=True)


def write_serve():
    python("-m", "actorflow", "start", "--num-cpus", "2")
    python(__file__, "deploy_greeter")
    kill_manager()


def checked(data):
    for private in (str(Path.home()), f'"{socket.gethostname()}"'):
        assert private.encode() not in data, f"the store mentions {private}"
    return data


def as_json(data):
    return {"base64": base64.b64encode(checked(data)).decode()}


def dump(target):
    """Every row, with the files that go with the store and the ledger of effects."""
    with closing(sqlite3.connect("store.db")) as connection:
        connection.row_factory = sqlite3.Row
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'af_%'")
        tables = {name: [*map(dict, connection.execute(f"SELECT * FROM {name}"))] for (name,) in names.fetchall()}
    del tables["af_version"], tables["af_settings"]  # The migration fills them, and one setting is a secret.
    files = {str(path): path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}
    text = json.dumps({"tables": tables, "files": files, "effects": effects()}, default=as_json)
    target.write_bytes(lzma.compress(checked(text.encode())))


def write_all(folder):
    Path("site").mkdir(exist_ok=True)
    for name, write in {"app": write_app, "script": write_script, "trials": write_trials, "serve": write_serve}.items():
        for path in (*Path().glob("store.db*"), *Path().glob("results"), *Path().glob("effects")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        Path("site/sitecustomize.py").write_text(SITE.format(time.time() - NEW_YEAR + 10))
        write()
        dump(folder / f"{name}.json.xz")


if __name__ == "__main__":
    if sys.argv[1] in globals():
        asyncio.run(globals()[sys.argv[1]]())
    else:
        write_all(Path(sys.argv[1]))

"""The process in which a manager runs one code context's workflows and detached actors."""

from __future__ import annotations

import asyncio
import gc
import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from actorflow._adoption import take_up_work
from actorflow._cluster.links import Links
from actorflow._format.errors import describe
from actorflow._hosting import close_node, open_node
from actorflow._manager.contexts import launched_with
from actorflow._manager.main import GRACE, log_to_stderr
from actorflow._model import runtime
from actorflow._model.settings import Settings
from actorflow._node.node import LocalNode
from actorflow._system import decimals, imports, output
from actorflow._transport.link import Link, Message
from actorflow.workflow._engine.runs import Runs

IDLE_LIFE = 5.0


def _capture_output(node: LocalNode, links: Links) -> None:
    """What a step prints goes to its run. The rest goes to the manager's log, and to the scripts that are attached."""
    pid = os.getpid()

    def deliver(descriptor: int, text: str) -> None:
        within = runtime.scope.get()
        if os.getpid() != pid:
            os.write(descriptor, text.encode())
        elif not getattr(within, "replaying", False):
            label = getattr(getattr(within, "spec", within), "label", "node")
            printed = output.Printed(descriptor, text, label, pid, getattr(within, "tag", None))
            node.print(printed) if node.on_own_loop() else node.post(lambda: node.print(printed))

    def show(printed: output.Printed) -> None:
        if printed.tag is None:
            links.show_to_all(printed)
            with suppress(OSError):
                os.write(2, f"({printed.label} pid={printed.pid}) {printed.text}".encode())

    output.capture(deliver)
    node.printers[:] = [show]


async def _serve(
    control: socket.socket, settings: Settings, node_id: str, route: str, app: str, alone: bool, decimal: str | None
) -> None:
    node, stop = open_node(settings, node_id), asyncio.Event()
    decimals.adopt(decimal)
    scheduler, wanted = node.dispatcher.scheduler, False

    def obey(messages: list[Message]) -> None:
        nonlocal wanted
        share, wanted, stopping = messages[-1]
        scheduler.share = min(share or scheduler.cpus, scheduler.cpus)
        node.dispatcher.wake()
        if stopping:
            stop.set()
        for _ in messages if not stop.is_set() else ():
            manager.send(("heard", None))

    manager = Link(obey, lambda: os._exit(1))  # Without its manager, its runs are as good as ownerless.
    manager.attach(control)
    node.loop.add_signal_handler(signal.SIGTERM, stop.set)
    links = node.part(Links)
    _capture_output(node, links)
    try:
        if app:
            importlib.import_module(app)
            decimals.capture()
        await links.listen()
        engine = node.part(Runs).engine
        await engine.serve(route, alone)
        if app:
            await take_up_work(node)
    except Exception as error:
        manager.send_now([("failed", describe(error))])
        await asyncio.sleep(0.2)
        raise
    gc.freeze()  # The collector need not look through SQLAlchemy again and again.
    manager.send(("ready", None))
    active_at, busy = time.monotonic(), None
    while not stop.is_set():
        if (
            wanted
            or any(part.is_busy() for part in node.parts.values() if hasattr(part, "is_busy"))
            or node.actors
            or node.calls.live
            or links.has_clients()
        ):
            active_at = time.monotonic()
        elif time.monotonic() - active_at > (0 if alone else IDLE_LIFE) + 0.3:
            stop.set()
            break
        if busy != (busy := bool(scheduler.used or scheduler.queues)):
            manager.send(("busy", busy))
        await asyncio.sleep(0.1)
    await close_node(node, GRACE)


def main() -> None:
    import uvloop

    imports.record()
    log_to_stderr()
    control = socket.socket(fileno=int(sys.argv.pop()))
    control.set_inheritable(False)
    loop = uvloop.new_event_loop()
    serving = loop.create_task(_serve(control, *launched_with()))
    while not serving.done():
        with suppress(SystemExit, KeyboardInterrupt):  # From a task that user code started.
            loop.run_until_complete(serving)
    os._exit(0)  # Threads that user code left behind must not keep it.

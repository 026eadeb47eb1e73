"""The worker process itself: it reads calls, runs them and answers."""

from __future__ import annotations

import asyncio
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from actorflow._core import imports, output, runtime
from actorflow._core.calls import CREATE, Call
from actorflow._core.execute import LoopHost, Occupant, Result, ThreadHost, run_blocking
from actorflow._core.objects import ObjectRef, Payload
from actorflow._core.peer import CANCEL, OUTPUT, READY, RESULT, RUN, Peer
from actorflow._core.segments import Segments
from actorflow._wire.link import Frames, Message, frame

_UNUSED: ObjectRef[Any] = ObjectRef()
_CHUNK = 1 << 16


class Client(runtime.Runtime):
    """A worker's way to its node. All it sends goes through one socket, and so arrives in order."""

    def __init__(self, control: socket.socket, welcome: bytes) -> None:
        self.node_id, self.job, folder, self.gpus = pickle.loads(welcome)
        self.segments = Segments(folder, prepare=lambda: None)
        self.lock = threading.RLock()
        self.peer = Peer(self.send, self._run, self._post, self.segments)
        self._control = control
        self._posted: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        for job in (self._listen, self._work_off):
            threading.Thread(target=job, name="actorflow-client", daemon=True).start()

    def send(self, message: Message) -> None:
        with self.lock:
            self._control.sendall(frame([message]))

    def _run(self, action: Callable[[], None]) -> None:
        with self.lock:
            action()

    def _post(self, action: Callable[[], None]) -> None:
        self._posted.put(action)

    def _work_off(self) -> None:
        with suppress(OSError):
            while True:
                self._run(self._posted.get())

    def _listen(self) -> None:
        frames = Frames()
        with suppress(OSError):
            while chunk := self._control.recv(_CHUNK):
                with self.lock:
                    for message in frames.feed(chunk):
                        self.peer.receive(message)
        os._exit(1)  # The node is gone.

    def submit(self, call: Call) -> None:
        with self.lock:
            self.peer.submit(call)

    def put(self, payload: Payload) -> ObjectRef[Any]:
        with self.lock:
            self.peer.put(ref := ObjectRef[Any](payload))
        return ref


class Surroundings:
    """What a task can change for the next one, and how it was."""

    def __init__(self) -> None:
        self.streams = sys.stdout, sys.stderr
        self._note()

    def _note(self) -> None:
        # `os.environ` decodes every entry to compare it, which would take longer than a short task.
        self.folder, self.variables, self.modules = os.getcwd(), dict(vars(os.environ)["_data"]), len(sys.modules)

    def restore(self) -> None:
        sys.stdout, sys.stderr = self.streams
        sys.stdout.flush()
        sys.stderr.flush()
        if os.getcwd() != self.folder:
            os.chdir(self.folder)
        if len(sys.modules) != self.modules:
            self._note()  # A module may have set variables as it loaded, and will not do so again.
        elif vars(os.environ)["_data"] != self.variables:
            os.environb.clear()
            os.environb.update(self.variables)


class Main:
    def __init__(self, calls: socket.socket, tickets: int, client: Client) -> None:
        self.socket, self.tickets, self.client = calls, tickets, client
        self.frames = Frames()
        self.occupant = Occupant()
        self.runner = asyncio.Runner(loop_factory=_new_loop)
        self.pid = os.getpid()
        self.ticket = 0
        self.running: Call | None = None
        self.actor: Call | None = None
        self.concurrent: dict[int, Call] = {}
        self.host: LoopHost | ThreadHost | None = None
        output.capture(self.print)
        self.surroundings = Surroundings()

    def print(self, descriptor: int, text: str) -> None:
        if os.getpid() != self.pid:
            os.write(descriptor, text.encode())
            return
        call = runtime.scope.get() or self.running
        self.client.send((OUTPUT, descriptor, text, getattr(call, "number", 0)))

    def interrupt(self, *_: object) -> None:
        if self.running and self.running.plan.options.is_async:
            for task in asyncio.all_tasks(loop := self.runner.get_loop()):
                loop.call_soon_threadsafe(task.cancel)
        elif self.running:
            raise KeyboardInterrupt

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.interrupt)
        self.client.send((READY,))
        while not isinstance(self.host, LoopHost) and self.read():
            pass
        if isinstance(self.host, LoopHost):
            self.runner.run(self.serve_on_loop(self.host))
        self.occupant.instance = None

    def read(self) -> bool:
        chunk = self.socket.recv(_CHUNK)
        for message in self.frames.feed(chunk):
            if message[0] == RUN:
                self.take(*message[1:])
            elif message[0] != CANCEL:
                self.client.peer.receive(message)
            elif self.host and (call := self.concurrent.get(message[1])):
                self.host.interrupt(call, False)
        return bool(chunk)

    def take(self, number: int, ticketed: bool, key: Any, args: Any, values: Any, attempt: int, tag: Any) -> None:
        peer = self.client.peer
        if type(args) is not bytes or values:
            with self.client.lock:  # Even for a call that was taken back, so that its loans are returned.
                args, values = peer.decode(args), [(place, ObjectRef(peer.decode(wire))) for place, wire in values]
        if ticketed:
            if self.ticket < number:
                try:
                    self.ticket = int.from_bytes(os.read(self.tickets, 8), sys.byteorder)
                except BlockingIOError:
                    return
            if self.ticket != number:
                return
        call = Call(plan := peer.plan(key), args, _UNUSED)
        call.number, call.deps, call.attempt, call.tag = number, values, attempt, tag
        if plan.kind == CREATE:
            self.actor = call
            if plan.options.is_async:
                self.host = self.runner.run(self.make_loop_host())
            elif plan.options.max_concurrency > 1:
                self.host = ThreadHost(self.answer, lambda action: action())
        call.lends = (self.actor or call).plan.lends
        if self.host:
            self.concurrent[number] = call
            self.host.start([call])
            return
        self.running = call
        result = run_blocking(self.occupant, call, self.runner)
        self.running = None
        self.answer(call, result)

    def answer(self, call: Call, result: Result) -> None:
        if os.getpid() != self.pid:
            os._exit(0)  # The call forked, and this is its child.
        self.concurrent.pop(call.number, None)
        clean = True
        try:
            if self.actor:
                sys.stdout.flush()
                sys.stderr.flush()
            else:
                self.surroundings.restore()
        except (OSError, ValueError):  # It closed a standard stream, or removed its working directory.
            clean = self.actor is not None
        with self.client.lock:
            self.client.send(
                (RESULT, call.number, result if type(result) is bytes else self.client.peer.encode(result))
            )
        if not clean:
            output.capture(self.print)
            with suppress(OSError):
                os.chdir(self.surroundings.folder)
                self.surroundings = Surroundings()

    async def make_loop_host(self) -> LoopHost:
        return LoopHost(self.answer)

    async def serve_on_loop(self, host: LoopHost) -> None:
        loop, ended, left = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        loop.add_reader(self.socket, lambda: None if self.read() else ended.set())
        await ended.wait()
        loop.remove_reader(self.socket)
        host.close(60, left.set)  # The node kills us long before that.
        await left.wait()


def _new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


def main() -> None:
    calls, control, tickets = descriptors = [int(argument) for argument in sys.argv[1:4]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    imports.record()
    runtime.active = client = Client(socket.socket(fileno=control), bytes.fromhex(sys.argv[4]))
    del sys.argv[1:]
    with socket.socket(fileno=calls) as connection, suppress(ConnectionError):
        Main(connection, tickets, client).serve()

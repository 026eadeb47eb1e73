"""The worker process itself: it reads calls, runs them and answers."""

from __future__ import annotations

import asyncio
import os
import pickle
import queue
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from actorflow._execution.backends import LoopBackend, ThreadBackend
from actorflow._execution.process_state import Surroundings
from actorflow._execution.runner import CallRunner, Result, cancel_leftovers, run_blocking, run_until
from actorflow._model import runtime
from actorflow._model.calls import CREATE, Call
from actorflow._model.objects import Failure, ObjectRef, Payload
from actorflow._system import decimals, imports, output
from actorflow._system.segments import Segments
from actorflow._transport.link import Frames, Message, frame
from actorflow._transport.peer import CANCEL, DIRECT, OUTPUT, READY, RESULT, RUN, SMALL, TICKETED, WELCOME, Peer

_UNUSED: ObjectRef[Any] = ObjectRef()
_CHUNK = 1 << 16
_STAY_AWAKE = 0.0002


class Client(runtime.Runtime):
    """A worker's way to its node. All it sends goes through one socket, and so arrives in order."""

    def __init__(self, control: socket.socket, welcome: bytes) -> None:
        self.node_id, self.site_id, self.job, folder, self.gpus, decimal_settings = pickle.loads(welcome)
        decimals.adopt(decimal_settings)
        self.segments = Segments(folder, prepare=lambda: None)
        self.lock = threading.RLock()
        self.quiet = False  # A call came over a direct line, and nothing has been sent since.
        self.peer = Peer(self.send, self._run, self.post, self.segments)
        self._control = control
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        for job in (self._listen, self._work_off):
            threading.Thread(target=job, name="actorflow-client", daemon=True).start()

    def send(self, message: Message) -> None:
        with self.lock:
            self.quiet = False
            self._control.sendall(frame([message]))

    def _run(self, action: Callable[[], object]) -> None:
        with self.lock:
            action()

    def post(self, action: Callable[[], object]) -> None:
        self._posted.put(action)

    def _work_off(self) -> None:
        with suppress(OSError):
            while True:
                self._run(self._posted.get())

    def _listen(self) -> None:
        frames = Frames()
        try:
            while chunk := self._control.recv(_CHUNK):
                with self.lock:
                    for message in frames.feed(chunk):
                        self.peer.receive(message)
        finally:
            os._exit(1)  # The node is gone, or we can no longer hear it.

    def submit(self, call: Call) -> None:
        call.parent = call.parent or self.resident
        with self.lock:
            self.peer.submit(call)

    def call_back(self, action: Callable[[], None]) -> None:
        # Not on the thread that brought the value: if a callback waited there, no other could arrive.
        threading.Thread(target=action, name="actorflow-callback", daemon=True).start()

    def put(self, payload: Payload) -> ObjectRef[Any]:
        with self.lock:
            self.peer.put(ref := ObjectRef[Any](payload))
        return ref


class Main:
    def __init__(self, calls: socket.socket, tickets: int, client: Client) -> None:
        self.socket, self.tickets, self.client = calls, tickets, client
        self.frames = Frames()
        self.occupant = CallRunner()
        self.runner = asyncio.Runner(loop_factory=_new_loop)
        self.pid = os.getpid()
        self.ticket = 0
        self.latest = 0  # The number of the last call that the main thread ran.
        self.running: Call | None = None
        self.actor: Call | None = None
        self.concurrent: dict[int, Call] = {}
        self.backend: LoopBackend | ThreadBackend | None = None
        self.exiting = self.in_a_hurry = False
        self.poller = select.poll()
        self.poller.register(calls, select.POLLIN)
        self.capture()
        signal.signal(signal.SIGINT, self.interrupt)
        self.surroundings = Surroundings()

    def capture(self) -> None:
        output.capture(self.print)
        self.streams = sys.stdout, sys.stderr

    def print(self, descriptor: int, text: str) -> None:
        if os.getpid() != self.pid:
            os.write(descriptor, text.encode())
            return
        self.client.send((OUTPUT, descriptor, text, getattr(runtime.scope.get(), "number", self.latest)))

    def interrupt(self, *_: object) -> None:
        if self.running and self.running.spec.options.is_async:
            for task in asyncio.all_tasks(loop := self.runner.get_loop()):
                loop.call_soon_threadsafe(task.cancel)
        elif self.running:
            raise KeyboardInterrupt

    def serve(self) -> None:
        self.client.send((READY,))
        while not isinstance(self.backend, LoopBackend) and self.handle(self.wait_for_calls()):
            pass
        if isinstance(self.backend, LoopBackend):
            self.serve_on_loop(self.backend)
        self.occupant.instance = None

    def wait_for_calls(self) -> bytes:
        """Waking a sleeping CPU takes longer than a short call, so while calls come that quickly we stay awake."""
        began = time.perf_counter()
        if self.in_a_hurry:
            while not self.poller.poll(0) and time.perf_counter() - began < _STAY_AWAKE:
                os.sched_yield()
        chunk = self.socket.recv(_CHUNK)
        self.in_a_hurry = not self.backend and time.perf_counter() - began < _STAY_AWAKE
        return chunk

    def handle(self, chunk: bytes) -> bool:
        for message in self.frames.feed(chunk):
            if message[0] == RUN:
                self.take(*message[1:])
            elif message[0] != CANCEL:
                with self.client.lock:
                    self.client.peer.receive(message)
            elif self.backend and (call := self.concurrent.get(message[1])):
                self.backend.interrupt(call, False)
        return bool(chunk)

    def take(
        self, number: int, manner: int, key: Any, args: Any, values: Any, attempt: int, tag: Any, trace: Any
    ) -> None:
        if self.exiting:
            return
        peer = self.client.peer
        if type(args) is not bytes or values:
            with self.client.lock:  # Even for a call that was taken back, so that its loans are returned.
                args, values = peer.decode(args), [(place, ObjectRef(peer.decode(wire))) for place, wire in values]
        if manner == TICKETED:
            if self.ticket < number:
                try:
                    self.ticket = int.from_bytes(os.read(self.tickets, 8), sys.byteorder)
                except BlockingIOError:
                    return
            if self.ticket != number:
                return
        call = Call(spec := peer.spec(key), args, _UNUSED)
        call.number, call.deps, call.attempt, call.tag, call.trace = number, values, attempt, tag, trace
        if spec.kind == CREATE:
            self.actor = self.client.resident = call
            if spec.options.is_async:
                self.backend = self.runner.run(self.make_loop_host())
            elif spec.options.max_concurrency > 1:
                self.backend = ThreadBackend(self.answer, lambda action: action())
        call.lends = (self.actor or call).spec.lends
        if self.backend:
            self.concurrent[number] = call
            self.backend.start([call])
            return
        self.running = self.client.resident = call
        self.latest, self.client.quiet = number, manner == DIRECT
        result = run_blocking(self.occupant, call, self.runner)
        self.running, self.client.resident = None, self.actor
        self.answer(call, result)

    def answer(self, call: Call, result: Result) -> None:
        if self.actor:
            self.concurrent.pop(call.number, None)
            call.args, call.deps = b"", ()  # The constructor's call is kept, and the refs in it should not be.
            if type(result) is Failure and result.kind in (Failure.EXIT, Failure.QUIT):
                self.exiting = True  # The calls that were sent ahead must not run.
        else:
            self.surroundings.restore()
            sys.stdout, sys.stderr = self.streams
        try:
            self.streams[0].flush()
            self.streams[1].flush()
        except ValueError:  # The call closed or detached one.
            if not self.actor:
                self.capture()
        with self.client.lock:
            if type(result) is not bytes:
                self.client.send((RESULT, call.number, self.client.peer.encode(result)))
            elif self.client.quiet and len(result) <= SMALL:
                self.socket.sendall(frame([(RESULT, call.number, result)]))
            else:
                self.client.send((RESULT, call.number, result))

    async def make_loop_host(self) -> LoopBackend:
        return LoopBackend(self.answer)

    def serve_on_loop(self, backend: LoopBackend) -> None:
        loop = self.runner.get_loop()
        ended, left = loop.create_future(), loop.create_future()  # Not tasks, which the actor could cancel.

        def read() -> None:
            if not self.handle(self.socket.recv(_CHUNK)):
                loop.remove_reader(self.socket)
                ended.set_result(None)

        loop.add_reader(self.socket, read)
        run_until(ended)
        backend.close(60, lambda: left.set_result(None))  # The node kills us long before that.
        run_until(left)
        cancel_leftovers(loop)


def _new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


def main() -> None:
    calls, control, tickets = descriptors = [int(argument) for argument in sys.argv[1:4]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    imports.record()
    runtime.active = client = Client(socket.socket(fileno=control), bytes.fromhex(os.environ.pop(WELCOME)))
    del sys.argv[1:]
    with socket.socket(fileno=calls) as connection, suppress(ConnectionError):
        Main(connection, tickets, client).serve()

"""A worker process, as its node sees it.

Calls can be sent ahead of the one that is running. Each of those needs a ticket, which the worker reads from a pipe
just before it starts the call. The node takes calls back by reading the tickets itself. The kernel gives each ticket
to one reader, so this is exact even while the worker holds the GIL, and after a crash it tells which call was running.
"""

from __future__ import annotations

import array
import asyncio
import functools
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from actorflow._execution.direct_channel import DirectChannel
from actorflow._execution.runner import Result
from actorflow._model.calls import Call, CallSpec
from actorflow._model.objects import Failure
from actorflow._model.options import RuntimeEnv
from actorflow._scheduling.scheduler import UNIT, Allocation
from actorflow._system import decimals, janitor
from actorflow._system.output import Printed
from actorflow._transport.link import Link, Message
from actorflow._transport.peer import ALONE, CANCEL, OUTPUT, READY, RESULT, RUN, SMALL, TICKETED, WELCOME, Peer
from actorflow.exceptions import WorkerCrashedError

if TYPE_CHECKING:
    from actorflow._node.actors import Actor
    from actorflow._node.node import LocalNode

# Their tickets fill 4,096 bytes, the most that Linux writes to a pipe in one piece.
MAX_PIPELINE = 512 if sys.platform == "linux" else 64
_DEEP = 120
CANCEL_GRACE = 3.0
_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")


class Setup(NamedTuple):
    """What is fixed when a worker starts."""

    env: RuntimeEnv | None
    threads: int
    gpus: tuple[str, ...]

    @classmethod
    def of(cls, call: Call, allocation: Allocation) -> Setup:
        return cls(call.spec.options.runtime_env, allocation.needs.cpu // UNIT or 1, tuple(allocation.gpus))


class WorkerOwner(Protocol):
    def call_ended(self, call: Call, result: Result) -> None: ...

    def calls_returned(self, calls: list[Call]) -> None:
        """These were sent ahead and taken back. They never started."""

    def worker_progressed(self, worker: Worker, results: int) -> None: ...

    def can_spare(self, worker: Worker) -> bool:
        """Whether nothing waits for this idle worker, so that it can be put on a direct line."""

    def call_joined(self, worker: Worker, call: Call) -> None:
        """This call was started over the line, and is still running."""

    def worker_died(self, worker: Worker, how: str, interrupted: list[Call]) -> None: ...


class Worker:
    allocation: Allocation | None = None
    actor: Actor | None = None
    serial = True  # It runs one call at a time.
    ready = False
    retired = False  # It takes no more calls.
    window = 1
    _quiet = False  # It has sent nothing but small results since it was last given calls.
    progressed_at = 0.0

    def __init__(self, node: LocalNode, setup: Setup, employer: WorkerOwner) -> None:
        self.node, self.setup, self.employer = node, setup, employer
        self.calls: dict[int, Call] = {}
        self.served: dict[str, int] = {}
        self.exited: asyncio.Future[None] = node.loop.create_future()
        self._sent = 0
        self._label = "worker"
        self._code: int | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._start_process()
        self._peer = Peer(self._send, node.post, node.post, node.segments)
        self._peer.on_call = self._submitted
        self._outbox: list[Message] | None = None
        node.workers.add(self)

    def _start_process(self) -> None:
        node, (env, threads, gpus) = self.node, self.setup
        env = (env or RuntimeEnv()).on(node.copies)
        variables = {f"{library}_NUM_THREADS": str(threads) for library in _THREAD_COUNTS}
        variables |= {"VECLIB_MAXIMUM_THREADS": str(threads), **os.environ}
        if node.has_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        node.janitor.start()
        (calls, their_calls), (control, their_control) = socket.socketpair(), socket.socketpair()
        their_control.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20
        )  # Room for the results of a full pipeline.
        self._tickets_out, self._tickets_in = os.pipe()
        os.set_blocking(self._tickets_out, False)
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        theirs = (their_calls.fileno(), their_control.fileno(), self._tickets_out)
        welcome = pickle.dumps((node.node_id, node.site_id, node.job, node.segments.folder, gpus, decimals.settings))
        try:
            self.process = janitor.start_python(
                "actorflow._execution.worker_main",
                list(map(str, theirs)),
                path=[*env.roots(), *sys.path],
                cwd=env.working_dir,
                env=variables | dict(env.env_vars) | {WELCOME: welcome.hex()},
                pass_fds=theirs,
                stdout=their_out,
                stderr=their_err,
            )
        except BaseException:
            calls.close(), control.close()  # type: ignore[func-returns-value]
            for descriptor in (out, err, self._tickets_in, self._tickets_out):
                os.close(descriptor)
            raise
        finally:
            their_calls.close(), their_control.close()  # type: ignore[func-returns-value]
            os.close(their_out), os.close(their_err)  # type: ignore[func-returns-value]
        node.janitor.adopt(self.process, lambda code: node.post(functools.partial(self._process_exited, code)))
        # Two sockets, so that a failed write to a dead worker does not throw away the results it had sent.
        self._calls_link, self._control = Link(self._receive, lambda: None), Link(self._receive, self._control_closed)
        self._calls_socket = calls.dup()
        self._calls_socket.setblocking(False)
        self._calls_link.attach(calls)
        self._control.attach(control)
        self._pipes = {1: out, 2: err}
        for descriptor, pipe in self._pipes.items():
            os.set_blocking(pipe, False)
            node.loop.add_reader(pipe, self._read_pipe, descriptor)

    def _send(self, message: Message) -> None:
        if self._outbox is None:
            self._control.send(message)
        else:  # Code has to arrive before the call that uses it.
            self._outbox.append(message)

    def start(self, calls: Sequence[Call]) -> None:
        peer, tickets = self._peer, array.array("Q")
        outbox = self._outbox = []
        self._quiet = True
        for call in calls:
            number = call.number = self._sent = self._sent + 1
            call.backend = self
            if ticketed := TICKETED if self.serial and self.calls else ALONE:
                tickets.append(number)
            self.calls[number] = call
            args = call.args if type(call.args) is bytes else peer.encode(call.args)
            values = call.deps and [(place, peer.encode(ref._outcome or b"")) for place, ref in call.deps]
            key = peer.key(call.spec)
            outbox.append((RUN, number, ticketed, key, args, values, call.attempt, call.tag, call.trace))
            if call.spec.timeout is not None and self.ready and not ticketed:
                self.node.calls.started(call)
        self._outbox = None
        if tickets:
            os.write(self._tickets_in, tickets)
        self._calls_link.send_now(outbox)

    def take_back(self) -> list[Call]:
        try:
            tickets = array.array("Q", os.read(self._tickets_out, 8 * MAX_PIPELINE * 2))
        except BlockingIOError:
            return []
        calls = [self.calls.pop(number) for number in tickets]
        for call in calls:
            call.backend = None
            call.stop_timer()
        if calls:
            self.employer.calls_returned(calls)
            self.node.later(functools.partial(self.employer.worker_progressed, self, 0))
        return calls

    def interrupt(self, call: Call, force: bool) -> None:
        if not self.serial:
            return self._calls_link.send((CANCEL, call.number))
        if self._code is not None or call in self.take_back() or self.actor:
            return None
        if call.number == next(reversed(self.calls)):  # Otherwise its result is already on the way.
            self.retired = True
            if force or not self.ready:
                return self.kill()
            self.process.send_signal(signal.SIGINT)
            self._kill_in(CANCEL_GRACE)
        return None

    def _receive(self, messages: list[Message]) -> None:
        results, calls, ended, node = 0, self.calls, self.employer.call_ended, self.node
        with node.turn:
            awaited = len(calls) == 1 and next(iter(calls.values())).ref is node.awaited
            for message in messages:
                kind = message[0]
                if kind == RESULT:
                    results += 1
                    result = message[2]
                    ended(calls.pop(message[1]), result if type(result) is bytes else self._peer.decode(result))
                elif kind == OUTPUT:
                    self._print(message[1], message[2], calls.get(message[3]))
                elif kind == READY:
                    self.ready = True
                else:
                    self._peer.receive(message)
                self._quiet = self._quiet and kind == RESULT and type(result) is bytes and len(result) <= SMALL
            if calls and (head := next(iter(calls.values()))).spec.timeout is not None:
                self.node.calls.started(head)
            if results and not awaited:
                self.employer.worker_progressed(self, results)
        if len(calls) > _DEEP and results and self.serial and self._quiet:
            # Waking us for each result would cost the worker more than the calls do, and it has plenty to go on with.
            self._control.listen(False)
            node.loop.call_later(0.001, self._control.listen, True)
        if results and awaited and not self._open_line():
            with node.turn:
                self.employer.worker_progressed(self, results)

    def _open_line(self) -> bool:
        if self.calls or self.retired or not (self.serial and self._quiet and self.employer.can_spare(self)):
            return False
        self._calls_link.listen(False)
        self.node.turn.line = DirectChannel(self.node, self, self._calls_socket)
        return True

    def line_closed(self, call: Call | None) -> None:
        self.node.turn.line = None
        self._calls_link.listen(True)
        if call:
            self.calls[call.number], call.backend, call.ref._state = call, self, call
            self.node.calls.live.add(call)
            self.employer.call_joined(self, call)
        else:
            self.employer.worker_progressed(self, 0)

    def next_number(self) -> int:
        self._sent += 1
        return self._sent

    def knows(self, spec: CallSpec) -> bool:
        return self._peer.has_sent(spec)

    def _close_line(self) -> None:
        if line := self.node.turn.line:
            line.close()

    def _submitted(self, call: Call, parent: int) -> None:
        call.parent, call.caller = self.calls.get(parent), self.actor or self
        self.node.calls.accept(call)

    def _print(self, descriptor: int, text: str, call: Call | None) -> None:
        if self.actor or call:
            self._label = self.actor.label if self.actor else call.spec.label if call else ""
        self.node.print(Printed(descriptor, text, self._label, self.process.pid, call and call.tag))

    def _read_pipe(self, descriptor: int) -> bool:
        """Pass on what was written past `sys.stdout`, by C code or a subprocess."""
        try:
            data = os.read(self._pipes[descriptor], 1 << 20)
        except BlockingIOError:
            return False
        if data:
            self._print(descriptor, data.decode(errors="backslashreplace"), next(iter(self.calls.values()), None))
        else:
            self.node.loop.remove_reader(self._pipes[descriptor])
            if not self.actor and not self.retired:  # A task closed it, and the next one's output would be lost.
                self.retired = True
                if not self.calls:
                    self.close(1)
        return bool(data)

    def close(self, grace: float, done: Callable[[], object] | None = None) -> None:
        """Ask it to leave, and kill it after `grace` seconds."""
        self._close_line()
        self.retired = True
        if done:
            self.exited.add_done_callback(lambda _: done())
        if self._code is None:
            self.take_back()
            self._calls_socket.close()
            self._calls_link.close()
            self._kill_in(grace)

    def kill(self) -> None:
        self.retired = True
        if self.process.returncode is None:
            janitor.kill_group(self.process.pid)

    def _kill_in(self, delay: float) -> None:
        self._set_deadline(delay, self.kill)

    def _set_deadline(self, delay: float, action: Callable[[], None]) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.node.loop.call_later(delay, action)

    def _control_closed(self) -> None:
        self.retired = True
        self._close_line()
        if self._code is None:
            self._kill_in(1)  # Most likely it is exiting, and its own exit code says more than our SIGKILL.
        else:
            self._bury()

    def _process_exited(self, code: int) -> None:
        self._code, self.retired = code, True
        if self._control.closed:
            self._bury()
        else:  # Read its last results first. A descendant that left its group could keep the socket open.
            self._set_deadline(1, self._control.abort)

    def _bury(self) -> None:
        if self.exited.done():
            return
        assert self._code is not None
        self.exited.set_result(None)
        if self._deadline:
            self._deadline.cancel()
        for descriptor, pipe in self._pipes.items():
            self._read_pipe(descriptor)
            self.node.loop.remove_reader(pipe)
            os.close(pipe)
        self.take_back()
        os.close(self._tickets_in)
        os.close(self._tickets_out)
        self._calls_socket.close()
        self._calls_link.abort()
        self.node.workers.discard(self)
        self.node.segments.drop_unsent(self.process.pid)
        how = f"(pid {self.process.pid}) {janitor.describe_exit(self._code)}"
        self._peer.close(Failure.of(WorkerCrashedError(f"the worker {how}")))
        interrupted, self.calls = list(self.calls.values()), {}
        self.employer.worker_died(self, how, interrupted)
        # Only the cycle collector can free this object, and an actor's unheard error is logged when that is freed.
        self.actor, self.employer = None, self.node.dispatcher

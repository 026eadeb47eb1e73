"""A direct line between a blocking caller and a worker.

For a thread that makes one short call and waits for it, most of the time goes in waking the node's thread and being
woken by it. So when such a call ends and nothing else wants the worker, the node lends the worker to its threads: they
write the next call to its socket and read the answer themselves.

Only a call that ends quickly and quietly with a small value is settled that way. Before the node does anything at all
it closes the line, and takes over the call that is on it as if it had started that call itself.
"""

from __future__ import annotations

import select
import socket
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from actorflow._model.calls import METHOD, TASK, Call
from actorflow._model.objects import ObjectRef
from actorflow._model.observing import observers
from actorflow._transport.link import Frames, frame
from actorflow._transport.peer import DIRECT, RUN, SMALL

if TYPE_CHECKING:
    from actorflow._execution.worker import Worker
    from actorflow._node.node import LocalNode

_LIFE = 0.02  # The longest that a call which nobody waits for goes unnoticed by the node.
_PATIENCE_MS = 1


class DirectChannel:
    """`send`, `collect` and `watch` are for any thread, and the rest for the node's loop."""

    def __init__(self, node: LocalNode, worker: Worker, connection: socket.socket) -> None:
        self._node, self._worker, self._socket = node, worker, connection
        self._lock = threading.Lock()
        self._call: Call | None = None
        self._open = True
        self._timer = node.loop.call_later(_LIFE, self.close)

    def _suits(self, call: Call) -> bool:
        spec, worker = call.spec, self._worker
        if call.deps or call.parent or call.tag or type(call.args) is not bytes or len(call.args) > SMALL:
            return False
        if spec.timeout is not None or spec.returns != 1 or call.trace or call.trail or observers:
            return False
        if worker.actor:
            return spec.kind == METHOD and call.about is not None and call.about._state is worker.actor
        return (
            spec.kind == TASK
            and worker.allocation is not None
            and worker.allocation.needs == spec.needs
            and worker.knows(spec)
        )

    def send(self, call: Call) -> bool:
        with self._lock:
            if not self._open or self._call or not self._suits(call):
                return False
            call.number = self._worker.next_number()
            data = frame([(RUN, call.number, DIRECT, call.spec.key, call.args, (), 1, None, None)])
            call.ref._owner = self  # type: ignore[assignment]
            try:
                self._call = call  # Python raises KeyboardInterrupt only after a call, so never between these two.
                self._socket.send(data)
            except OSError:  # The worker has died.
                self._call = call.ref._owner = None
            return self._call is not None

    def collect(self, ref: ObjectRef[Any]) -> bool:
        """Wait a moment for the answer to `ref`. False if it is for the node to bring."""
        with suppress(ValueError):  # The socket has been closed.
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            poller.poll(_PATIENCE_MS)
        with self._lock:
            if self._call and self._call.ref is ref:
                self._read_answer(self._call)
        return ref._outcome is not None

    def _read_answer(self, call: Call) -> None:
        # It stays in the socket until the ref has it, so that Ctrl-C at any point loses nothing.
        with suppress(OSError):
            answers = Frames().feed(self._socket.recv(2 * SMALL, socket.MSG_PEEK))
            if call.ref._outcome is not None or (answers and call.ref._settle_unwatched(answers[0][2])):
                self._socket.recv(2 * SMALL)
        if call.ref._outcome is not None:
            self._call = call.ref._owner = None

    def watch(self, ref: ObjectRef[Any]) -> None:
        self._node.post(self.close)

    def close(self) -> None:
        if not self._open:
            return
        with self._lock:
            self._open = False
            if self._call:
                self._read_answer(self._call)
            call, self._call = self._call, None
        self._timer.cancel()
        if call:
            call.ref._owner = None
        self._worker.line_closed(call)

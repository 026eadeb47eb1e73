"""The conversation between two processes that share refs: a worker and its node, or two nodes.

Each mention of a ref in a message is a loan. The lender holds the ref until the borrower has returned as many loans
as it got, which it does when its own copy is collected. A call goes to the home of the ref that it is about, and its
results then live there.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from pickle import PickleBuffer
from typing import Any

from actorflow._execution.runner import Result
from actorflow._model import objects
from actorflow._model.calls import SERVICE, Call, CallSpec, Code, SpecKey
from actorflow._model.objects import Failure, ObjectRef, SerializedValue
from actorflow._system.segments import Segment, Segments
from actorflow._transport.link import MAX_FRAME, Message
from actorflow.exceptions import ObjectLostError

DEFINE, FORGET, SUBMIT, PUT, WATCH, VALUE, RELEASE, RUN, CANCEL, READY, RESULT, OUTPUT, DROP, HEARTBEAT = range(14)
# The variable that tells a new worker about its node. Other users could read its command line.
WELCOME = "ACTORFLOW_WELCOME"
# How a call comes to a worker: as its only one, sent ahead with a ticket, or over a direct line.
ALONE, TICKETED, DIRECT = range(3)
SMALL = 2000  # A message with a payload of this size crosses a socket in one piece, on macOS too.
_MAX_CODES = 1000

Post = Callable[[Callable[[], None]], None]


class _Loan:
    __slots__ = ("count", "number", "peer")

    def __init__(self, peer: Peer, number: int) -> None:
        self.peer, self.number, self.count = peer, number, 1

    def __del__(self) -> None:
        self.peer.post(functools.partial(self.peer.send, (RELEASE, self.number, self.count)))


class Peer:
    """Not thread-safe: `run` and `post` lead to wherever its owner uses it, and `post` is safe in a finalizer."""

    def __init__(
        self, send: Callable[[Message], None], run: Post, post: Post, segments: Segments, *, is_node: bool = False
    ) -> None:
        self.send, self.run, self.post, self.segments = send, run, post, segments
        # Another node cannot see our segments, and may outlive us.
        self.is_node = is_node
        self.on_call: Callable[[Call, int], None] = lambda call, parent: None
        self.gone: Failure | None = None
        self._lent: dict[int, tuple[ObjectRef[Any], int]] = {}
        self._asked_for: set[int] = set()
        self._awaited: dict[int, ObjectRef[Any]] = {}
        # A large value crosses to a node once, and is kept there for as long as the sender has it.
        self._copied: dict[str, weakref.finalize[[], Segment]] = {}
        self._copies: dict[str, Segment] = {}
        self._defined: set[bytes] = set()
        self._codes: dict[bytes, Code] = {}
        self.spec = functools.lru_cache(maxsize=256)(self._make_spec)

    def _lend(self, ref: ObjectRef[Any]) -> int:
        number = ref._identify()
        self._lent[number] = ref, self._lent.get(number, (ref, 0))[1] + 1
        return number

    def _borrow(self, number: int) -> ObjectRef[Any]:
        ref = objects.known(number)
        if ref is None:
            ref = ObjectRef()
            self._move_owner(ref, number)
            if self.is_node:
                self._watch(ref)
        elif ref._owner is self and ref._keep:
            ref._keep.count += 1
        else:
            self.send((RELEASE, number, 1))
        return ref

    def _move_owner(self, ref: ObjectRef[Any], number: int = 0) -> int:
        number = ref._identify(number)
        ref._owner, ref._keep = self, _Loan(self, number)
        return number

    def encode(self, result: Result) -> Any:
        if isinstance(result, bytes):
            return result
        if isinstance(result, list):
            return [self.encode(item) for item in result]
        if isinstance(result, Failure):
            result.seen()
            return self.encode(result.payload), result.kind, result.label
        segment, numbers = result.segment, [self._lend(ref) for ref in result.refs]
        if segment and self.is_node:
            return result.data, numbers, segment.path, self._parts_to_copy(segment)
        return result.data, numbers, segment and segment.path, segment and segment.sizes

    def decode(self, wire: Any) -> Any:
        if isinstance(wire, bytes):
            return wire
        if isinstance(wire, list):
            return [self.decode(item) for item in wire]
        if len(wire) == 3:
            return Failure(self.decode(wire[0]), wire[1], wire[2])
        data, numbers, path, parts = wire
        refs = [self._borrow(number) for number in numbers]
        if path and self.is_node:
            return SerializedValue(data, refs, self._copy_of(path, parts))
        return SerializedValue(data, refs, path and self.segments.adopt(path, parts))

    def _parts_to_copy(self, segment: Segment) -> list[PickleBuffer] | None:
        if (path := segment.path) in self._copied or self.gone or sum(segment.sizes) >= MAX_FRAME:
            return None
        parts = list(map(PickleBuffer, segment.views()))  # Being read-only, they arrive as bytes.
        self._copied[path] = weakref.finalize(segment, functools.partial(self.post, lambda: self._drop(path)))
        self._copied[path].atexit = False
        return parts

    def _copy_of(self, path: str, parts: list[bytes] | None) -> Segment:
        try:
            if parts is not None:
                self._copies[path] = self.segments.write(parts[:1], parts[1:])
            if path not in self._copies:
                raise ObjectLostError(
                    f"a large value could not be copied to this node; the most is {MAX_FRAME:,} bytes"
                )
        except Exception:
            self.send((DROP, path))  # So that the next mention brings it again.
            raise
        return self._copies[path]

    def _drop(self, path: str) -> None:
        if self._copied.pop(path, None) is not None:
            self.send((DROP, path))

    def _on_drop(self, path: str) -> None:
        self._copies.pop(path, None)
        if finalizer := self._copied.pop(path, None):
            finalizer.detach()

    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def has_sent(self, spec: CallSpec) -> bool:
        return spec.key[1] in self._defined

    def key(self, spec: CallSpec) -> SpecKey:
        """The plan's key, after sending its code if the other side lacks it."""
        key = spec.key
        if key[1] and key[1] not in self._defined:
            assert spec.code
            if len(self._defined) >= _MAX_CODES:
                self._defined.clear()
                self.send((FORGET,))
            self._defined.add(key[1])
            self.send((DEFINE, key[1], self.encode(spec.code.payload())))
        return key

    def _make_spec(self, key: SpecKey) -> CallSpec:
        return CallSpec.from_key(key, self._codes[key[1]] if key[1] else None)

    def submit(self, call: Call) -> None:
        """Hand a call over for good."""
        if self.gone:
            return call.settle(self.gone)
        key, args = self.key(call.spec), self.encode(call.args)
        deps = [(place, self._lend(ref)) for place, ref in call.deps]
        refs = (call.ref, *call.extra_refs)
        numbers = [self._move_owner(ref) for ref in refs]
        wanted = self.is_node or call.spec.kind == SERVICE or call.ref._waiters is not None
        if wanted:
            self._awaited.update(zip(numbers, refs, strict=True))
        about = call.about._id if call.about and call.about._owner is self else 0
        parent = call.parent.number if call.parent and not self.is_node else 0
        return self.send((SUBMIT, key, args, deps, numbers, about, parent, call.tag, call.trace, wanted))

    def put(self, ref: ObjectRef[Any]) -> None:
        """Hand a value over for good."""
        assert ref._outcome is not None
        self.send((PUT, self._move_owner(ref), self.encode(ref._outcome)))

    def watch(self, ref: ObjectRef[Any]) -> None:
        self.run(functools.partial(self._watch, ref))

    def _watch(self, ref: ObjectRef[Any]) -> None:
        if ref._outcome is None and ref._id not in self._awaited:
            if self.gone:
                return ref._settle(objects.lost())
            self._awaited[ref._id] = ref
            self.send((WATCH, ref._id))
        return None

    def receive(self, message: Message) -> None:
        _HANDLERS[message[0]](self, *message[1:])

    def _own(self, number: int, outcome: Any = None) -> ObjectRef[Any]:
        ref: ObjectRef[Any] = ObjectRef(outcome)
        ref._identify(number)
        self._lend(ref)
        return ref

    def _on_define(self, digest: bytes, wire: Any) -> None:
        self._codes[digest] = Code(payload=self.decode(wire), digest=digest)

    def _on_forget(self) -> None:
        self._codes.clear()
        self.spec.cache_clear()

    def _on_submit(
        self,
        key: SpecKey,
        args: Any,
        deps: Sequence[tuple[int | str, int]],
        numbers: Sequence[int],
        about: int,
        parent: int,
        tag: Any,
        trace: Any,
        wanted: bool,
    ) -> None:
        first, *others = refs = [self._own(number) for number in numbers]
        call = Call(self.spec(key), self.decode(args), first)
        call.extra_refs, call.tag, call.trace = others, tag, trace
        call.deps = [(place, self._borrow(number)) for place, number in deps]
        if about:
            call.about = objects.known(about) or ObjectRef(objects.lost())
        for ref in refs if wanted else ():
            self._on_watch(ref._id)
        self.on_call(call, parent)

    def _on_put(self, number: int, wire: Any) -> None:
        self._own(number, self.decode(wire))

    def _on_watch(self, number: int) -> None:
        ref = objects.known(number)
        if ref is None or (ref._owner is self and ref._outcome is None):  # Each side would wait for the other.
            ref = ObjectRef(objects.lost())
        self._asked_for.add(number)
        ref._when_done(functools.partial(self._push, number, ref))

    def _push(self, number: int, ref: ObjectRef[Any]) -> None:
        assert ref._outcome is not None
        if not self.gone:
            self.send((VALUE, number, self.encode(ref._outcome)))

    def _on_value(self, number: int, wire: Any) -> None:
        try:
            outcome = self.decode(wire)
        except Exception as error:  # No room for it here.
            outcome = Failure.of(error)
        if isinstance(outcome, Failure) and not self.is_node:
            outcome.seen()
        ref = self._awaited.pop(number, None) or objects.known(number)
        if ref and ref._outcome is None:
            ref._settle(outcome)

    def _on_release(self, number: int, count: int) -> None:
        ref, lent = self._lent.pop(number, (None, 0))
        if ref and lent > count:
            self._lent[number] = ref, lent - count
        else:
            self._asked_for.discard(number)

    def say_goodbye(self) -> None:
        """Leave the other side the values it has not fetched yet."""
        for number, (ref, _) in list(self._lent.items()):
            if ref._outcome is not None and number not in self._asked_for:
                self._push(number, ref)

    def close(self, why: Failure) -> None:
        self.gone = why
        awaited, self._awaited = self._awaited, {}
        self._lent.clear()
        for path in [*self._copied, *self._copies]:
            self._on_drop(path)
        self._on_forget()
        for ref in awaited.values():
            ref._settle(why)


_HANDLERS: dict[int, Callable[..., None]] = {
    DEFINE: Peer._on_define,
    FORGET: Peer._on_forget,
    SUBMIT: Peer._on_submit,
    PUT: Peer._on_put,
    WATCH: Peer._on_watch,
    VALUE: Peer._on_value,
    RELEASE: Peer._on_release,
    DROP: Peer._on_drop,
}

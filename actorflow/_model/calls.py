"""A call, and the plan that all calls of one function with one set of options share."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Protocol

from actorflow._format.naming import Definition
from actorflow._model import runtime
from actorflow._model.objects import Failure, ObjectRef, Outcome, Payload, SerializedValue, pack, unpack
from actorflow._model.options import Options
from actorflow._scheduling.scheduler import UNIT, Allocation, ReadyQueue, ResourceRequest

if TYPE_CHECKING:
    import asyncio

    from actorflow._node.actors import Actor
    from actorflow._scheduling.deadlocks import Wait

# A SERVICE is a function of actorflow's own, run by the node that a ref lives on.
TASK, CREATE, METHOD, SERVICE = range(4)
SpecKey = tuple[int, bytes | None, str, str | None, bytes]


class Code:
    """A function or class: at hand, pickled, or both. A node passes pickled code on without loading it."""

    def __init__(self, target: Any = None, payload: Payload | None = None, digest: bytes | None = None) -> None:
        self._target, self._payload, self._digest = target, payload, digest

    def load(self) -> Any:
        if self._target is None:
            assert self._payload is not None
            self._target = unpack(self._payload)
        return self._target.__wrapped__ if isinstance(self._target, Definition) else self._target

    def payload(self) -> Payload:
        if self._payload is None:
            name = getattr(self._target, "__name__", "the code")
            self._payload = pack(self._target, name, lambda target: [(name, target)])
        return self._payload

    def digest(self) -> bytes:
        if self._digest is None:
            payload = self.payload()
            if isinstance(payload, SerializedValue):
                self._digest = blake2b(payload.segment.views()[0] if payload.segment else payload.data).digest()[:16]
            else:
                self._digest = blake2b(payload).digest()[:16]
        return self._digest


class CallSpec:
    def __init__(self, kind: int, code: Code | None, name: str, options: Options, method: str | None = None) -> None:
        self.kind, self.code, self.name, self.options, self.method = kind, code, name, options, method
        self.label = (kind != CREATE and options.name) or name
        self.an_argument, self.the_result = f"an argument of {name}", f"the result of {self.label}"
        self.timeout, self.returns, self.streams = options.timeout, options.num_returns, options.is_generator
        self.strategy: Any = None if options.scheduling_strategy == "DEFAULT" else options.scheduling_strategy
        other = (*options.resources, ("memory", options.memory))
        self.needs = ResourceRequest(
            _units(options.num_cpus),
            _units(options.num_gpus),
            tuple((name, _units(amount)) for name, amount in other if amount),
            for_life=kind == CREATE,
            in_worker=options.mode == "process",
            # Calls that may follow one another on one grant.
            group=(options.mode, options.runtime_env, options.max_calls, options.scheduling_strategy),
        )
        self.is_actors = kind in (CREATE, METHOD)
        self.lends = bool(self.needs.cpu or (self.needs.in_worker and kind == TASK))
        self.reserves = bool(self.needs.cpu or self.needs.gpu or self.needs.other or self.needs.in_worker)

    @functools.cached_property
    def key(self) -> SpecKey:
        """All that another process needs, beside the code, to make the same plan."""
        given = {name: value for name, value in vars(self.options).items() if value != getattr(Options, name)}
        options = pack(given, f"an option of {self.name}")
        assert isinstance(options, bytes)
        return self.kind, self.code.digest() if self.code else None, self.name, self.method, options

    @classmethod
    def from_key(cls, key: SpecKey, code: Code | None) -> CallSpec:
        kind, _, name, method, options = key
        spec = cls(kind, code, name, Options(**pickle.loads(options)), method)
        spec.key = key
        return spec

    @functools.cached_property
    def identity(self) -> str:
        """What tells its function from others of its label. One that was given a `name` needs nothing more."""
        return "" if self.options.name or not self.code else getattr(self.code._target, "_identity", "")

    def parameter_names(self) -> Sequence[str]:
        if self.code and hasattr(function := self.code.load(), "__code__"):
            return function.__code__.co_varnames[: function.__code__.co_argcount]  # type: ignore[no-any-return]
        return ()

    def label_arguments(self, given: tuple[tuple[Any, ...], dict[str, Any]]) -> list[tuple[str, object]]:
        names = self.parameter_names()
        positional = [(names[i] if i < len(names) else f"argument {i + 1}", value) for i, value in enumerate(given[0])]
        return [*positional, *given[1].items()]

    def changed(self, **options: Any) -> CallSpec:
        return CallSpec(self.kind, self.code, self.name, dataclasses.replace(self.options, **options), self.method)


def _units(amount: float) -> int:
    return max(round(amount * UNIT), 1) if amount else 0


class Backend(Protocol):
    """Where attempts run: the loop, threads, a worker or another node. It reports each end to whoever made it."""

    def interrupt(self, call: Call, force: bool) -> None:
        """Try to stop an attempt. Its end is still reported, once it has really stopped."""


class Call(runtime.Scope):
    # A million may wait at once.
    __slots__ = (
        *(
            "spec",
            "args",
            "ref",
            "about",
            "extra_refs",
            "deps",
            "parent",
            "tag",
            "trace",
            "on_stopped",
            "caller",
            "actor",
        ),
        *(
            "children",
            "unready",
            "attempt",
            "settled",
            "verdict",
            "retried_for",
            "recursive",
            "backend",
            "timer",
            "wait",
        ),
        *("number", "lends", "depth", "rank", "ready_queue", "allocation"),
    )
    is_delayed = False  # It is a durable actor's, and is stored to be made later.

    def __init__(self, spec: CallSpec, args: Payload, ref: ObjectRef[Any]) -> None:
        self.spec = spec
        self.args = args
        self.ref = ref

        # Set by the caller.
        self.about: ObjectRef[Any] | None = None  # The actor, or the ref whose home should run a service.
        self.extra_refs: Sequence[ObjectRef[Any]] = ()
        self.deps: Sequence[tuple[int | str, ObjectRef[Any]]] = ()  # Refs given as arguments, and their places.
        self.parent: Call | None = None
        self.tag: Any = None  # The workflow step that this call is, or descends from.
        self.trace: dict[str, str] | None = None  # Its own span once it has one, and until then its caller's.
        self.on_stopped: Callable[[], object] | None = None

        # Kept by the node.
        self.caller: object = None
        self.actor: Actor | None = None
        self.children: set[Call] | None = None
        self.unready = 0
        self.attempt = 1
        self.settled = self.lends = False
        self.verdict: Failure | None = None  # Replaces the outcome of an attempt that was told to stop.
        self.retried_for: Failure | None = None  # How the last attempt failed.
        self.recursive = True  # Whether stopping it stops the calls that it made.
        self.backend: Backend | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.wait: Wait | None = None
        self.number = 0  # What a worker knows it by.

        # Kept by the scheduler.
        self.depth = self.rank = 0
        self.ready_queue: ReadyQueue | None = None
        self.allocation: Allocation | None = None

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def settle(self, outcome: Outcome | list[Payload]) -> None:
        """Give the caller its answer."""
        self.settled = True
        if not self.extra_refs:
            self.ref._state = None
            self.ref._settle(outcome)  # type: ignore[arg-type]
            return
        for index, ref in enumerate((self.ref, *self.extra_refs)):
            ref._state = None
            ref._settle(outcome[index] if isinstance(outcome, list) else outcome)


def new_call(spec: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """A call with its arguments copied, and the refs among them set apart to be replaced by their values."""
    deps: list[tuple[int | str, ObjectRef[Any]]] | None = None
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is ObjectRef:
            places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            deps = [(place, ref) for place, ref in places if type(ref) is ObjectRef]
            args = tuple([None if type(value) is ObjectRef else value for value in args])
            kwargs = {name: None if type(value) is ObjectRef else value for name, value in kwargs.items()}
            break
    call = Call(spec, pack((args, kwargs), spec.an_argument, spec.label_arguments), ObjectRef())
    if deps:
        call.deps = deps
    if spec.returns > 1:
        call.extra_refs = [ObjectRef() for _ in range(spec.returns - 1)]
    return call


@functools.cache
def service_spec(function: Callable[..., Any]) -> CallSpec:
    return CallSpec(SERVICE, Code(function), function.__name__, Options(mode="loop"))


def ask(about: ObjectRef[Any] | None, service: Callable[..., Any], *args: Any) -> ObjectRef[Any]:
    """Run `service(node, call, *args)` on the loop of the node where `about` lives, or else of this process's node.

    Requests about one ref start in the order made, and in order with the calls to an actor.
    """
    call = service_call(service, *args)
    call.about = about
    if isinstance(within := runtime.scope.get(), Call):
        call.parent = within
    runtime.current().submit(call)
    return call.ref


def service_call(service: Callable[..., Any], *args: Any) -> Call:
    spec = service_spec(service)
    return Call(spec, pack((args, {}), spec.an_argument, spec.label_arguments), ObjectRef())

"""`@af.durable`, and the handles of durable actors."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, overload

from actorflow._api.functions import Checker, submit
from actorflow._api.handles import HandleMethod, MethodInfo, methods_of
from actorflow._durable.containers import contents_of
from actorflow._durable.invocations import DELETE, CallingStep, CallOptions, Invocation, key_of_step, serving
from actorflow._durable.registry import defined
from actorflow._durable.router import CallRouter
from actorflow._durable.state import restoring
from actorflow._execution import waiting
from actorflow._format.naming import ClassDefinition, Definition
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.call_state import Call
from actorflow._model.calls import new_call
from actorflow._model.objects import NONE, ObjectRef, value_of
from actorflow._model.specs import TASK, CallSpec, Code
from actorflow._node.node import LocalNode
from actorflow._store.records import GIVEN_KEY
from actorflow.workflow._bridge import refuse_in_transaction

T = TypeVar("T")
if TYPE_CHECKING:
    from actorflow._api.handles import ActorHandle as _Handle  # So that `af.actor.typed` takes these too.
else:
    _Handle = Generic

_OPTIONS: dict[str, opts.Check] = {"key": opts.text, "delay": opts.seconds, "timeout": opts.seconds}


class _MethodSpec(NamedTuple):
    """What all calls of one method share."""

    spec: CallSpec
    checker: Checker
    options: CallOptions  # Unless the call gives its own.


class DurableClass(ClassDefinition, Generic[T]):
    """A class whose instances are found by key: `Class.get(key).method.remote(...)`."""

    _caches = (*Definition._caches, "_method_specs")
    _method_specs: dict[str, _MethodSpec] | None = None

    def __init__(self, cls: type[T], name: str | None) -> None:
        if not inspect.isclass(cls):
            raise TypeError(f"@af.durable goes on a plain class, not on {cls!r}")
        super().__init__(cls)
        self.name = cls.__name__ if name is None else opts.text("name", name)
        self._methods = {name: info for name, info in methods_of(cls).items() if not name.startswith("_")}
        contents_of(cls)  # Raises for a class whose state could not be stored.
        try:
            signature = inspect.signature(cls)
        except ValueError:  # It has the constructor of a built-in container.
            signature = inspect.Signature()
        self._takes_key = "key" in signature.parameters
        try:
            signature.bind(**{"key": ""} if self._takes_key else {})
        except TypeError as error:
            raise TypeError(
                f"{cls.__name__} is made on first use, so it can need no argument but `key`: {error}"
            ) from None
        for method, info in self._methods.items():
            opts.refuse_unknown(info.given, ("timeout",), f"{cls.__name__}.{method}, a method of a durable actor")
            if method == DELETE or info.facts["is_generator"]:
                why = "is taken by the handle's own delete()" if method == DELETE else "is a generator"
                raise TypeError(f"{cls.__name__}.{method} cannot be a method of a durable actor: it {why}")
        defined[self.name] = self

    def get(self, key: str | int) -> DurableHandle[T]:
        """The handle of the actor with this key. It is loaded, or made, by its first call."""
        return DurableHandle(self, opts.text("key", str(key) if type(key) is int else key))

    @staticmethod
    def _restored(method: str | None = None) -> Any:
        """The instance whose state is being loaded, or a method of it. Stored states call this by its name."""
        instance = restoring.get()
        return MethodType(getattr(type(instance), method), instance) if method else instance

    def _method_spec(self, method: str) -> _MethodSpec:
        specs = self._method_specs = self._method_specs or {}
        if method not in specs:
            label = f"{self.name}.{method}"
            info = self._methods.get(method, MethodInfo())
            on_loop = opts.Options(mode="loop", is_async=True, max_retries=1)
            spec = CallSpec(TASK, Code(functools.partial(_relay, self, method)), label, on_loop)
            options = CallOptions(timeout=info.given.get("timeout") or CallOptions().timeout)
            specs[method] = _MethodSpec(spec, Checker(label, info.signature), options)
        return specs[method]

    def _spec_of(self, method: str) -> CallSpec:
        return self._method_spec(method).spec

    def __getattr__(self, name: str) -> Any:
        if name in ("remote", "options", "bind") and not hasattr(self.__wrapped__, name):
            own = self.__name__
            raise AttributeError(f"{own} is a durable class: write {own}.get(key) in place of {own}.{name}(...)")
        return super().__getattr__(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.__name__} is a durable class: write {self.__name__}.get(key) to reach an instance")

    def __repr__(self) -> str:
        return f"<durable class {self.name}>"


class DurableHandle(_Handle[T]):
    """The way to call a durable actor. It can be passed to any call, and kept in an actor's state."""

    def __init__(self, cls: DurableClass[T], key: str) -> None:
        self._class, self._key = cls, key

    def __getattr__(self, name: str) -> DurableMethod:  # type: ignore[override]
        if name.startswith("_") or name not in self._class._methods:
            raise AttributeError(name if name.startswith("_") else f"{self._class.name} has no method {name!r}")
        return DurableMethod(self, name, None)

    def delete(self) -> ObjectRef[None]:
        """Remove the actor's state, after the calls made before this one. A later call starts it afresh."""
        return DurableMethod(self, DELETE, None).remote()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DurableHandle) and self._fingerprint() == other._fingerprint()

    def __hash__(self) -> int:
        return hash(self._fingerprint())

    def _fingerprint(self) -> object:
        return self._class.name, self._key

    def __repr__(self) -> str:
        return f"{self._class.name}.get({self._key!r})"


class DurableMethod(HandleMethod):
    """A method of one durable actor, with the options for its calls."""

    __slots__ = ("_terms",)  # Its `CallOptions`, under the name that stored pickles use.
    _handle: DurableHandle[Any]

    def __init__(self, handle: DurableHandle[Any], name: str, options: CallOptions | None) -> None:
        self._handle, self._name, self._terms = handle, name, options

    def options(
        self,
        *,
        key: str | None = None,
        delay: opts.Duration | None = None,
        timeout: opts.Duration | None = None,
        **others: None,
    ) -> DurableMethod:
        """Set options for a call. With a `key`, the call takes effect once however often it is made.

        With a `delay`, it is stored and made later, even if this process is gone by then. `timeout` is 60 s by default.
        """
        named = {"key": key, "delay": delay, "timeout": timeout}
        given = {name: value for name, value in named.items() if value is not None} | others
        given = opts.checked(given, _OPTIONS, "a call to a durable actor")
        if key is not None:
            given["call_key"] = GIVEN_KEY + str(given.pop("key"))
        options = self._terms or self._handle._class._method_spec(self._name).options
        return DurableMethod(self._handle, self._name, options._replace(**given))  # type: ignore[arg-type]

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call the method. Its result comes once the actor's state is on disk. In a workflow, this is a step."""
        spec, options = self._checked(args, kwargs)
        within = runtime.scope.get()
        if within is not None and within.is_body:
            return self._as_step(within, spec, options, args, kwargs)
        if options.call_key and sys.exception() is not None:
            options = options._replace(in_handler=True)
        node, call = runtime.active or runtime.current(), new_call(spec, args, kwargs)
        if not isinstance(node, LocalNode):
            return _from_worker(spec, self._handle._key, options, call)
        stored = self._send(node, options, call, within).stored
        if stored and not node.on_own_loop():
            waiting.answer(stored)
        return call.ref

    def _as_step(
        self, body: runtime.Scope, spec: CallSpec, options: CallOptions, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ObjectRef[Any]:
        """Make the call as a step of a workflow, which runs `_relay`."""
        handle = self._handle
        step = body.step(spec, (handle._key, options._replace(is_step=True), None, *args), kwargs)
        step.actor = handle
        step.has_own_key = options.call_key is not None
        if options.delay is not None:
            from actorflow._durable.stored_calls import withdraw_step  # It loads the store.

            step.withdraw = functools.partial(withdraw_step, handle._class.name, handle._key, options.call_key)
        return step  # type: ignore[no-any-return]

    async def schedule(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Store a delayed call, and give its ref once the call is on disk. With no `delay`, it is due at once."""
        spec, options = self._checked(args, kwargs)
        within, outer = runtime.scope.get(), serving.get()
        if (within is not None and within.is_body) or (outer and outer.is_running):
            raise RuntimeError(
                f"a workflow's body or a durable actor's method stores a delayed call with its own progress: write "
                f"{self._name}.options(delay=...).remote(...) in place of `await {self._name}.schedule(...)`"
            )
        node, call = runtime.current(), new_call(spec, args, kwargs)
        options = options._replace(delay=options.delay or 0)
        if not isinstance(node, LocalNode):
            refs: list[ObjectRef[Any]] = await _from_worker(
                spec, self._handle._key, options._replace(until_stored=True), call
            )
            return refs[0]
        await self._send(node, options, call, within).on_disk()
        return call.ref

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallSpec, CallOptions]:
        """Check that the call may be made with these arguments, and give its spec and options."""
        spec, checker, options = self._handle._class._method_spec(self._name)
        checker.check(args, kwargs)
        refuse_in_transaction()
        return spec, self._terms or options

    def _send(self, node: LocalNode, options: CallOptions, call: Call, within: runtime.Scope | None) -> Invocation:
        """Hand a call to the node's router, from any thread."""
        invocation = Invocation(self._handle._class, self._handle._key, self._name, options, call)
        outer = serving.get()
        if outer and outer.runner:
            _attach(outer, invocation)
            if options.delay is not None:  # It is committed with the outer call's state.
                outer.runner.watch_for_cycle(invocation)
                return invocation
        elif within and within.trail:
            within.trail.join(invocation)
        if options.delay is not None:
            invocation.hold_until_stored(node)
        if node.on_own_loop():
            node.part(CallRouter).submit(invocation, outer or within)
            return invocation
        node.post(lambda: node.part(CallRouter).submit(invocation, outer or within))
        if node.refusal:
            raise node.refusal.error()
        return invocation


def _attach(outer: Invocation, invocation: Invocation) -> None:
    """Tie a call to the durable call whose method makes it."""
    if outer.inner_calls and outer.inner_calls.refusal:
        raise asyncio.CancelledError(*outer.inner_calls.refusal.args)
    invocation.outer = outer
    if invocation.options.delay is not None:
        outer.delayed_calls = outer.delayed_calls or []
        outer.delayed_calls.append(invocation)
    elif outer.inner_calls:
        outer.inner_calls.join(invocation)


def _from_worker(spec: CallSpec, key: str, options: CallOptions, call: Call) -> ObjectRef[Any]:
    """Send a call from a worker to its node, as a task that runs `_relay`.

    The refs among its arguments go in a list, so the node starts that task without waiting for them, in the order sent.
    """
    args, kwargs = value_of(call.args)
    return submit(spec, None, (key, options, call.deps, *args), kwargs)  # type: ignore[no-any-return]


def is_durable_call(call: Call) -> bool:
    """Whether a task merely relays a call to a durable actor."""
    target = call.spec.code and call.spec.code._target
    return isinstance(target, functools.partial) and target.func is _relay


async def _relay(
    cls: DurableClass[Any],
    method: str,
    key: str,
    options: CallOptions,
    deps: Sequence[tuple[int | str, ObjectRef[Any]]] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make a call on the node's loop for a step or a worker, and wait for its result."""
    node, task = runtime.current(), runtime.scope.get()
    assert isinstance(node, LocalNode)
    assert isinstance(task, Call)
    step = task.tag if options.is_step else None
    assert step or not options.is_step
    if step and not options.call_key:
        options = options._replace(call_key=key_of_step(step.run, step.step_key))
    call = new_call(task.spec, args, kwargs)
    call.deps = deps or call.deps
    invocation = Invocation(cls, key, method, options, call)
    if task.trail:
        task.trail.join(invocation)
    if step:
        invocation.step = CallingStep(step.run, step.epoch, step.step_key)
    elif options.delay is not None:
        invocation.hold_until_stored(node)
        task.ref._state = call  # So that `af.cancel` withdraws it, while it outlives the task that made it.
    node.part(CallRouter).submit(invocation, step.run if step else task.caller)
    if options.until_stored:
        await invocation.on_disk()
        return [call.ref]
    try:
        await call.ref._done()
    except asyncio.CancelledError:
        if options.delay is None or options.is_step:  # A step's delayed call stays stored, until `withdraw_step`.
            node.calls.cancel(call, False)
        raise
    return value_of(call.ref._outcome or NONE)


@overload
def durable(cls: type[T], /) -> DurableClass[T]: ...
@overload
def durable(*, name: str | None = None) -> Callable[[type[T]], DurableClass[T]]: ...
def durable(cls: Any = None, /, *, name: str | None = None) -> Any:
    """Make a class's instances durable actors: one for each key across all nodes, taking one call at a time.

    An instance's attributes are committed before each reply, and a call that raises leaves them as they were. They are
    stored under `name`, by default the class's own.
    """
    return functools.partial(DurableClass, name=name) if cls is None else DurableClass(cls, name)

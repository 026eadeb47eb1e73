"""`@af.durable`, and the handles of durable actors."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from actorflow._api.functions import Checker, submit
from actorflow._api.handles import HandleMethod, MethodInfo, methods_of
from actorflow._durable.contents import contents_of
from actorflow._durable.invocations import DELETE, CallOptions, Desk, Visit, key_of_step, serving
from actorflow._execution import waiting
from actorflow._format.naming import ClassDefinition, Definition
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.calls import TASK, Call, CallSpec, Code, new_call
from actorflow._model.objects import NONE, ObjectRef, value_of
from actorflow._node.node import LocalNode
from actorflow._store.records import GIVEN_KEY
from actorflow.workflow._bridge import refuse_in_transaction

T = TypeVar("T")
if TYPE_CHECKING:
    from actorflow._api.handles import ActorHandle as _Handle  # So that `af.actor.typed` takes these too.
else:
    _Handle = Generic

_OPTIONS: dict[str, opts.Check] = {"key": opts.text, "delay": opts.seconds, "timeout": opts.seconds}
# The durable classes that this process defines, by the name under which their state is stored.
defined: weakref.WeakValueDictionary[str, DurableClass[Any]] = weakref.WeakValueDictionary()
# The instance whose state is being loaded.
restoring: ContextVar[object] = ContextVar("actorflow_restoring")


class DurableClass(ClassDefinition, Generic[T]):
    """A class whose instances are found by key: `Class.get(key).method.remote(...)`."""

    _caches = (*Definition._caches, "_plans")
    _plans: dict[str, tuple[CallSpec, Checker, CallOptions]] | None = None

    def __init__(self, cls: type[T], name: str | None) -> None:
        if not inspect.isclass(cls):
            raise TypeError(f"@af.durable goes on a plain class, not on {cls!r}")
        super().__init__(cls)
        self.name = cls.__name__ if name is None else opts.text("name", name)
        self._methods = {name: info for name, info in methods_of(cls).items() if not name.startswith("_")}
        contents_of(cls)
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

    def _plan(self, method: str) -> tuple[CallSpec, Checker, CallOptions]:
        plans = self._plans = self._plans or {}
        if method not in plans:
            label, info = f"{self.name}.{method}", self._methods.get(method, MethodInfo())
            options = opts.Options(mode="loop", is_async=True, max_retries=1)
            plan = CallSpec(TASK, Code(functools.partial(_relay, self, method)), label, options)
            terms = CallOptions(timeout=info.given.get("timeout") or CallOptions().timeout)
            plans[method] = plan, Checker(label, info.signature), terms
        return plans[method]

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
    __slots__ = ("_terms",)
    _handle: DurableHandle[Any]

    def __init__(self, handle: DurableHandle[Any], name: str, terms: CallOptions | None) -> None:
        self._handle, self._name, self._terms = handle, name, terms

    def options(
        self,
        *,
        key: str | None = None,
        delay: opts.Duration | None = None,
        timeout: opts.Duration | None = None,
        **others: None,
    ) -> DurableMethod:
        """With a `key`, the call takes effect once however often it is made. With a `delay`, it is stored and made
        later, even if this process is gone by then. `timeout` is 60 s by default."""
        named = {"key": key, "delay": delay, "timeout": timeout}
        given = {name: value for name, value in named.items() if value is not None} | others
        given = opts.checked(given, _OPTIONS, "a call to a durable actor")
        if key is not None:
            given["call_key"] = GIVEN_KEY + str(given.pop("key"))
        terms = self._terms or self._handle._class._plan(self._name)[2]
        return DurableMethod(self._handle, self._name, terms._replace(**given))  # type: ignore[arg-type]

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call the method. Its result comes once the actor's state is on disk. In a workflow, this is a step."""
        plan, terms = self._checked(args, kwargs)
        within = runtime.scope.get()
        if within is not None and within.is_body:
            step = within.step(plan, (self._handle._key, terms._replace(is_step=True), None, *args), kwargs)
            step.actor, step.has_own_key = self._handle, terms.call_key is not None
            if terms.delay is not None:
                from actorflow._durable.requests import withdraw_step

                step.withdraw = functools.partial(
                    withdraw_step, step.actor._class.name, step.actor._key, terms.call_key
                )
            return step  # type: ignore[no-any-return]
        if terms.call_key and sys.exception() is not None:
            terms = terms._replace(in_handler=True)
        node, call = runtime.active or runtime.current(), new_call(plan, args, kwargs)
        if not isinstance(node, LocalNode):
            return _from_worker(plan, self._handle._key, terms, call)
        if (stored := self._send(node, terms, call, within).stored) and not node.on_own_loop():
            waiting.answer(stored)
        return call.ref

    async def schedule(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Store a delayed call, and give its ref once the call is on disk. With no `delay`, it is due at once."""
        plan, terms = self._checked(args, kwargs)
        within, outer = runtime.scope.get(), serving.get()
        if (within is not None and within.is_body) or (outer and outer.running):
            raise RuntimeError(
                f"a workflow's body or a durable actor's method stores a delayed call with its own progress: write "
                f"{self._name}.options(delay=...).remote(...) in place of `await {self._name}.schedule(...)`"
            )
        node, call, terms = runtime.current(), new_call(plan, args, kwargs), terms._replace(delay=terms.delay or 0)
        if not isinstance(node, LocalNode):
            return (await _from_worker(plan, self._handle._key, terms._replace(until_stored=True), call))[0]  # type: ignore[no-any-return]
        await self._send(node, terms, call, within).on_disk()
        return call.ref

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallSpec, CallOptions]:
        plan, checker, terms = self._handle._class._plan(self._name)
        checker.check(args, kwargs)
        refuse_in_transaction()
        return plan, self._terms or terms

    def _send(self, node: LocalNode, terms: CallOptions, call: Call, within: runtime.Scope | None) -> Visit:
        visit = Visit(self._handle._class, self._handle._key, self._name, terms, call)
        if (outer := serving.get()) and outer.running:
            if _joins(outer, visit):
                return visit
        elif within and within.trail:
            within.trail.join(visit)
        if terms.delay is not None:
            visit.hold_until_stored(node)
        if node.on_own_loop():
            node.part(Desk).take(visit, outer or within)
            return visit
        node.post(lambda: node.part(Desk).take(visit, outer or within))
        if node.refusal:
            raise node.refusal.error()
        return visit


def _joins(outer: Visit, visit: Visit) -> bool:
    """Tie a call to the durable call that makes it. True if it waits to be stored with that one's state."""
    if outer.inner and outer.inner.refusal:
        raise asyncio.CancelledError(*outer.inner.refusal.args)
    visit.outer = outer
    if visit.terms.delay is not None:
        outer.later = outer.later or []
        outer.later.append(visit)
        assert outer.call.backend
        outer.call.backend.mind(visit)  # type: ignore[attr-defined]
        return True
    if outer.inner:
        outer.inner.join(visit)
    return False


def _from_worker(plan: CallSpec, key: str, terms: CallOptions, call: Call) -> ObjectRef[Any]:
    """Its refs go nested, so that the node passes it on without waiting for them, in the order sent."""
    args, kwargs = value_of(call.args)
    return submit(plan, None, (key, terms, call.deps, *args), kwargs)  # type: ignore[no-any-return]


def is_durable_call(call: Call) -> bool:
    return getattr(call.spec.code and call.spec.code._target, "func", None) is _relay


async def _relay(
    cls: DurableClass[Any], method: str, key: str, terms: CallOptions, deps: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Make a call on the node's loop for a step or a worker."""
    node: Any = runtime.current()
    task: Any = runtime.scope.get()
    if terms.is_step and not terms.call_key:
        terms = terms._replace(call_key=key_of_step(task.tag.run, task.tag.step_key))
    call = new_call(task.spec, args, kwargs)
    call.deps = deps or call.deps
    visit = Visit(cls, key, method, terms, call)
    if task.trail:
        task.trail.join(visit)
    if terms.is_step:
        visit.step = task.tag.run, task.tag.epoch, task.tag.step_key
    elif terms.delay is not None:
        visit.hold_until_stored(node)
        task.ref._state = call  # So that `af.cancel` withdraws it, while it outlives the task that made it.
    node.part(Desk).take(visit, task.tag.run if terms.is_step else task.caller)
    if terms.until_stored:
        await visit.on_disk()
        return [call.ref]
    try:
        await call.ref._done()
    except asyncio.CancelledError:
        if terms.delay is None or terms.is_step:  # A step's delayed call stays stored, until `withdraw_step`.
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

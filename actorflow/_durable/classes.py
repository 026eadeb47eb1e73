"""`@af.durable`, and the handles of durable actors."""

from __future__ import annotations

import asyncio
import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar, overload

from actorflow._core import options as opts
from actorflow._core import runtime, waiting
from actorflow._core.calls import TASK, Call, Code, Plan
from actorflow._core.functions import Checker, submit
from actorflow._core.graph import Bound
from actorflow._core.handles import methods_of
from actorflow._core.node import LocalNode
from actorflow._core.objects import NONE, ObjectRef
from actorflow._wire.fingerprint import fingerprint
from actorflow._wire.naming import Definition
from actorflow.exceptions import CallCycleError
from actorflow.workflow._bridge import in_transaction, load_part

T = TypeVar("T")
TIMEOUT = 60.0
DELETE = "delete"
_OPTIONS: dict[str, opts.Check] = {"key": opts.text, "delay": opts.seconds, "timeout": opts.seconds}
# The durable classes that this process defines, by the name under which their state is stored.
defined: weakref.WeakValueDictionary[str, DurableClass[Any]] = weakref.WeakValueDictionary()


class Serving:
    """The durable call that the running code is part of."""

    def __init__(self, chain: tuple[tuple[str, str], ...], call_key: str | None) -> None:
        self.chain, self.call_key = chain, call_key
        self.calls = 0
        self.delayed: list[ObjectRef[Any]] = []  # Done when each delayed call that it made is on disk.


serving: ContextVar[Serving | None] = ContextVar("actorflow_serving", default=None)


class Envelope(NamedTuple):
    key: str
    call_key: str | None
    delay: float
    timeout: float
    chain: tuple[tuple[str, str], ...]  # The actors that wait for this call, if it is awaited.
    stored: ObjectRef[Any] | None = None

    def _fingerprint(self) -> object:
        return self.key, self.call_key


class DurableClass(Definition, Generic[T]):
    """A class whose instances are found by key: `Class.get(key).method.remote(...)`."""

    _caches = (*Definition._caches, "_plans")
    _plans: dict[str, tuple[Plan, Checker]] | None = None

    def __init__(self, cls: type[T], name: str | None) -> None:
        if not inspect.isclass(cls):
            raise TypeError(f"@af.durable goes on a class, not on {cls!r}")
        super().__init__(cls)
        self.name = cls.__name__ if name is None else opts.text("name", name)
        self._methods = {name: info for name, info in methods_of(cls).items() if not name.startswith("_")}
        parameters = inspect.signature(cls).parameters
        self._takes_key = "key" in parameters
        try:
            inspect.signature(cls).bind(**{"key": ""} if self._takes_key else {})
        except TypeError as error:
            raise TypeError(
                f"{cls.__name__} is made on first use, so it can need no argument but `key`: {error}"
            ) from None
        for method, info in self._methods.items():
            if method == DELETE or info.facts["is_generator"]:
                why = "is taken by the handle's own delete()" if method == DELETE else "is a generator"
                raise TypeError(f"{cls.__name__}.{method} cannot be a method of a durable actor: it {why}")
        defined[self.name] = self

    def get(self, key: str | int) -> DurableHandle[T]:
        """The handle of the actor with this key. It is loaded, or made, by its first call."""
        return DurableHandle(self, opts.text("key", str(key) if type(key) is int else key))

    def _plan(self, method: str) -> tuple[Plan, Checker]:
        plans = self._plans = self._plans or {}
        if method not in plans:
            label, info = f"{self.name}.{method}", self._methods.get(method)
            options = opts.Options(mode="loop", is_async=True, max_retries=1)
            code = Code(functools.partial(_call, self, method))
            plans[method] = Plan(TASK, code, label, options), Checker(label, info.signature if info else None)
        return plans[method]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.__name__} is a durable class: write {self.__name__}.get(key) to reach an instance")

    def __repr__(self) -> str:
        return f"<durable class {self.name}>"


class DurableHandle(Generic[T]):
    def __init__(self, cls: DurableClass[T], key: str) -> None:
        self._class, self._key = cls, key

    def __getattr__(self, name: str) -> DurableMethod:
        if name.startswith("_") or name not in self._class._methods:
            raise AttributeError(name if name.startswith("_") else f"{self._class.name} has no method {name!r}")
        return DurableMethod(self, name, {})

    def delete(self) -> ObjectRef[None]:
        """Remove the actor's state, after the calls made before this one. A later call starts it afresh."""
        return DurableMethod(self, DELETE, {}).remote()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DurableHandle) and self._fingerprint() == other._fingerprint()

    def __hash__(self) -> int:
        return hash(self._fingerprint())

    def _fingerprint(self) -> object:
        return self._class.name, self._key

    def __repr__(self) -> str:
        return f"{self._class.name}.get({self._key!r})"


class DurableMethod:
    __slots__ = ("_given", "_handle", "_name")

    def __init__(self, handle: DurableHandle[Any], name: str, given: dict[str, Any]) -> None:
        self._handle, self._name, self._given = handle, name, given

    def options(self, **options: Any) -> DurableMethod:
        """With a `key`, the call takes effect once however often it is made. With a `delay`, it is stored and made
        later, even if this process is gone by then. `timeout` is 60 s by default."""
        given = opts.checked(options, _OPTIONS, "a call to a durable actor")
        return DurableMethod(self._handle, self._name, self._given | given)

    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call the method. Its result comes once the actor's state is on disk. In a workflow, this is a step."""
        plan, checker = self._handle._class._plan(self._name)
        checker.check(args, kwargs)
        if in_transaction.get():
            raise RuntimeError(
                "a transactional step cannot make a durable call, which would wait for its own transaction"
            )
        given, within, outer = self._given, runtime.scope.get(), serving.get()
        call_key, delay = given.get("key") and f"k:{given['key']}", given.get("delay") or 0.0
        envelope = Envelope(self._handle._key, call_key, delay, given.get("timeout") or TIMEOUT, ())
        if within is not None and within.is_body:
            return within.step(plan, (envelope._replace(call_key=call_key or "s:"), *args), kwargs)  # type: ignore[no-any-return]
        if outer:
            outer.calls += 1
            if outer.call_key and not call_key:  # If the outer call is made again, this one still counts once.
                call_key = f"s:{fingerprint((outer.chain[-1], outer.call_key, outer.calls, plan.name)).hex()}"
            envelope = envelope._replace(call_key=call_key, chain=() if delay else outer.chain)
        node = runtime.current()
        if not (delay and isinstance(node, LocalNode)):
            return submit(plan, None, (envelope, *args), kwargs)  # type: ignore[no-any-return]
        stored: ObjectRef[Any] = ObjectRef()
        ref = submit(plan, None, (envelope._replace(stored=stored), *args), kwargs)
        ref._when_done(lambda: stored._settle(NONE))
        node.finish_first(stored)
        if outer:
            outer.delayed.append(stored)
        elif not node.on_own_loop():
            waiting.answer(stored)
        return ref  # type: ignore[no-any-return]

    def bind(self, *args: Any, **kwargs: Any) -> Bound[Any]:
        """A node of a graph: this call, not yet made."""
        return Bound(self, args, kwargs)

    def _fingerprint(self) -> object:
        return self._handle, self._name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self._name} is a method of an actor: write handle.{self._name}.remote(...) to call it")


def is_durable_call(call: Call) -> bool:
    return getattr(call.plan.code and call.plan.code._target, "func", None) is _call


async def _call(cls: DurableClass[Any], method: str, envelope: Envelope, /, *args: Any, **kwargs: Any) -> Any:
    call: Any = runtime.scope.get()
    if envelope.call_key == "s:":
        envelope = envelope._replace(call_key=f"s:{call.tag.step_key}")
    if (cls.name, envelope.key) in envelope.chain:
        await asyncio.sleep(0.005)
        if call.ref._waiters:  # A call that is not awaited closes no circle.
            circle = " -> ".join(f"{kind}({key!r})" for kind, key in (*envelope.chain, (cls.name, envelope.key)))
            raise CallCycleError(f"these durable actors would wait for one another for ever: {circle}")
        envelope = envelope._replace(chain=())
    keeper = await load_part(runtime.current(), "actorflow._durable.keeper", "Keeper")
    return await keeper.call(cls, method, envelope, args, kwargs, call.tag is not None)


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

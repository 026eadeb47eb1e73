"""Making calls: of the user's code, and of services.

A service is a function of actorflow's own, `service(node, request, *args)`, that a node runs on its loop. It is how
threads, workers and other nodes ask a node for something. `request` is the call that asked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVarTuple

from actorflow._model import runtime
from actorflow._model.call_state import Call
from actorflow._model.objects import ObjectRef, pack
from actorflow._model.options import Options
from actorflow._model.specs import SERVICE, CallSpec, Code

Args = TypeVarTuple("Args")


def new_call(spec: CallSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """A call with its arguments copied, and the refs among them set apart to be replaced by their values."""
    deps: list[tuple[int | str, ObjectRef[Any]]] | None = None
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is ObjectRef:
            given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            deps = [(position, ref) for position, ref in given if type(ref) is ObjectRef]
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
def service_spec(function: Callable[..., object]) -> CallSpec:
    return CallSpec(SERVICE, Code(function), function.__name__, Options(mode="loop"))


def ask(about: ObjectRef[Any] | None, service: Callable[[Any, Call, *Args], object], *args: *Args) -> ObjectRef[Any]:
    """Run a service on the node that owns `about`, or else on this process's node, and give the ref of its reply.

    Requests about one ref start in the order made, and in order with the calls to an actor.
    """
    call = service_call(service, *args)
    call.about = about
    if isinstance(within := runtime.scope.get(), Call):
        call.parent = within
    runtime.current().submit(call)
    return call.ref


def service_call(service: Callable[[Any, Call, *Args], object], *args: *Args) -> Call:
    """A call of a service, not yet submitted."""
    spec = service_spec(service)
    return Call(spec, pack((args, {}), spec.an_argument, spec.label_arguments), ObjectRef())

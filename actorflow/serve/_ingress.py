"""`@serve.ingress`: an ASGI application in front of a class, whose methods may be its FastAPI routes."""

from __future__ import annotations

import copyreg
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from starlette.datastructures import State
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from actorflow.serve.exceptions import BackPressureError, DeploymentUnavailableError

Class = TypeVar("Class", bound=type)
INSTANCE = "actorflow.instance"  # Where a request's scope holds the replica's instance.
_APP = "_actorflow_ingress"


def ingress(app: Any) -> Callable[[Class], Class]:
    """Answer a class's HTTP requests with an ASGI application, or with the one that `app()` builds in each replica."""
    if not callable(app) or inspect.isclass(app):
        raise TypeError(f"@serve.ingress takes an ASGI application, as in @serve.ingress(app), not {app!r}")

    def decorate(cls: Class) -> Class:
        if not inspect.isclass(cls):
            raise TypeError(f"@serve.ingress goes on a class, below @serve.deployment, not on {cls!r}")
        setattr(cls, _APP, (app,))  # In a tuple, so that a function does not become a method.
        return cls

    return decorate


def make_portable(cls: Any) -> None:
    """Get a FastAPI application ready to be copied, as one that a script defines has to be."""
    copyreg.pickle(State, lambda state: (State, (state._state,)))  # Unpickling one would recurse for ever.
    for router in _routers(getattr(cls, _APP, [None])[0]):
        dependants = [route.dependant for route in router.routes if hasattr(route, "dependant")]
        calls = [depends.dependency for depends in getattr(router, "dependencies", ())]
        for route in router.routes:
            if dataclasses.is_dataclass(route):  # An included router, whose private fields are caches and their lock.
                copyreg.pickle(type(route), _without_caches)
                calls += [depends.dependency for depends in vars(route)["include_context"].dependencies]
        while dependants:
            dependant = dependants.pop()
            calls.append(dependant.call)
            dependants += dependant.dependencies
        for call in calls:
            _evaluate_annotations(call)


def _evaluate_annotations(call: Any) -> None:
    """Replace the annotations of a script's function by their values.

    FastAPI reads them again in the replica, and a copy of a function lacks the globals that only they name.
    """
    function = call if inspect.isfunction(call) else call.__init__ if inspect.isclass(call) else type(call).__call__
    if inspect.isfunction(function) and function.__module__ == "__main__":
        with suppress(NameError):
            function.__annotations__ = typing.get_type_hints(function, include_extras=True)


def _without_caches(route: Any) -> Any:
    fields = {name: value for name, value in vars(route).items() if not name.startswith("_")}
    return object.__new__, (type(route),), fields, None, None, _construct


def _construct(route: Any, fields: dict[str, Any]) -> None:
    route.__init__(**fields)


def app_of(cls: Any) -> ASGIApp | None:
    """In a replica: the ASGI application of a class under `@serve.ingress`, ready to call, or else None."""
    if not hasattr(cls, _APP):
        return None
    (app,) = getattr(cls, _APP)
    if inspect.isfunction(app) and not inspect.signature(app).parameters:
        app = app()
    for kind in (BackPressureError, DeploymentUnavailableError):
        getattr(app, "exception_handlers", {}).setdefault(kind, _unavailable)
    if "fastapi" in sys.modules:
        methods = {member for base in cls.__mro__ for member in vars(base).values() if inspect.isfunction(member)}
        _bind_routes(app, methods | {inspect.unwrap(method) for method in methods})
    return typing.cast(ASGIApp, app)


async def _unavailable(connection: HTTPConnection, error: Exception) -> PlainTextResponse:
    return PlainTextResponse(str(error), 503)


async def _instance(connection: HTTPConnection) -> Any:
    return connection.scope[INSTANCE]


def _routers(app: Any) -> Iterator[Any]:
    """An application's router, and those of the applications that it includes, mounts or wraps."""
    if hasattr(router := getattr(app, "router", app), "routes"):
        yield router
        for route in router.routes:
            yield from _routers(getattr(route, "original_router", None) or getattr(route, "app", None))
    elif inner := getattr(app, "app", None):
        yield from _routers(inner)


def _bind_routes(app: Any, methods: set[Any]) -> None:
    """FastAPI took `self` for a query parameter. Make it a dependency, and build those routes again."""
    from fastapi import Depends
    from fastapi.routing import APIRoute

    options = list(inspect.signature(APIRoute.__init__).parameters)[1:]
    for router in _routers(app):
        for route in router.routes:
            if isinstance(route, APIRoute) and (endpoint := route.endpoint) in methods:
                signature = inspect.signature(endpoint)
                first, *others = (item.replace(kind=item.KEYWORD_ONLY) for item in signature.parameters.values())
                first = first.replace(default=Depends(_instance), annotation=first.empty)
                vars(endpoint)["__signature__"] = signature.replace(parameters=[first, *others])
                given = {name: getattr(route, name) for name in options if hasattr(route, name)}
                if inspect.isgeneratorfunction(endpoint) or inspect.isasyncgenfunction(endpoint):
                    del given["response_model"]  # A stream's item type is read from the annotation only without it.
                APIRoute.__init__(route, **given)
        getattr(router, "_mark_routes_changed", lambda: None)()

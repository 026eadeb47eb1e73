"""Declaring an operation of the API once, for the router, for checking its input and for the OpenAPI document."""

from __future__ import annotations

import inspect
import json
import typing
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from actorflow._display import to_json
from actorflow._version import __version__
from actorflow.web._models import Failure, Given

MAX_BODY = 1 << 20
F = TypeVar("F", bound=Callable[..., Awaitable[Any]])
routes = web.RouteTableDef()


class _Operation(NamedTuple):
    method: str
    path: str
    status: int
    function: Callable[..., Any]
    query: type[BaseModel]
    body: type[BaseModel] | None
    reply: type[BaseModel] | None  # None for server-sent events.


_operations: list[_Operation] = []


def operation(method: str, path: str, status: int = 200) -> Callable[[F], F]:
    """The function takes the request, and `query` and `body` if it has such parameters, as their annotations say."""

    def declare(function: F) -> F:
        hints = typing.get_type_hints(function)
        kinds = typing.get_args(hints["return"]) or [hints["return"]]
        reply = next((kind for kind in kinds if issubclass(kind, BaseModel)), None)
        declared = _Operation(method, path, status, function, hints.get("query", Given), hints.get("body"), reply)
        _operations.append(declared)

        @routes.route(method, path, **({"allow_head": False} if method == "GET" else {}))
        async def handler(request: web.Request) -> web.StreamResponse:
            given = {"query": declared.query.model_validate(_query_of(request))}
            if declared.body:
                given["body"] = declared.body.model_validate(await _body_of(request))
            answer = await function(request, **{name: value for name, value in given.items() if name in hints})
            if isinstance(answer, web.StreamResponse):
                return answer
            return web.json_response(vars(answer), status=status, dumps=to_json)

        return function

    return declare


def _once_each(pairs: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name[:80]!r} is given twice, with different values")
    return found


def _query_of(request: web.Request) -> dict[str, str]:
    return _once_each((name, value) for name, value in request.query.items() if value)


def parse_object(data: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data, object_pairs_hook=_once_each)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value


async def _body_of(request: web.Request) -> dict[str, Any]:
    try:
        # The limit of a sub-application would be that of the application around it.
        data = await request.clone(client_max_size=MAX_BODY).read()
    except web.HTTPRequestEntityTooLarge:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY, 0, text=f"the body is over {MAX_BODY:,} bytes") from None
    except (web.RequestPayloadError, ConnectionError):
        raise ValueError("the body is cut short, or its encoding is malformed") from None
    if data and request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="the body must be JSON, sent with `Content-Type: application/json`")
    return parse_object(data, "the body") if data else {}


def document(root: str) -> dict[str, Any]:
    models: list[type[BaseModel]] = [
        Failure,
        *(model for each in _operations for model in (each.body, each.reply) if model),
    ]
    refs, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)], ref_template="#/components/schemas/{model}"
    )

    def content(model: type[BaseModel] | None) -> dict[str, Any]:
        if model is None:
            return {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
        return {"content": {"application/json": {"schema": refs[model, "validation"]}}}

    paths: dict[str, dict[str, Any]] = {}
    for each in _operations:
        query = each.query.model_json_schema()
        summary, _, more = (inspect.getdoc(each.function) or "").partition("\n")
        described = paths.setdefault(each.path, {})[each.method.lower()] = {
            "operationId": each.function.__name__,
            "summary": summary,
            "description": more.strip(),
            "parameters": [
                {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
                for name, schema in query["properties"].items()
            ],
            "responses": {
                str(each.status): {"description": "Done."} | content(each.reply),
                "default": {"description": "Refused, or failed."} | content(Failure),
            },
        }
        if each.body:
            is_required = any(field.is_required() for field in each.body.model_fields.values())
            described["requestBody"] = {"required": is_required} | content(each.body)
    about = f"Bodies are JSON of at most {MAX_BODY:,} bytes."
    return {
        "openapi": "3.1.0",
        "info": {"title": "actorflow", "version": __version__, "description": about},
        "servers": [{"url": root.removesuffix("/") or "/"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }

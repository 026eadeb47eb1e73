"""Who may make a request, and what they are told when it fails."""

from __future__ import annotations

import hmac
import re
from collections.abc import Awaitable, Callable

import pydantic
from aiohttp import web
from yarl import URL

from actorflow import exceptions as errors
from actorflow._format.errors import printable
from actorflow.web._render import render, root_of
from actorflow.workflow._plain_data import explain

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
SHORTEST_TOKEN = 16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES: list[tuple[type[Exception], int]] = [
    (errors.WorkflowNotFoundError, 404),
    (errors.WorkflowError, 409),
    (errors.SerializationError, 422),
    (errors.ActorflowError, 503),
]


class Guard:
    """Lets a request in only if it has the token or its cookie, and comes from no other site."""

    def __init__(self, token: str) -> None:
        # Only these pass through a link, a header and a shell unchanged.
        if not isinstance(token, str) or not re.fullmatch(rf"[\w.~=/-]{{{SHORTEST_TOKEN},}}", token, re.ASCII):
            raise ValueError(
                f"the dashboard's token must be at least {SHORTEST_TOKEN} letters, digits or marks among _.~=/-; "
                "secrets.token_urlsafe() makes one"
            )
        self._token = token
        # Browsers share cookies among the ports of a host, so each token has a cookie of its own.
        self._cookie = "actorflow-" + hmac.new(token.encode(), b"name", "sha256").hexdigest()[:8]
        self._session = hmac.new(token.encode(), b"session", "sha256").hexdigest()

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if _is_cross_site(request):
            return await _refuse(request, 403, "Forbidden", "requests from other sites are refused")
        if request.method == "GET" and not _is_api(request) and _same(request.query.get("token"), self._token):
            # The token leaves the address bar, and so the history and any link that is copied from it.
            response = web.Response(status=303, headers={"Location": _page_for(request)})
            secure = request.secure or request.headers.get("X-Forwarded-Proto") == "https"
            response.set_cookie(
                self._cookie, self._session, path=root_of(request), httponly=True, samesite="Lax", secure=secure
            )
            return response
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and _same(bearer.strip(), self._token)
        if has_token or _same(request.cookies.get(self._cookie), self._session) or _part(request).startswith("static/"):
            if request.path + "/" == root_of(request):
                return web.Response(status=303, headers={"Location": _page_for(request)})
            return await handler(request)
        why = "this needs the dashboard's token: open the link that has it, or send `Authorization: Bearer TOKEN`"
        response = await _refuse(request, 401, "Unauthorized", why)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _same(given: str | None, secret: str) -> bool:
    return given is not None and given.isascii() and hmac.compare_digest(given, secret)


def _part(request: web.Request) -> str:
    """The path within the dashboard, if it leads anywhere."""
    resource = request.match_info.route.resource
    return (resource.canonical + "/" if resource else request.path)[len(root_of(request)) :]


def _is_api(request: web.Request) -> bool:
    return _part(request).startswith(("api/", "metrics"))


def _page_for(request: web.Request) -> str:
    resource = request.match_info.route.resource
    path = request.rel_url if resource else URL(root_of(request)).with_query(request.query)
    return str(path.without_query_params("token"))


def _is_cross_site(request: web.Request) -> bool:
    if site := request.headers.get("Sec-Fetch-Site"):
        follows_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        return site not in ("same-origin", "none") and not follows_link
    # Browsers leave that header out on plain HTTP, except to loopback.
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


async def _refuse(request: web.Request, status: int, kind: str, message: str) -> web.Response:
    if _is_api(request):
        return web.json_response({"error": {"type": kind, "message": printable(message)}}, status=status)
    return await render(request, "error.html", {"status": status, "message": message}, status)


@web.middleware
async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        response = await _refuse(request, error.status, error.reason.title().replace(" ", ""), error.text or "")
        response.headers.extend({"Allow": error.headers["Allow"]} if "Allow" in error.headers else {})
        return response
    except pydantic.ValidationError as error:
        return await _refuse(request, 400, "BadRequest", explain(error))
    except errors.ActorflowError as error:
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        return await _refuse(request, status, type(error).__name__, str(error))
    except ValueError as error:
        return await _refuse(request, 400, "BadRequest", str(error))


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if isinstance(response, web.FileResponse) else "no-store"

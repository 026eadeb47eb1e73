"""Pages: how one is declared, and what its template can use. Every value is escaped."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import jinja2
from aiohttp import web

from actorflow._display import elapsed, gist
from actorflow._format.errors import printable
from actorflow._node.node import LocalNode
from actorflow._store.records import moment
from actorflow._version import __version__
from actorflow.web._values import preview
from actorflow.workflow._bridge import on_node

T = TypeVar("T")
Page = Callable[[web.Request], Awaitable[Mapping[str, Any]]]
routes = web.RouteTableDef()
_nav: list[tuple[int, str, str]] = []


def page(path: str, template: str, nav: str | None = None, place: int = 50) -> Callable[[Page], Page]:
    """Declare a page: a function of the request that gives its template's values. It is refreshed every second.

    With `nav` it has that entry in the navigation, where entries are sorted by `place`.
    """

    def declare(gather: Page) -> Page:
        @routes.get(f"/{path}", name=template.removesuffix(".html"))
        async def handler(request: web.Request) -> web.Response:
            return await render(request, template, await gather(request))

        _nav.extend([(place, nav, path)] if nav else [])
        return gather

    return declare


async def read(nothing: Any, query: Callable[..., T | Exception], *args: Any) -> T:
    """The answer of a query of the store, or `nothing` if there is no store yet."""

    async def ask(node: LocalNode) -> T:
        store = await node.storage.existing()
        return await store.read(query, *args) if store else nothing

    return await on_node(ask)


def root_of(request: web.Request) -> str:
    return str(request.app.router["runs"].url_for())


async def render(request: web.Request, template: str, values: Mapping[str, Any], status: int = 200) -> web.Response:
    root = root_of(request)

    def url(path: str, /, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return root + path + "?" * bool(given) + urlencode(given, quote_via=quote)

    context = {"url": url, "nav": sorted(_nav), "here": request.path[len(root) :], **values}
    # On a thread, since the loop may be an application's.
    text = await asyncio.to_thread(lambda: _templates.get_template(template).render(context))
    return web.Response(text=printable(text), status=status, content_type="text/html")


def _moment(value: datetime | float) -> datetime:
    return value if isinstance(value, datetime) else moment(value)


def _elapsed(start: datetime | float | None, end: datetime | float | None) -> str:
    return elapsed(_moment(start) if start else None, _moment(end) if end else None) or ""


def _number(value: Any) -> Any:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _plotted(lines: Mapping[str, Iterable[tuple[int, float | None]]], width: int, height: int) -> dict[str, Any] | None:
    """The lines scaled into a box, without what is not a finite number and with at most 400 points each."""
    finite = {name: [(x, y) for x, y in line if y is not None and math.isfinite(y)] for name, line in lines.items()}
    kept = {name: line for name, line in finite.items() if line}
    if not kept:
        return None
    xs, ys = zip(*(point for line in kept.values() for point in line), strict=True)
    left, right, low, high = min(xs), max(xs), min(ys), max(ys)

    def scaled(x: float, y: float) -> str:
        across = (x - left) / (right - left) if right > left else 0.5
        up = (y - low) / (high - low) if high > low else 0.5
        return f"{across * width:.1f},{(1 - up) * height:.1f}"

    # The last point always comes, and a lone one twice, so that it shows as a dot.
    paths = {
        name: " ".join(scaled(*point) for point in (*line[:: math.ceil(len(line) / 400)], line[-1]))
        for name, line in kept.items()
    }
    return {"paths": paths, "x": (left, right), "y": (low, high)}


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("actorflow.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: "" if value is None else value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(moment=_moment, number=_number, gist=gist, preview=preview)
_templates.globals.update(elapsed=_elapsed, plotted=_plotted, version=__version__)

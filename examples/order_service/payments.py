"""A pretend payment provider. Like a real one, it acts once for each Idempotency-Key."""

from aiohttp import web

ledger = web.AppKey("ledger", dict)


async def book(request):
    entries, kind, body = request.app[ledger], request.match_info["kind"], await request.json()
    entry = {"id": f"{kind[:2]}_{len(entries) + 1}", "kind": kind, **body}
    return web.json_response(entries.setdefault(request.headers["Idempotency-Key"], entry))


def make_app():
    app = web.Application()
    app[ledger] = {}
    app.router.add_post("/{kind:charges|refunds}", book)
    return app


if __name__ == "__main__":
    web.run_app(make_app(), host="127.0.0.1", port=8001)

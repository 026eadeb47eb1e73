"""One aiohttp app for both sides, and its clients, which have a process of their own and do as little as they can."""

import asyncio
import sys
import time

import uvloop
from measuring import expect

ROUNDS = 3


async def requests_per_second(start, finish, clients, count):
    """Each request starts a run and is answered once that is on disk. A round lasts until its runs have ended."""
    from aiohttp import web

    started = []

    async def order(request):
        started.append(await start((await request.json())["id"]))
        return web.json_response({"accepted": True}, status=202)

    app = web.Application()
    app.router.add_post("/orders", order)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    rates = []
    for round in range(1 + ROUNDS):
        arguments = map(str, (runner.addresses[0][1], round, clients, count))
        load = await asyncio.create_subprocess_exec(sys.executable, __file__, *arguments, stdout=-1)
        began = float((await load.communicate())[0])
        # The latest runs are the ones that may be unfinished. The rest are checked off the clock.
        for run in started[-clients:]:
            await finish(run)
        rates.append(count / (time.time() - began))
        expect([await finish(run) for run in started], [1] * count)
        started.clear()
    await runner.cleanup()
    return sorted(rates[1:])[ROUNDS // 2]


async def make_requests(port, round, clients, count):
    numbers = iter(range(count))

    async def client(reader, writer):
        for number in numbers:
            body = b'{"id": "order-%d-%d"}' % (round, number)
            writer.write(b"POST /orders HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            expect((await reader.readuntil(b"}"))[:12], b"HTTP/1.1 202")
        writer.close()

    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(clients)]
    print(time.time())
    await asyncio.gather(*(client(*connection) for connection in connections))


if __name__ == "__main__":
    uvloop.run(make_requests(*map(int, sys.argv[1:])))

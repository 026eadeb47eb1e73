"""What a step, and a node with nothing to do, cost the PostgreSQL server."""

import asyncio
import os
import subprocess
import sys
import time

import psutil
import psycopg
import uvloop
from definitions import on_node, sequence
from measuring import main

COUNTERS = """
    SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_lsn() - '0/0',
           xact_commit + xact_rollback, numbackends - 1, pg_backend_pid()
    FROM pg_stat_database WHERE datname = current_database()
"""


def gauge():
    with psycopg.connect(os.environ["BENCH_POSTGRES_URL"], autocommit=True) as connection:
        commits, log, transactions, connections, pid = connection.execute(COUNTERS).fetchone()
        server = psutil.Process(pid).parent()
        seconds = sum(sum(process.cpu_times()[:4]) for process in (server, *server.children()))
    return {"commits": commits, "log": float(log), "transactions": transactions, "CPU": seconds}, connections


def since(before, count):
    return {name: (value - before[name]) / count for name, value in gauge()[0].items()}


async def per_step(runs, steps):
    async def work():
        await asyncio.gather(*(sequence(steps) for _ in range(runs)))

    await work()
    before, rounds = gauge()[0], max(10_000 // (runs * steps), 1)
    for _ in range(rounds):
        await work()
    cost = since(before, rounds * runs * steps)
    return {"value": cost["CPU"] * 1e6, "commits": cost["commits"], "log": cost["log"]}


def idle_node(seconds):
    command = [sys.executable, "-m", "actorflow", "start", "--block", "--app", "definitions"]
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            time.sleep(12)  # The server's counters lag by up to ten seconds.
            before, connections = gauge()
            time.sleep(seconds)
            cost = since(before, seconds)
        finally:
            server.terminate()
    return {"value": cost["CPU"] * 100, "transactions": cost["transactions"], "connections": connections}


if __name__ == "__main__":
    main(globals(), lambda work: uvloop.run(on_node(work)))

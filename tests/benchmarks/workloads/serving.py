"""One replica that answers with a little JSON, under `wrk`. The same code runs on actorflow and on Ray."""

import importlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request

from measuring import expect, main, typical

os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
library = importlib.import_module(os.environ["BENCH_LIBRARY"])
serve = importlib.import_module(f"{library.__name__}.serve")


@serve.deployment
class Hello:
    async def __call__(self, request):
        return {"hello": "world"}


def launch():
    """Gives the URL, and the seconds from a running node to the first reply."""
    library.init(num_cpus=2, include_dashboard=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began = time.perf_counter()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(Hello.bind())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url := f"http://127.0.0.1:{port}/") as reply:
        expect(json.load(reply), {"hello": "world"})
    return url, time.perf_counter() - began


def first_reply():
    return launch()[1]


def replies(connections):
    if not shutil.which("wrk"):
        raise SystemExit("wrk is not installed")
    url, rates = launch()[0], []
    for _ in range(4):
        report = subprocess.check_output(["wrk", "-t1", f"-c{connections}", "-d3s", url], text=True)
        expect(re.findall("Non-2xx.*|Socket errors.*", report), [])
        rates.append(float(re.search(r"Requests/sec:\s*(\S+)", report)[1]))
    return typical(rates)


if __name__ == "__main__":
    main(globals())

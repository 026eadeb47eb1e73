"""Reports how long import, `init` and a first result took, then stays alive until its input closes.

It imports nothing of the harness, so that the time and the memory are the library's alone.
"""

import os
import sys
import time

began = time.perf_counter()
library = __import__(os.environ["BENCH_LIBRARY"])
library.init(num_cpus=2)


@library.remote
def answer():
    return 42


library.get(answer.remote())
print("seconds", time.perf_counter() - began, flush=True)
sys.stdin.read()
library.shutdown()

"""Tasks that a script sends to another node: its own has no CPUs, and the other has two."""

import contextlib
import os
import subprocess
import sys

from measuring import main
from tasks import library, task_batch, task_serial, task_values  # noqa: F401


@contextlib.contextmanager
def ray_cluster():
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
    try:
        cluster.add_node(num_cpus=2)
        yield cluster.address
    finally:
        cluster.shutdown()


@contextlib.contextmanager
def our_cluster():
    for cpus in ("0", "2"):
        subprocess.run([sys.executable, "-m", "actorflow", "start", "--host=127.0.0.1", "--num-cpus", cpus], check=True)
    from actorflow._manager import network

    network.is_here = lambda url, node_id: False  # So that the calls go over TLS, as they do between machines.
    yield "auto"


if __name__ == "__main__":
    with (ray_cluster if os.environ["BENCH_LIBRARY"] == "ray" else our_cluster)() as address:
        library.init(address=address)
        main(globals())
        library.shutdown()

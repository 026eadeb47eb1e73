"""A real peer stops reading. The sender's memory must stay bounded, and no result may be lost."""

import os
import re
import signal
from contextlib import contextmanager

import psutil
import pytest
from cluster_support import Counter, call
from support import until

import actorflow as af
from actorflow._cluster.links import Links
from actorflow._model import runtime
from actorflow.cluster_utils import Cluster

MB = 1 << 20


def private_memory(pid):
    """Without mapped files, in which large values lie whether or not they are being sent."""
    info = psutil.Process(pid).memory_info()
    return info.rss - getattr(info, "shared", 0)


@contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("kind", ["task", "actor"])
def test_calls_wait_at_the_sender_while_a_node_does_not_read(kind):
    with Cluster() as cluster:
        cluster.add_node(num_cpus=1)
        af.init(address=cluster.address)
        counter = Counter.remote()
        send = call.remote if kind == "task" else counter.call.remote
        pid = af.get(send(os.getppid))
        node, before = runtime.active, private_memory(os.getpid())
        links = [connection.link for connection in node.part(Links).connections]

        with suspended(pid):
            refs = [send(len, bytes([index]) * 8 * MB) for index in range(4)]
            until(lambda: any(link.congested for link in links))
            held = [send(len, bytes([index]) * 2 * MB) for index in range(80)]
            until(lambda: all(ref._state for ref in held))
            af.cancel(af.put(None))  # By its return, the node has had a turn in which to send them.
            assert {ref._state.state.name for ref in held} == {"QUEUED"}
            assert private_memory(os.getpid()) - before < 40 * MB

        assert af.get(refs + held) == [8 * MB] * 4 + [2 * MB] * 80
        af.shutdown()


SCRIPT = """
    import os, pathlib, time
    import actorflow as af

    @af.remote
    class Talker:
        def node(self):
            return os.getppid()

        def talk(self):
            pathlib.Path("listening").write_text(str(os.getppid()))
            while not os.path.exists("go"):
                time.sleep(0.01)
            for number in range(8000):
                print(number, "x" * 10_000)
            print("and a last word", flush=True)
            pathlib.Path("said").touch()
            return "finished"

    talker = Talker.options(name="talker", lifetime="detached").remote()
    print(af.get(talker.talk.remote()))
    af.get(talker.node.remote())
    af.kill(talker)
"""


def test_output_for_a_suspended_script_is_dropped_past_a_bound_and_counted(project, tmp_path):
    with open(tmp_path / "output", "w") as output:
        script = project.start(project.write("script.py", SCRIPT), stdout=output, stderr=output)
    pid = int(until(lambda: project.lines("listening"), 60)[0])
    before = private_memory(pid)

    with suspended(script.pid):
        project.write("go", "")
        until((project.path / "said").exists, 60)  # The actor is not held up, though it prints 80 MB.
        assert private_memory(pid) - before < 30 * MB

    assert script.wait(60) == 0
    text = (tmp_path / "output").read_text()
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"\[([\d,]+) lines of output were dropped", text))
    assert dropped > 7000
    assert dropped + text.count("x\n") + text.count("a last word") == 8001
    assert "finished" in text.splitlines()

import os
import signal
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest
from serve_support import fetch, overview, start
from support import is_alive, until

import actorflow as af
from actorflow import serve
from actorflow.cluster_utils import Cluster

MODULE = """
    import os
    from actorflow import serve

    @serve.deployment
    class Greeter:
        def __init__(self, weights=b""):
            self.size = len(weights)

        def __call__(self):
            return f"{word} {{self.size}}"

    app = Greeter.bind()
"""


def text_at(url, path):
    with suppress(ConnectionError):
        return fetch(url, path).text
    return None


def test_deployments_outlive_their_script_and_their_manager(project):
    project.write("greeter.py", MODULE.format(word="hello"))
    project.write("elsewhere/greeter.py", MODULE.format(word="hi"))
    project.cli("start", "--num-cpus", "2")
    url = project.run(
        """
        import socket
        import actorflow as af, greeter
        from actorflow import serve

        af.init(address="auto")
        with socket.create_server(("127.0.0.1", 0)) as taken:
            try:
                serve.start(http_options={"port": taken.getsockname()[1]})
            except serve.exceptions.ServeError as error:
                assert "already in use" in str(error), error
        print(serve.start(http_options={"port": 0}))
        serve.run(greeter.Greeter.bind(bytes(2_000_000)), route_prefix="/one")
        serve.run(greeter.app, name="brief", route_prefix="/brief")
        serve.delete("brief")
        """
    ).stdout.strip()
    options = ["--address", "auto", "--non-blocking", "--name", "two", "--route-prefix", "/two"]
    project.cli("serve", "run", "greeter:app", *options, cwd=project.path / "elsewhere")
    assert (text_at(url, "/one"), text_at(url, "/two")) == ("hello 2000000", "hi 0")

    (manager,) = project.json("status")["nodes"]
    os.kill(manager["pid"], signal.SIGKILL)
    until(lambda: not any(is_alive(own["pid"]) for own in manager["contexts"]))
    project.cli("start", "--num-cpus", "2")
    assert until(lambda: text_at(url, "/one")) == "hello 2000000"
    assert (text_at(url, "/two"), fetch(url, "/brief").status) == ("hi 0", 404)

    project.cli("stop")
    assert text_at(url, "/one") is None
    with pytest.raises(serve.exceptions.ServeError, match="comes back with `actorflow start`"):
        serve.get_app_handle("two")
    af.shutdown()
    project.cli("start", "--num-cpus", "2")
    assert until(lambda: text_at(url, "/two")) == "hi 0"
    assert set(project.json("serve", "status")["applications"]) == {"default", "two"}
    assert project.json("serve", "shutdown") == {"stopped": True}
    assert text_at(url, "/one") is None
    assert project.json("workflow", "list") == []


def test_the_command_serves_in_its_own_process_until_another_shuts_it_down(project):
    project.write("greeter.py", MODULE.format(word="hello"))
    assert "has no attribute 'ap'" in project.cli("serve", "run", "greeter:ap", code=1).stderr
    running = project.start("-m", "actorflow", "serve", "run", "greeter:app", "--port", "0")
    url = running.stderr.readline().split()[-1]
    assert fetch(url).text == "hello 0"
    row = project.cli("serve", "status").stdout.splitlines()[-1]
    assert row.split() == ["default", "/", "RUNNING", "Greeter", "HEALTHY", "1/1", "0", "0"]
    project.cli("serve", "shutdown")
    assert running.wait(30) == 0
    with pytest.raises(ConnectionRefusedError):
        fetch(url)


def test_a_scripts_workflow_reaches_its_deployments_from_the_manager(project):
    ended = project.run(
        """
        from actorflow import serve, workflow

        @serve.deployment
        def double(value):
            return value * 2

        @workflow.define
        async def twice(handle, value):
            return await handle.remote(await handle.remote(value))

        serve.start(http_options={"port": 0})
        print(workflow.run(twice.bind(serve.run(double.bind()), 3)))
        """
    )
    assert ended.stdout == "12\n"


def test_replicas_spread_over_nodes_and_serve_moves_when_its_own_is_lost():
    @serve.deployment(num_replicas=2)
    def where():
        return af.get_runtime_context().get_node_id()

    with Cluster() as cluster:
        machines = [cluster.add_node(num_cpus=1) for _ in range(2)]
        af.init(address=cluster.address)
        url = start()
        handle = serve.run(where.bind())
        assert {fetch(url).text for _ in range(4)} == {machine.node_id for machine in machines}

        def is_proxy(process):
            return any(one.laddr.port == urlsplit(url).port for one in process.net_connections("tcp"))

        machines.sort(key=lambda machine: any(map(is_proxy, psutil.Process(machine.pid).children())))
        survivor, host = machines
        cluster.remove_node(host, allow_graceful=False)
        assert until(lambda: text_at(url, "/") == survivor.node_id, 60)
        until(lambda: overview("where").replicas == "2/2")
        assert handle.remote().result() == survivor.node_id
        af.shutdown()

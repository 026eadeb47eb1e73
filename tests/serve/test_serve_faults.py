import asyncio
import os
import signal
import time

import pytest
from serve_support import fetch, overview, receive, send, start, traffic, until_load
from support import eventually, is_alive, until

import actorflow as af
from actorflow import serve
from actorflow.serve.exceptions import DeploymentFailedError, DeploymentUnavailableError


def noted(path):
    return [int(line) for line in path.read_text().split()]


def test_a_constructor_that_cannot_import_fails_loudly_once(project):
    ended = project.run(
        """
        import os
        from actorflow import serve

        @serve.deployment
        class Counter:
            def __init__(self):
                print(os.getpid(), file=open("tries", "a"))
                import no_such_module

        serve.start(http_options={"port": 0})
        try:
            Counter.deploy()
        finally:
            app = serve.status().applications["Counter"]
            print(app.status, app.deployments["Counter"].status)
        """,
        code=1,
    )
    assert ended.stdout.split() == ["DEPLOY_FAILED"] * 2
    assert ended.stderr.count("ModuleNotFoundError") == ended.stderr.count("import no_such_module") == 1
    assert "ready" not in ended.stderr
    assert "actorflow/" not in ended.stderr.partition("failed to start")[2]
    assert len(project.lines("tries")) == 3


def test_constructors_that_hang_die_or_fail_in_part(node, tmp_path):
    url = start()

    @serve.deployment(max_constructor_retry_count=2)
    class Faulty:
        def __init__(self, fault):
            with open(tmp_path / fault, "a") as file:
                print(os.getpid(), file=file)
            first = (tmp_path / fault).read_text().split()[0] == str(os.getpid())
            if fault == "hangs":
                time.sleep(1000)
            if fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if (fault == "second" and not first) or (fault == "once" and first):
                raise OSError("the disk is busy")

        def __call__(self):
            return "working"

    hasty = Faulty.options(startup_timeout_s=3, max_constructor_retry_count=1)
    for app, tries, message in [
        (hasty.bind("hangs"), 1, r"(?s)startup_timeout_s of 3.*in __init__\s+time\.sleep\(1000\)$"),
        (Faulty.bind("dies"), 2, "SIGKILL"),
        (Faulty.options(num_replicas=2).bind("second"), 3, "the disk is busy"),
    ]:
        with pytest.raises(DeploymentFailedError, match=message):
            serve.run(app)
        until(lambda: not overview("Faulty").replica_states)
        pids = noted(tmp_path / app.args[0])
        assert len(pids) == tries
        until(lambda pids=pids: not any(map(is_alive, pids)))
        assert (serve.status().applications["default"].status, fetch(url).status) == ("DEPLOY_FAILED", 503)
    with pytest.raises(DeploymentUnavailableError):
        serve.get_app_handle("default").remote().result()
    with pytest.raises(DeploymentFailedError, match="GPU"):
        serve.run(Faulty.options(ray_actor_options={"num_gpus": 64}).bind("none"))
    serve.run(Faulty.bind("once"))
    assert (len(noted(tmp_path / "once")), fetch(url).text) == (2, "working")


async def test_a_slow_constructor_shows_where_it_waits(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr("actorflow.serve._deploying._WARN_AFTER", 0.05)
    monkeypatch.setattr("actorflow.serve._startup._REPORT_INTERVAL", 0.01)

    async def load_weights():
        await eventually((tmp_path / "go").exists, 100)

    @serve.deployment(actor_options={"mode": "loop"})
    class Slow:
        async def __init__(self):
            await load_weights()

    async with af.Node():
        await serve.start_async(http_options={"port": 0})
        running = asyncio.create_task(serve.run_async(Slow.bind()))
        await eventually(lambda: "await load_weights()" in caplog.text)
        assert "Slow of 'default' is still waiting for a replica's constructor" in caplog.text
        assert "in load_weights" in (await serve.status_async()).applications["default"].messages[0]
        (tmp_path / "go").touch()
        await running


def test_steady_traffic_survives_a_good_update_a_broken_one_and_a_kill(node):
    @serve.deployment(num_replicas=2, max_constructor_retry_count=2)
    class Version:
        def __init__(self, name):
            self.name = name.upper()

        async def __call__(self):
            await asyncio.sleep(0.02)
            return f"{self.name} {os.getpid()}"

    @serve.deployment
    class Proxy:
        def __init__(self, version):
            self.version = version

        async def __call__(self):
            return await self.version.remote()

    def next_texts(count=30):
        now = time.monotonic()
        until(lambda: len([reply for reply in replies if reply.sent_at > now]) >= count)
        return {reply.text for reply in replies if reply.sent_at > now}

    url = start()
    serve.run(Version.bind("one"))
    with traffic(url) as replies:
        first = next_texts()
        serve.run(Version.bind("two"))
        second = next_texts()
        assert {text[:3] for text in second} == {"TWO"}
        until(lambda: not any(is_alive(int(text[4:])) for text in first))

        with pytest.raises(DeploymentFailedError, match=r"(?s)earlier version goes on serving.*AttributeError"):
            serve.run(Proxy.bind(Version.bind(None)))
        assert next_texts() == second
        assert {reply.status for reply in replies} == {200}

        os.kill(int(min(second)[4:]), signal.SIGKILL)
        until(lambda: next_texts(5) - second - {"Internal Server Error"})
        replaced_at = time.monotonic()

        serve.run(Proxy.bind(Version.options(name="Other", num_replicas=1).bind("six")))
        assert {text[:3] for text in next_texts()} == {"SIX"}
        until(lambda: set(serve.status().applications["default"].deployments) == {"Proxy", "Other"})
    failed = [reply.sent_at for reply in replies if reply.status != 200]
    assert len(failed) <= 4 and all(sent_at < replaced_at for sent_at in failed)  # At most one for each client.


def test_settings_change_in_place_and_a_sick_replica_is_replaced(node, tmp_path):
    @serve.deployment(user_config={"word": "a"}, health_check_period_s=0.05)
    class Tunable:
        sick = False

        def reconfigure(self, config):
            self.word = "half-done"
            self.word = config["word"]

        def check_health(self):
            if self.sick:
                raise OSError("lost the database")

        async def __call__(self, sick=False):
            self.sick = sick
            return self.word, os.getpid()

        def __del__(self):
            with open(tmp_path / "ended", "a") as file:
                print(os.getpid(), file=file)

    start()
    handle = serve.run(Tunable.bind())
    _, first = handle.remote().result()
    serve.run(Tunable.options(user_config={"word": "b"}).bind())
    assert handle.remote().result() == ("b", first)
    with pytest.raises(DeploymentFailedError, match="KeyError: 'word'"):
        serve.run(Tunable.options(user_config={}).bind())
    word, second = handle.remote(sick=True).result()
    assert word == "b" and second != first
    until(lambda: not is_alive(second))
    word, third = handle.remote().result()
    serve.delete("default")
    until(lambda: not is_alive(third))
    assert (word, noted(tmp_path / "ended")) == ("b", [first, second, third])


def test_replicas_follow_the_load_from_none_and_back(node, tmp_path):
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 1, "look_back_period_s": 0.3}

    @serve.deployment(
        max_ongoing_requests=1, autoscaling_config=scaling | {"upscale_delay_s": 0, "downscale_delay_s": 0}
    )
    async def wait():
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        return os.getpid()

    url = start()
    serve.run(wait.bind())
    until(lambda: not overview("wait").replica_states)
    clients = [send(url) for _ in range(4)]
    until_load("wait", 2, 2)
    (tmp_path / "go").touch()
    assert len({receive(client).json() for client in clients}) == 2
    until(lambda: not overview("wait").replica_states)
    assert overview("wait").status == "HEALTHY"


def test_an_update_makes_room_when_the_old_replica_holds_the_resources():
    @serve.deployment(ray_actor_options={"resources": {"card": 1}, "runtime_env": {"env_vars": {"MODEL": "m"}}})
    class Model:
        def __init__(self, version):
            self.version = version

        def __call__(self):
            return os.environ["MODEL"] + self.version

    af.init(num_cpus=1, resources={"card": 1})
    url = start()
    serve.run(Model.bind("1"))
    with traffic(url, clients=1) as replies:
        until(lambda: replies)
        serve.run(Model.bind("2"))
        until(lambda: replies[-1].text == "m2")
    assert {reply[1:] for reply in replies} == {(200, "m1"), (200, "m2")}

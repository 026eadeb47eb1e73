"""Programs as a Ray user writes them, run as scripts with nothing changed but the import."""

import textwrap

import pytest

PROGRAMS = {}

PROGRAMS["data flow"] = """
    import collections, logging, random
    import numpy as np
    ray.init(num_cpus=2, include_dashboard=False, ignore_reinit_error=True, logging_level=logging.ERROR)
    assert not logging.getLogger("actorflow").isEnabledFor(logging.WARNING)
    assert ray.is_initialized() and ray.cluster_resources()["CPU"] == 2

    @ray.remote(num_cpus=0.5, max_retries=0, scheduling_strategy="SPREAD")
    def sample(seed, count):
        rng = random.Random(seed)
        return sum(rng.random() ** 2 + rng.random() ** 2 <= 1 for _ in range(count))

    pending, hits = [sample.options(name=f"sample {seed}").remote(seed, 5000) for seed in range(8)], 0
    while pending:
        done, pending = ray.wait(ray_waitables=pending, num_returns=1, timeout=None)
        hits += sum(ray.get(object_refs=done))
    assert abs(hits / 10_000 - 3.14) < 0.1
    assert (ray.get([]), ray.wait([])) == ([], ([], []))

    @ray.remote
    def split(text, parts):
        return [[word for word in text.split() if len(word) % parts == part] for part in range(parts)]

    @ray.remote
    def tally(*groups):
        return collections.Counter(word for group in groups for word in group)

    mapped = [split.options(num_returns=2).remote(ray.put(text), 2) for text in ("a bb a", "bb ccc")]
    counts = ray.get([tally.remote(*column) for column in zip(*mapped)])
    assert counts == [{"bb": 2}, {"a": 2, "ccc": 1}]

    @ray.remote
    def fibonacci(n):
        return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert ray.get(fibonacci.remote(4)) == 3

    @ray.remote(num_returns="streaming")
    def rows(matrix):
        yield from matrix[:3]

    assert [ray.get(ref).sum() for ref in rows.remote(ray.put(np.ones((400, 400))))] == [400] * 3
    assert ray.get(ray.remote(lambda x: x + 1).remote(1)) == 2
    assert ray.get(fibonacci.bind(fibonacci.bind(3)).execute()) == 1
    ray.shutdown()
"""

PROGRAMS["actors"] = """
    import asyncio
    ray.init(num_cpus=2, namespace="training", runtime_env={"env_vars": {"STAGE": "test"}})

    @ray.remote
    class Server:
        RATE = 0.5

        def __init__(self):
            self.weight = 0.0

        @staticmethod
        def clip(gradient):
            return max(-100, min(100, gradient))

        def apply(self, *gradients):
            self.weight -= Server.RATE * Server.clip(sum(gradients) / len(gradients))
            return self.weight

        @ray.method(num_returns=2)
        def describe(self):
            return ray.get_runtime_context().get_actor_name(), os.environ["STAGE"]

    class Learner:
        def __init__(self, target):
            self.target = target

        @ray.method
        def gradient(self, weight):
            return weight - self.target

    server = Server.options(name="server", get_if_exists=True).remote()
    learners = [ray.remote(num_cpus=0.5)(Learner).remote(target) for target in (2, 4)]
    assert ray.get([learner.__ray_ready__.remote() for learner in learners]) == [True, True]
    weight = 0.0
    for _ in range(30):
        weight = server.apply.remote(*[learner.gradient.remote(weight) for learner in learners])
    assert round(ray.get(weight), 3) == 3
    assert ray.get(ray.get_actor("server", namespace="training").describe.remote()) == ["server", "test"]
    assert list(ray.util.ActorPool(learners[:1]).map(lambda a, v: a.gradient.remote(v), [2, 3])) == [0, 1]

    @ray.remote
    class Tree:
        def __init__(self, depth):
            self.children = [Tree.remote(depth - 1) for _ in range(2 if depth else 0)]

        def size(self):
            return 1 + sum(ray.get([child.size.remote() for child in self.children]))

    assert ray.get(Tree.remote(1).size.remote()) == 3

    @ray.remote(num_cpus=0)
    class Signal:
        def __init__(self):
            self.event = asyncio.Event()

        def send(self):
            self.event.set()

        async def wait(self):
            await self.event.wait()

    @ray.remote
    def go_on(signal):
        ray.get(signal.wait.remote())
        return "went"

    async def main():
        signal = Signal.remote()
        refs = [go_on.remote(signal) for _ in range(2)]
        assert ray.wait(refs, timeout=0)[0] == []
        await signal.send.remote()
        return await asyncio.gather(refs[0], asyncio.wrap_future(refs[1].future()))

    assert asyncio.run(main()) == ["went", "went"]
"""

PROGRAMS["failures"] = """
    import time
    from pytest import raises
    from actorflow.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

    @ray.remote(retry_exceptions=[KeyError])
    def fail():
        raise ValueError("bad")

    for caught in (ValueError, RayTaskError, RayError):
        with raises(caught, match="bad"):
            ray.get(fail.remote())

    sleeping = ray.remote(lambda: time.sleep(600)).remote()
    with raises(GetTimeoutError):
        ray.get(sleeping, timeout=0.01)
    ray.cancel(ray_waitable=sleeping, force=True)
    with raises(ray.exceptions.TaskCancelledError):
        ray.get(sleeping)
    with raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())

    @ray.remote(max_restarts=1, max_task_retries=-1)
    class Fragile:
        def work(self):
            if not ray.get_runtime_context().was_current_actor_reconstructed:
                os._exit(1)
            return "recovered"

        def leave(self):
            ray.actor.exit_actor()

    for end in (ray.kill, lambda actor: actor.leave.remote(), lambda actor: actor.__ray_terminate__.remote()):
        actor = Fragile.remote()
        assert ray.get(actor.work.remote()) == "recovered"
        end(actor)
        with raises(RayActorError):
            ray.get(actor.work.remote())
    with raises(ValueError):
        ray.get_actor("nobody")
    with raises(TypeError, match="inherit from Fragile.__wrapped__"):
        class Child(Fragile): ...
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_ray_program_runs(project, name):
    result = project.run(f"import os\nimport actorflow as ray\n{textwrap.dedent(PROGRAMS[name])}\nprint('finished')")
    assert result.stdout == "finished\n"

"""The rules of applications and deployments, under random events and a clock of our own."""

import random

import pytest

from actorflow.serve._application_state import ApplicationState
from actorflow.serve._autoscaling import Autoscaler
from actorflow.serve._deployment_state import ActionKind
from actorflow.serve._specs import AppSpec, DeploymentSpec, Settings
from actorflow.serve.config import AutoscalingConfig


def random_spec(rng, number, broken):
    names = rng.sample("abc", rng.randint(1, 3))
    bad = rng.choice(names) if broken else None
    deployments = {
        name: DeploymentSpec(
            name,
            b"broken" if name == bad else b"",
            repr(names[index:]).encode() if name != bad and rng.random() < 0.6 else b"%d" % number,
            Settings(num_replicas=rng.randint(1, 6), rolling_update_percentage=rng.choice([0.2, 0.5, 1])),
            user_config=b"%d" % rng.randrange(2),
            calls=frozenset(names[index + 1 :]),
        )
        for index, name in enumerate(names)
    }
    return AppSpec("app", "/", names[0], deployments)


class World:
    """Carries out the actions in a random order, and late."""

    def __init__(self, rng, spec):
        self.rng, self.now, self.pending, self.broken_starts = rng, 0.0, [], 0
        self.app = ApplicationState(spec, 0, lambda: None)

    def step(self):
        self.now += 0.05
        self.pending += self.app.plan(self.now)
        if not self.pending or self.rng.random() < 0.3:
            return
        kind, state, replica = self.pending.pop(self.rng.randrange(len(self.pending)))
        if kind is ActionKind.STOP:
            state.gone(replica)
        elif kind is ActionKind.RECONFIGURE:
            state.reconfigured(replica, state.spec.user_config, None)
        elif replica.state == "STARTING":
            if replica.spec.code == b"broken" or (not replica.failed_tries and self.rng.random() < 0.2):
                self.broken_starts += replica.spec.code == b"broken"
                state.failed_to_start(replica, "the reason", self.now)
                state.gone(replica)
            else:
                state.started(replica, self.now)

    def settle(self, check=lambda: None):
        for _ in range(2000):
            self.step()
            check()
            self.pending += self.app.plan(self.now)
            if not (self.pending or self.app.needs_time()):
                return
        raise AssertionError("it never came to rest")


@pytest.mark.parametrize("seed", range(8))
def test_updates_keep_capacity_and_end_in_the_last_good_version(seed):
    rng = random.Random(seed)
    world = World(rng, last_ready := random_spec(rng, 0, broken=False))
    world.settle()
    app = world.app
    for number in range(1, 40):
        spec, world.broken_starts = random_spec(rng, number, broken := rng.random() < 0.4), 0

        def check(last_ready=last_ready, spec=spec, broken=broken):
            for name, wanted in app.live.deployments.items():
                counts = [one.deployments.get(name, wanted).settings.num_replicas for one in (last_ready, spec)]
                assert len(app.deployments[name].router.replicas) >= min(counts)
            for state in app.deployments.values():
                assert all(replica.state == "RUNNING" for replica in state.router.replicas)
                if broken and state.spec.name in last_ready.deployments:
                    assert all(
                        one.spec.digest == last_ready.deployments[one.spec.name].digest for one in state.router.replicas
                    )

        app.deploy(spec, 0)
        world.settle(check)
        last_ready = last_ready if broken else spec
        assert app.status == ("DEPLOY_FAILED" if broken else "RUNNING")
        assert world.broken_starts <= 3 * 6
        assert {
            name: [(replica.spec.digest, replica.user_config) for replica in state.replicas]
            for name, state in app.deployments.items()
        } == {
            name: [(one.digest, one.user_config)] * one.settings.num_replicas
            for name, one in last_ready.deployments.items()
        }
    app.deploy(random_spec(rng, 40, broken=False), 0)
    for _ in range(rng.randrange(20)):
        world.step()
    app.delete()
    world.settle()
    assert app.is_gone()


def test_a_replacement_that_cannot_start_is_given_up_and_shows():
    world = World(random.Random(0), AppSpec("app", "/", "a", {"a": DeploymentSpec("a", b"", b"", Settings())}))
    world.settle()
    state = world.app.deployments["a"]
    state.spec = state.spec._replace(code=b"broken")
    state.lost(replica := state.replicas[0], "it died", world.now)
    state.gone(replica)
    world.settle()
    status = world.app.overview()
    assert (world.broken_starts, status.status) == (3, "UNHEALTHY")
    assert status.message.endswith("3 times in a row:\nthe reason")


def test_scaling_waits_out_its_delays_and_keeps_a_replica_that_is_used():
    config = AutoscalingConfig(0, None, 4, look_back_period_s=2, upscale_delay_s=3, downscale_delay_s=10)
    scaler, count, history = Autoscaler(config), 0, {}
    for second in range(100):
        load = 20 if second in (5, *range(20, 30)) else 0
        requests = min(max(second - 4, 0), 60)  # Short ones, which no sample sees, until second 64.
        count = history[second] = scaler.decide(count, load, requests, second)
    changes = {second: count for second, count in history.items() if count != history.get(second - 1, 0)}
    assert changes == {5: 1, 23: 4, 42: 1, 77: 0}

"""What scripts, Tune, Train and Serve stored with release 0.1.0 goes on, with another interpreter in another folder."""

import fcntl
import sys

import pytest
from upgrade_support import HERE, OldStore

pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stored code is that of Python 3.11")


def copy(project, name):
    return project.write(name, (HERE / "shop" / name).read_text())


def test_a_scripts_runs_go_on_with_their_stored_code(storage, project):
    old = OldStore("script", storage, project)
    project.cli("workflow", "resume", "stalls", "fails", "graph")
    assert [old.effects(name) for name in ("stalls", "fails", "graph")] == [["send again"]] * 3


def test_a_script_is_run_again(storage, project):
    old = OldStore("script", storage, project)
    assert project.python(copy(project, "report.py"), "stalls", "fails", "graph").stdout == "[3, 6, 9]\n"
    assert [old.effects(name) for name in ("stalls", "fails", "graph")] == [["send again"]] * 3


def test_a_search_and_a_training_run_are_restored(storage, project):
    old = OldStore("trials", storage, project)
    copy(project, "models.py")
    project.run(
        """
        import actorflow as af, models
        from actorflow import train, tune

        af.init(num_cpus=2)
        assert train.get_run("training").run_status == "ABORTED"
        results = tune.Tuner.restore("results/search", models.trial).fit()
        assert [(one.config["width"], one.metrics["epoch"]) for one in results] == [(1, 2), (2, 2), (3, 2)]
        assert models.trainer().fit().metrics == {"epoch": 2}
        """
    )
    assert old.effects(None) == ["training epoch 2", "width 2 epoch 2", *(f"width 3 epoch {n}" for n in range(3))]


@pytest.fixture
def stored_port():
    """Tests that run side by side take turns with it."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def test_serve_comes_back(stored_port, storage, project):
    OldStore("serve", storage, project)
    copy(project, "models.py")
    project.cli("start", "--num-cpus", "2")
    ended = project.run(
        """
        import actorflow as af
        from actorflow import serve

        af.init(address="auto")
        print(serve.get_app_handle("greeter").remote("you").result())
        serve.shutdown()
        """
    )
    assert ended.stdout == "hello, you\n"

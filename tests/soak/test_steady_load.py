"""Steady load on an embedded node and on a manager, on both databases, side by side.

SOAK_MINUTES sets the length. The samples go to samples.jsonl in the test's folder as they are taken, and
`PYTHONPATH=tests python tests/soak/test_steady_load.py FILE` shows the trend so far.
"""

import json
import os
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from soak_support import role_of
from support import started_processes

MINUTES = float(os.environ.get("SOAK_MINUTES", 60))
APP = Path(__file__).with_name("steady_app.py")
# By how much the last quarter's median may pass the second quarter's. The first is the warm-up.
# Each of a node's three connections to SQLite fills a cache of 2 MB.
ALLOWED = {"MB": 6, "objects": 1000, "handles": 2, "threads": 1, "processes": 1, "shared files": 2}
# The log's file is as long as the log has ever been, and is cut back only to 16 MB. So it has a ceiling, not a slope.
LARGEST_WAL = 32


def sample(folders):
    """Figures by subject, which is a set-up or one of its processes."""
    figures = {folder.name: Counter() for folder in folders}
    for process in started_processes():
        with suppress(psutil.Error):
            folder = Path(process.environ()["ACTORFLOW_TEMP_DIR"]).parent
            own = {
                "MB": process.memory_info().rss / 1e6,
                "handles": process.num_fds(),
                "threads": process.num_threads(),
            }
            with suppress(FileNotFoundError):
                own["objects"] = int((folder / f"objects-{process.pid}").read_text())
            figures[f"{folder.name} {role_of(process)} {process.pid}"] = own
            figures[folder.name]["processes"] += 1
    for folder in folders:
        figures[folder.name]["shared files"] = sum(len(files) for _, _, files in os.walk(folder / "scratch"))
        for log in folder.glob("store/*-wal"):
            figures[folder.name]["WAL MB"] = log.stat().st_size / 1e6
    return figures


def trends(file):
    """The median of each quarter and the peak, for every figure that was there from the warm-up to the end."""
    samples = [json.loads(line) for line in Path(file).read_text().splitlines()]
    series = defaultdict(lambda: [[], [], [], []])
    for index, figures in enumerate(samples):
        for subject, own in figures.items():
            for name, value in own.items():
                series[subject, name][4 * index // len(samples)].append(value)
    found = {}
    for (subject, name), quarters in sorted(series.items()):
        if all(quarters):
            medians, peak = [statistics.median(quarter) for quarter in quarters], max(map(max, quarters))
            print(f"{subject:36}{name:14}", *(f"{median:10.1f}" for median in medians), f"  peak {peak:.1f}")
            found[subject, name] = medians, peak
    return found


@pytest.mark.timeout(MINUTES * 60 + 600)
def test_memory_handles_and_the_log_stay_flat_under_steady_load(project, postgres_server, tmp_path):
    apps, managers = {}, []
    for database in ("sqlite", "postgres"):
        for kind in ("embedded", "manager"):
            (folder := tmp_path / f"{kind}-{database}").mkdir()
            (folder / "scratch").mkdir()
            storage = postgres_server.new_database() if database == "postgres" else str(folder / "store")
            env = {"ACTORFLOW_STORAGE": storage, "ACTORFLOW_TEMP_DIR": str(folder / "scratch")}
            options = {"cwd": folder, "env": env, "stderr": None}
            if kind == "manager":
                command = "-m", "actorflow", "start", "--block", "--num-cpus", 1, "--retention", "120s"
                managers.append(project.start(*command, **options))
                assert "Started" in managers[-1].stdout.readline()
            apps[folder] = project.start(APP, kind, **options)

    print(file := tmp_path / "samples.jsonl")
    end = time.monotonic() + MINUTES * 60
    while time.monotonic() < end:
        time.sleep(min(MINUTES, 10))
        assert all(process.poll() is None for process in [*apps.values(), *managers])
        with file.open("a") as samples:
            print(json.dumps(sample(apps)), file=samples)

    for folder, app in apps.items():
        (folder / "stop").touch()
        rounds = app.communicate(timeout=180)[0]
        assert app.returncode == 0
        print(folder.name, "made", int(rounds), "rounds")
    for manager in managers:
        manager.terminate()
        assert manager.wait(60) == 0

    found = trends(file)
    assert {name for _, name in found} == {*ALLOWED, "WAL MB"}
    growth = {key: medians[3] - medians[1] for key, (medians, _) in found.items() if key[1] in ALLOWED}
    assert not {key: amount for key, amount in growth.items() if amount > ALLOWED[key[1]]}
    assert max(peak for (_, name), (_, peak) in found.items() if name == "WAL MB") < LARGEST_WAL
    assert not [left for folder in apps for left in (folder / "scratch").iterdir()]


if __name__ == "__main__":
    trends(sys.argv[1])

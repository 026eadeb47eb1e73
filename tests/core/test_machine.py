import os

import pytest

from actorflow._system import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1600000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_the_cpus_follow_the_affinity_and_the_containers_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(machine, "CGROUPS", write(tmp_path, files))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert machine.count_cpus() == cpus


def test_a_gpus_index_counts_only_the_devices_in_reach_in_the_order_of_their_bus(tmp_path, monkeypatch):
    minors = {"0000:18:00.0": 2, "0000:3b:00.0": 0, "0000:86:00.0": 1}
    described = {
        f"{bus}/information": f"Model: \t\t Tesla\nGPU UUID: \t GPU-{minor}abc-def\nDevice Minor: \t {minor}\n"
        for bus, minor in minors.items()
    }
    monkeypatch.setattr(machine, "NVIDIA_DRIVER", write(tmp_path / "driver", described))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def seen_by(job, *minors):
        files = dict.fromkeys(["nvidiactl", *(f"nvidia{minor}" for minor in minors)], "")
        monkeypatch.setattr(machine, "DEVICES", write(tmp_path / job, files))
        return {name: machine.device_of(name) for name in machine.find_gpus(None)}

    assert seen_by("one", 0) == {"0": "nvidia0"}
    assert seen_by("other", 1, 2) == {"0": "nvidia2", "1": "nvidia1"}
    assert (machine.device_of("GPU-1abc"), machine.device_of("7")) == ("nvidia1", "7")

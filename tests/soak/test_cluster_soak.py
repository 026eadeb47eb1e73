import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from databases import require


def test_three_machines_lose_and_repeat_nothing_under_kills_freezes_partitions_and_restarts(tmp_path):
    for program in ("ip", "unshare", "nsenter"):
        require(program, "/usr/sbin")
    if os.geteuid():
        pytest.skip("making network namespaces needs root")
    script = Path(__file__).with_name("machines_under_faults.py")
    env = os.environ | {"PYTHONPATH": str(script.parents[1]), "ACTORFLOW_LEASE": "5"}
    # In a network of its own, so that the machine's is left alone.
    command = ["unshare", "--net", sys.executable, script, os.environ.get("SOAK_FAULTS", "60")]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    print(counts := json.loads((tmp_path / "counts.json").read_text()))
    assert counts["lost runs"] == counts["recorded steps repeated"] == counts["writes of replaced owners"] == 0
    assert counts["wrong task results"] == counts["gets that hung"] == 0
    assert counts["runs taken over"] and counts["steps on another machine"] and counts["tasks"]

"""The main job, from end to end: a workflow outlives its script, its manager is killed, and it is resumed.

python demo.py [FOLDER]      # by default, the standard library. It uses a temporary store.
"""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import word_index

import actorflow as af
from actorflow import workflow


def run(*command, show=True, **variables):
    """Run a command as from a shell in this folder, and give its output."""
    if show:
        print(f"\n$ {' '.join([*(f'{name}={value}' for name, value in variables.items()), *command])}", flush=True)
    arguments = [sys.executable, *(command[1:] if command[0] == "python" else ("-m", *command))]
    output = subprocess.run(
        arguments, cwd=Path(__file__).parent, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    if show:
        lines = output.splitlines()
        print(*lines if len(lines) < 9 else [*lines[:2], f"... {len(lines) - 4} lines ...", *lines[-2:]], sep="\n")
    return output


def finished_steps():
    steps = json.loads(run("actorflow", "workflow", "show", "words", "--json", show=False))["steps"]
    return [step for step in steps if step["status"] == "SUCCESSFUL"]


def batches_begun():
    return run("actorflow", "workflow", "logs", "words", show=False).count("indexing")


def main(folder):
    run("python", "word_index.py", folder, STALL_AT_BATCH="25")
    print("\nThe script has exited, and the run goes on under a manager.")
    (manager,) = json.loads(run("actorflow", "status", "--json", show=False))["nodes"]
    workflow.get_output("words", task_id="index_batch_19")  # Waits until twenty batches are on disk.

    print(f"\n$ kill -9 {manager['pid']}")
    os.kill(manager["pid"], signal.SIGKILL)
    while workflow.get_status("words") == workflow.RUNNING:
        time.sleep(0.01)
    assert "RESUMABLE" in run("actorflow", "workflow", "list")
    before, begun_before = finished_steps(), batches_begun()

    run("actorflow", "workflow", "resume", "words")
    assert "SUCCESSFUL" in run("actorflow", "workflow", "list")

    paths = word_index.source_files(folder)
    assert workflow.get_output("words") == word_index.totals(paths, word_index.words_in(paths))
    after = finished_steps()
    assert after[: len(before)] == before
    assert batches_begun() - begun_before == len(after) - len(before)
    print(f"\nThe totals equal a direct count. {len(before)} of the {len(after)} steps had finished before the kill,")
    print(f"and only the other {len(after) - len(before)} ran after it.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        os.environ["ACTORFLOW_STORAGE"] = store
        try:
            main(os.path.abspath(sys.argv[1]) if sys.argv[1:] else sysconfig.get_path("stdlib"))
        finally:
            af.shutdown()
            run("actorflow", "stop", show=False)

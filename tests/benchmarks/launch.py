"""Runs one workload in a fresh process and a fresh folder, and leaves nothing of it running."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import isolation
import peers
import postgres
import psutil
from model import BENCH_FOLDER, Result

SCRIPTS = Path(__file__).resolve().parent / "workloads"
LOGS = BENCH_FOLDER / "logs"


def launch(workload):
    if workload.needs_postgres and not postgres.find_programs():
        return Result(skipped="PostgreSQL is not installed")
    LOGS.mkdir(parents=True, exist_ok=True)
    log_path = LOGS / f"{workload}.log"
    try:
        with log_path.open("w") as log:
            return Result(_run(workload, log))
    except subprocess.CalledProcessError as error:
        lines = log_path.read_text(errors="replace").strip().splitlines()
        reason = lines[-1][:200] if lines else f"exit code {error.returncode}"
    except subprocess.TimeoutExpired as error:
        reason = f"not finished after {error.timeout:.0f} s"
    except OSError as error:
        reason = str(error)
    return Result(error=f"{reason} (see {log_path})")


def _run(workload, log):
    with contextlib.ExitStack() as stack:
        # Not in the system's temporary folder, which may be held in memory, where a sync costs nothing.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=BENCH_FOLDER, ignore_cleanup_errors=True)))
        environment = stack.enter_context(isolation.quiet_environment())
        environment |= {"BENCH_LIBRARY": workload.library, "ACTORFLOW_STORAGE": str(folder / "store")}
        environment["PYTHONPATH"] = str(SCRIPTS)  # So that the workers of other nodes find the samples' classes.
        if workload.needs_postgres:
            environment["BENCH_POSTGRES_URL"] = stack.enter_context(postgres.server(log))
            environment["ACTORFLOW_STORAGE"] = environment["BENCH_POSTGRES_URL"]
        options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        stack.callback(_stop_manager, folder / "store", options)

        python = peers.python_for(workload) if workload.is_peer else sys.executable
        script = SCRIPTS / f"{workload.script}.py"
        command = [*isolation.namespace_prefix(), python, script, workload.function, *map(str, workload.arguments)]
        process = subprocess.Popen(command, **options)
        stack.callback(_kill_tree, process)
        if process.wait(workload.timeout):
            raise subprocess.CalledProcessError(process.returncode, command)
        return json.loads((folder / "figures.json").read_text())


def _kill_tree(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _stop_manager(store, options):
    """A manager outlives the script that started it, and would share the CPUs with the next workload."""
    if store.exists():
        command = [Path(sys.executable).with_name("actorflow"), "--storage", store, "stop"]
        subprocess.run(command, **options | {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, timeout=60)

"""The peers' own virtual environment: they are never dependencies of actorflow."""

import importlib.metadata
import subprocess
import sys

from model import BENCH_FOLDER

VENV = BENCH_FOLDER / "peers"
# Apart, because with its libraries' dependencies Ray starts more processes, which would slow it in the other rows.
SERVE_VENV = BENCH_FOLDER / "peers-serve"

# The releases that the targets were set against.
COMPARED = {"dbos": "3.9.*", "ray": "2.61.*", "xoscar": "0.12.*"}
REQUIREMENTS = [
    *(f"{name}=={version}" for name, version in COMPARED.items()),
    "aiohttp",
    "numpy",
    "psutil",
    "psycopg[binary]",
    "pydantic",
]


def python_for(workload):
    return (SERVE_VENV if workload.script in ("serving", "search") else VENV) / "bin" / "python"


def install():
    _install(VENV, REQUIREMENTS)
    _install(SERVE_VENV, [f"ray[serve,tune]=={COMPARED['ray']}", "psutil"])


def _install(venv, requirements):
    wanted, stamp = "\n".join([sys.version, *requirements]), venv / "installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the peers into {venv}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    subprocess.run([venv / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements], check=True)
    stamp.write_text(wanted)


def versions():
    folders = [str(folder) for folder in VENV.glob("lib/*/site-packages")]
    return {
        name: found.version for name in COMPARED for found in importlib.metadata.distributions(name=name, path=folders)
    }

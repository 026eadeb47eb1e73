"""The peers' own virtual environment: they are never dependencies of actorflow."""

import importlib.metadata
import subprocess
import sys

from model import BENCH_FOLDER

VENV = BENCH_FOLDER / "peers"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "installed"

# The releases that the targets were set against.
COMPARED = {"dbos": "3.9.*", "ray": "2.61.*", "xoscar": "0.12.*"}
REQUIREMENTS = [
    *(f"{name}=={version}" for name, version in COMPARED.items()),
    "aiohttp",
    "numpy",
    "psutil",
    "psycopg[binary]",
]
REQUIREMENTS += ["ray[tune]"]


def install():
    wanted = "\n".join([sys.version, *REQUIREMENTS])
    if STAMP.exists() and STAMP.read_text() == wanted:
        return
    print(f"Installing the peers into {VENV}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
    STAMP.write_text(wanted)


def versions():
    folders = [str(folder) for folder in VENV.glob("lib/*/site-packages")]
    return {
        name: found.version for name in COMPARED for found in importlib.metadata.distributions(name=name, path=folders)
    }

"""How long a new process takes: a program to its first run's result, and the command line to its answer."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROUNDS, duration, expect, main, timed, typical

PROGRAMS = {
    "embedded": "import asyncio; from definitions import *; print(asyncio.run(on_node(sequence(3))))",
    "script": "from definitions import *; print(workflow.run(plain_sequence.bind(3)))",
    "dbos": "from dbos_sync import *\nwith launched(): print(sequence(3))",
}
ACTORFLOW = Path(sys.executable).with_name("actorflow")
COMMANDS = {
    "asyncio": [sys.executable, "-c", "import asyncio"],
    "help": [ACTORFLOW, "--help"],
    "list": [ACTORFLOW, "workflow", "list"],
}


def first_run(name):
    samples = []
    for _ in range(1 + ROUNDS):
        folder = tempfile.mkdtemp(dir=".")
        options = {"cwd": folder, "env": os.environ | {"ACTORFLOW_STORAGE": "store"}, "stdout": subprocess.PIPE}
        with timed(samples):
            program = subprocess.Popen([sys.executable, "-u", "-c", PROGRAMS[name]], **options)
            expect(program.stdout.readline().strip(), b"3")
        program.communicate()
        if name == "script":
            subprocess.run([ACTORFLOW, "stop"], check=True, **options)
    return typical(samples)


def command(name):
    hundred = "import asyncio; from definitions import *\nasync def fill(): [await sequence(3) for _ in range(100)]\n"
    subprocess.run([sys.executable, "-c", hundred + "asyncio.run(on_node(fill()))"], check=True)
    return duration(lambda: subprocess.run(COMMANDS[name], check=True, stdout=subprocess.DEVNULL), rounds=11)


if __name__ == "__main__":
    main(globals())

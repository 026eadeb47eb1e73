"""The time to a first result and the memory held then, from a new interpreter each round."""

import subprocess
import sys
from pathlib import Path

from measuring import ROUNDS, main, tree_memory, typical


def one_start():
    command = [sys.executable, Path(__file__).with_name("first_result.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            if line.startswith("seconds "):
                figures = float(line.split()[1]), tree_memory(script.pid)
                script.communicate()
                return figures
    raise RuntimeError("the script ended before its first result")


def start():
    seconds, memory = zip(*[one_start() for _ in range(1 + ROUNDS)], strict=True)
    return {"seconds": typical(seconds), "memory": typical(memory)}


if __name__ == "__main__":
    main(globals())

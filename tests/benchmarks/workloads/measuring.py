"""What every workload script shares, on both sides: its entry point, the clock and the memory gauge.

A script is run as `python SCRIPT FUNCTION [ARGUMENT...]`. The function returns its figure, or several by name.
"""

import asyncio
import contextlib
import inspect
import json
import statistics
import sys
import time
from pathlib import Path

import psutil

ROUNDS = 5
MESSAGES = 30
# Long enough for a run that was just started to have reached its wait.
PAUSE_BEFORE_MESSAGE = 0.05


def main(functions, run=asyncio.run):
    name, *arguments = sys.argv[1:]
    figures = functions[name](*(int(text) if text.isdecimal() else text for text in arguments))
    if inspect.iscoroutine(figures):
        figures = run(figures)
    if not isinstance(figures, dict):
        figures = {"value": figures}
    Path("figures.json").write_text(json.dumps({name: round(value, 4) for name, value in figures.items()}))


def typical(samples):
    """The median, leaving out the first sample as a warm-up."""
    return statistics.median(samples[1:])


@contextlib.contextmanager
def timed(samples):
    """Appends the seconds that the block took."""
    began = time.perf_counter()
    yield
    samples.append(time.perf_counter() - began)


def duration(work, rounds=ROUNDS):
    samples = []
    for _ in range(1 + rounds):
        with timed(samples):
            work()
    return typical(samples)


async def duration_async(work, rounds=ROUNDS):
    samples = []
    for _ in range(1 + rounds):
        with timed(samples):
            await work()
    return typical(samples)


def in_turn(count, call):
    """Calls a second, each made when the last has returned."""

    def work():
        for _ in range(count):
            call()

    return count / duration(work)


async def in_turn_async(count, call):
    async def work():
        for _ in range(count):
            await call()

    return count / await duration_async(work)


async def at_once(count, call):
    """Calls a second, all made before any is awaited. Each is given its index."""
    return count / await duration_async(lambda: asyncio.gather(*map(call, range(count))))


def expect(actual, expected):
    """A figure counts only if the work was really done."""
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, got {actual!r}")


def process_tree(pid=None):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def tree_memory(pid=None):
    """Megabytes held by a process and its descendants: PSS, or USS where the system has none."""
    total = 0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total / 1e6

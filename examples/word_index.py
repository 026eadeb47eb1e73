"""Starts a workflow that counts the words in a folder's Python files, in parallel steps, and exits at once.

python word_index.py [FOLDER]      # by default, the standard library
actorflow workflow output words
"""

import asyncio
import os
import re
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

import actorflow as af
from actorflow import workflow

BATCHES = 60


def source_files(folder):
    return sorted(str(path) for path in Path(folder).rglob("*.py") if "site-packages" not in path.parts)


def words_in(paths):
    words = Counter()
    for path in paths:
        words.update(re.findall(r"[a-z]+", Path(path).read_text(errors="replace").lower()))
    return words


def totals(paths, words):
    commonest = dict(words.most_common(3))
    return {"files": len(paths), "words": words.total(), "distinct": len(words), "commonest": commonest}


list_files = af.remote(source_files)


@af.remote
def index_batch(number, paths):
    print(f"indexing batch {number}")
    if number >= int(os.environ.get("STALL_AT_BATCH", BATCHES)):  # So that the demo can kill it partway on any machine.
        time.sleep(600)
    return words_in(paths)


@workflow.define
async def word_index(folder):
    paths = await list_files.remote(folder)
    words = Counter()
    for counted in await asyncio.gather(*(index_batch.remote(n, paths[n::BATCHES]) for n in range(BATCHES))):
        words.update(counted)
    return totals(paths, words)


if __name__ == "__main__":
    af.init(num_cpus=2)
    folder = sys.argv[1] if sys.argv[1:] else sysconfig.get_path("stdlib")
    workflow.run_async(word_index.bind(str(Path(folder).resolve())), workflow_id="words")
    print(workflow.list_all())

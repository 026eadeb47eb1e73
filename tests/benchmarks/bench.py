"""Gathers a row's results: each workload is run at most once, and the peers' figures are kept for reuse."""

import json
import sys
import time

from launch import launch
from model import BENCH_FOLDER, Outcome, Result

SAVED_FIGURES = BENCH_FOLDER / "peer-figures.json"


class Bench:
    def __init__(self, *, measure_ours, measure_peers, reuse):
        self._measure_ours = measure_ours
        self._measure_peers = measure_peers
        self._reuse = reuse
        self._results = {}
        self._saved = json.loads(SAVED_FIGURES.read_text()) if SAVED_FIGURES.exists() else {}

    def outcome(self, row):
        ours = self._result(row.ours)
        return Outcome(row, ours, {label: self._best(row, choices) for label, choices in row.beside.items()})

    def _best(self, row, workloads):
        results = [self._result(workload) for workload in workloads]
        # The one that failed might have been the best, so the others would flatter us.
        for result in results:
            if not result.figures:
                return result
        return max(results, key=lambda result: row.advantage(result.figures[row.figure], 1))

    def _result(self, workload):
        if workload not in self._results:
            self._results[workload] = self._obtain(workload)
        return self._results[workload]

    def _obtain(self, workload):
        if workload.is_peer and self._reuse:
            figures = self._saved.get(str(workload))
            return Result(figures) if figures else Result(skipped="no saved figure")
        if (workload.is_peer and not self._measure_peers) or (
            workload.library == "actorflow" and not self._measure_ours
        ):
            return Result()

        print(f"{workload} ...", end=" ", file=sys.stderr, flush=True)
        began = time.monotonic()
        result = launch(workload)
        summary = result.error or result.skipped or json.dumps(result.figures)
        print(f"{summary} ({time.monotonic() - began:.0f} s)", file=sys.stderr)
        if workload.is_peer and result.figures:
            self._saved[str(workload)] = result.figures
            SAVED_FIGURES.write_text(json.dumps(self._saved, indent=2))
        return result

"""Showing a record: as a table that updates itself on a terminal, and as plain lines elsewhere."""

from __future__ import annotations

import sys
from collections import deque
from typing import TYPE_CHECKING, Any, Self

from actorflow._format.errors import printable
from actorflow._trials.events import Overview
from actorflow._trials.state import PENDING, RUNNING, TERMINATED, TUNE, Event, ExperimentState, Trial
from actorflow._trials.tables import of_reports, of_trials, pairs, progress_of

if TYPE_CHECKING:
    from rich.live import Live

_ROWS, _COLUMNS, _TRACEBACKS = 10, 4, 3


class Progress:
    def __init__(self, name: str, record: ExperimentState, verbose: int | None) -> None:
        self._name, self._record, self._quiet = name, record, verbose == 0
        self._live: Live | None = None
        self._recent: deque[Trial] = deque(maxlen=_ROWS)
        self._tracebacks = 0
        self._lines: list[str] = []

    def __enter__(self) -> Self:
        if not self._quiet and sys.stdout and sys.stdout.isatty():
            from rich.live import Live

            self._live = Live(auto_refresh=False)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def hear(self, event: Event) -> None:
        if self._quiet or event[0] not in ("status", "report"):
            return
        trial, is_search = self._record.trials[event[1]], self._record.kind == TUNE
        if event[0] == "report":
            if not is_search and not self._live:
                self._lines.append(f"{self._name}: report {len(trial.reports)}: {pairs(event[2])}")
        elif trial.status == RUNNING:
            self._recent.append(trial)
            if trial.checkpoint:
                self._lines.append(f"{trial} goes on from {trial.checkpoint.path}")
        elif trial.fault:
            self._tracebacks += 1
            why = f"\n{trial.fault.text.rstrip()}" if is_search and self._tracebacks <= _TRACEBACKS else None
            again = " and starts again" * (trial.status == PENDING)
            self._lines.append(f"{trial} failed{again}:{why or f' {trial.fault.line}'}")
        elif is_search and trial.status == TERMINATED and not self._live:
            result = pairs(trial.reports[-1][0]) if trial.reports else "no report"
            self._lines.append(f"{trial} {pairs(trial.shown_config)} -> {result}")

    def refresh(self) -> None:
        if self._lines:
            text, self._lines = printable("\n".join(self._lines)), []
            self._live.console.out(text, highlight=False) if self._live else print(text, flush=True)
        if self._live and self._record.trials:
            self._live.update(self._table(), refresh=True)

    def _table(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text

        record, title = self._record, self._name
        if record.kind == TUNE:
            shown = list(dict.fromkeys(filter(None, [record.best, *self._recent])))
            rows, title = of_trials(record, shown, _COLUMNS), f"{title}: {progress_of(record.facts())}"
        else:
            rows = of_reports(record.trials[0], _ROWS, 2 * _COLUMNS)
        columns = (Column(Text(heading)) for heading in rows[0])
        table = Table(*columns, title=Text(title), title_justify="left", box=None, pad_edge=False, min_width=len(title))
        for row in rows[1:]:
            table.add_row(*map(Text, row))
        return table

    def close(self, overview: Overview) -> None:
        self.__exit__()
        if not self._quiet:
            notes = [progress_of(overview.facts), overview.status_detail]
            line = "; ".join([f"{self._name} {overview.run_status}", *filter(None, notes), f"files in {overview.path}"])
            print(printable(line), flush=True)

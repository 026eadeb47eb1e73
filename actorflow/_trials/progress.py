"""Showing an experiment's progress: as a table that updates itself on a terminal, and as plain lines elsewhere."""

from __future__ import annotations

import sys
from collections import deque
from typing import TYPE_CHECKING, Self

from actorflow._library.reporting import printable
from actorflow._trials.events import PENDING, RUNNING, TERMINATED, Event, Reported, StatusChanged
from actorflow._trials.reader import Overview
from actorflow._trials.state import TUNE, ExperimentState, Trial
from actorflow._trials.tables import of_reports, of_trials, pairs, progress_of

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

_ROWS, _COLUMNS, _TRACEBACKS = 10, 4, 3


class Progress:
    """Collects what is worth showing in `on_event`, and shows it in `refresh`."""

    def __init__(self, name: str, state: ExperimentState, verbose: int | None) -> None:
        self._name, self._state, self._quiet = name, state, verbose == 0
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

    def on_event(self, event: Event) -> None:
        if self._quiet:
            return
        if isinstance(event, StatusChanged):
            self._on_status(self._state.trials[event.trial])
        elif isinstance(event, Reported) and self._state.kind != TUNE and not self._live:
            count = len(self._state.trials[event.trial].reports)
            self._lines.append(f"{self._name}: report {count}: {pairs(event.metrics.shown)}")

    def _on_status(self, trial: Trial) -> None:
        is_search = self._state.kind == TUNE
        if trial.status == RUNNING:
            self._recent.append(trial)
            if trial.checkpoint:
                self._lines.append(f"{trial} goes on from {trial.checkpoint.path}")
        elif trial.fault:
            self._tracebacks += 1
            in_full = is_search and self._tracebacks <= _TRACEBACKS
            why = f"\n{trial.fault.text.rstrip()}" if in_full else f" {trial.fault.line}"
            again = " and starts again" if trial.status == PENDING else ""
            self._lines.append(f"{trial} failed{again}:{why}")
        elif is_search and trial.status == TERMINATED and not self._live:
            result = pairs(trial.reports[-1].shown) if trial.reports else "no report"
            self._lines.append(f"{trial} {pairs(trial.shown_config)} -> {result}")

    def refresh(self) -> None:
        if self._lines:
            text = printable("\n".join(self._lines))
            self._lines.clear()
            if self._live:
                self._live.console.out(text, highlight=False)
            else:
                print(text, flush=True)
        if self._live and self._state.trials:
            self._live.update(self._table(), refresh=True)

    def _table(self) -> Table:
        from rich.table import Column, Table
        from rich.text import Text

        state, title = self._state, self._name
        if state.kind == TUNE:
            shown = list(dict.fromkeys(filter(None, [state.best, *self._recent])))
            rows = of_trials(state, shown, _COLUMNS)
            title = f"{title}: {progress_of(state.statistics())}"
        else:
            rows = of_reports(state.trials[0], _ROWS, 2 * _COLUMNS)
        columns = (Column(Text(heading)) for heading in rows[0])
        table = Table(*columns, title=Text(title), title_justify="left", box=None, pad_edge=False, min_width=len(title))
        for row in rows[1:]:
            table.add_row(*map(Text, row))
        return table

    def close(self, overview: Overview) -> None:
        """End the display with a line on how the experiment ended."""
        self.__exit__()
        if not self._quiet:
            notes = [progress_of(overview.facts), overview.status_detail]
            line = "; ".join([f"{self._name} {overview.run_status}", *filter(None, notes), f"files in {overview.path}"])
            print(printable(line), flush=True)

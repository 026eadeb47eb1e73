"""What `fit` gives for one trial, or for a training run."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from actorflow._model import options as opts
from actorflow._trials.checkpoint import Checkpoint, path_of
from actorflow._trials.state import ERROR, TERMINATED, Trial, merit
from actorflow._trials.values import flat, restored, score

INSTALL = 'pip install "actorflow[tune]"'


def data_frame(rows: Iterable[dict[str, Any]]) -> Any:
    try:
        import pandas
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f"a DataFrame needs pandas, which comes with an extra: {INSTALL}") from None
    return pandas.DataFrame(list(map(flat, rows)))


class Result:
    """The last `metrics` and `checkpoint`, the `error` if it failed, and the folder at `path`."""

    def __init__(self, trial: Trial, in_search: bool) -> None:
        self._trial, self._in_search = trial, in_search
        self.path, self.config, self.checkpoint = trial.path, trial.config, trial.checkpoint

    def _report(self, at: int | None) -> dict[str, Any]:
        trial = self._trial
        metrics = {} if at is None else restored(*trial.reports[at])
        if self._in_search:
            done = trial.status == TERMINATED and at in (None, len(trial.reports) - 1)
            metrics |= {"trial_id": trial.trial_id, "done": done, "config": self.config}
        return metrics

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        return self._report(len(self._trial.reports) - 1 if self._trial.reports else None)

    @functools.cached_property
    def error(self) -> Exception | None:
        return self._trial.fault.error() if self._trial.fault and self._trial.status == ERROR else None

    @functools.cached_property
    def metrics_dataframe(self) -> Any:
        """Every report, as a pandas DataFrame."""
        return data_frame(map(self._report, range(len(self._trial.reports))))

    @property
    def best_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        """The checkpoints that were kept, oldest first, each with the metrics that it was reported with."""
        return [(Checkpoint(path_of(self.path, n)), self._report(at)) for n, at in self._trial.checkpoints.items()]

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        opts.one_of("min", "max")("mode", mode)
        trial = self._trial
        merits = {n: merit(score(trial.reports[at][0], metric), mode) for n, at in trial.checkpoints.items()}
        if not any(usable for usable, _ in merits.values()):
            raise RuntimeError(f"none of the {len(merits)} checkpoints was reported with a finite {metric!r}")
        return Checkpoint(path_of(self.path, max(merits, key=merits.__getitem__)))

    def __repr__(self) -> str:
        error = f"error={self.error!r}, " if self.error else ""
        return f"Result({error}metrics={self.metrics!r}, path={self.path!r}, checkpoint={self.checkpoint!r})"

"""What users subclass to watch or end a search. Their methods run in the script, one at a time, on another thread."""

from __future__ import annotations

from typing import Any

from actorflow._trials.checkpoint import Checkpoint
from actorflow._trials.state import Trial


class Stopper:
    """Give one as `RunConfig(stop=...)`. A restored search shows it the recorded reports first."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this trial should stop, after this report."""
        return False

    def stop_all(self) -> bool:
        """Whether the whole search should end."""
        return False


class Callback:
    """Give some as `RunConfig(callbacks=[...])`. An error in one ends the search.

    A trial has `trial_id`, `config`, `status`, `last_result`, `checkpoint`, `num_failures` and `path`.
    """

    def setup(self, **info: Any) -> None:
        """Once, with `stop`, `num_samples` and `total_num_samples`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Before each turn of the search, in which it starts trials and handles one message from a trial."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None: ...

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None: ...

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial starts from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None: ...

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None: ...

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None: ...

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None: ...

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial failed, and will start again."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None: ...

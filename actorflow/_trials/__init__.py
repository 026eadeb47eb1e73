"""What Tune and Train share. An experiment is one search or one training run; a training run has a single trial.

`launch` starts an experiment from the script, as a workflow whose one step is the `driver`. The driver starts workers,
hears their reports (`session`), and records each change as an event (`events`, `writer`). The events add up to an
`ExperimentState` (`state`), from which an experiment is restored, shown (`reader`, `tables`) and returned (`result`).
"""

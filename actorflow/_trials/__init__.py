"""What Tune and Train share: the report, the checkpoint and the record of a run."""

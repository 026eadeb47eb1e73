"""Replaying a run's history, and planning a resume. Nothing here does I/O."""

"""The public API of tasks and actors."""

"""Decisions about what runs where. Nothing here does I/O."""

"""Refs, calls, options and resource requests."""

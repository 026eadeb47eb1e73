"""Durable actors: one live instance for each class and key, whose state is committed before each reply."""

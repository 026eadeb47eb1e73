"""Running statements on SQLite and PostgreSQL, with group commit."""

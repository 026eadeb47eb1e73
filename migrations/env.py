"""Alembic's entry point. The store runs it by itself, under a lock, with a connection that is in a transaction."""

from alembic import context

attributes = context.config.attributes
context.configure(attributes["connection"], version_table="af_version", version_table_schema=attributes["schema"])
context.run_migrations()

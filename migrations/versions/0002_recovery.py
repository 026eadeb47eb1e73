"""The second format: what a resume needs to know of each call. Runs of the first have nulls in the new columns."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

RELEASE = "0.2.0"
RUN_COLUMNS = {
    "home": "route",
    "deaths": "crashes",
    "blame": "summary",
    "tied": "has_dependents",
    "mail": "updates",
    "tried": "tried_by",
}


def upgrade() -> None:
    op.rename_table("af_log", "af_events")
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER INDEX af_log_pkey RENAME TO af_events_pkey")
    op.add_column("af_events", sa.Column("details", sa.Text()))
    for old, new in RUN_COLUMNS.items():
        op.alter_column("af_runs", old, new_column_name=new)
    op.alter_column("af_items", "place", new_column_name="position")
    op.drop_column("af_runs", "streak")
    op.drop_column("af_runs", "passed")
    for name in ("format", "undo_pending", "unreached"):
        op.add_column("af_runs", sa.Column(name, sa.BigInteger()))
    for name in ("definition", "recovery", "unread", "mismatch"):
        op.add_column("af_runs", sa.Column(name, sa.Text()))
    membership = op.create_table(
        "af_membership",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_with_rowid=False,
    )
    op.bulk_insert(membership, [{"id": 1, "version": 0}])
    settings = sa.table("af_settings", sa.column("name"), sa.column("value"))
    for name, value in {"format": "2", "oldest_format": "2", "oldest_release": RELEASE}.items():
        op.execute(settings.update().where(settings.c.name == name).values(value=value))

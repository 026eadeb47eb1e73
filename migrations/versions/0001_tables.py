"""The first format."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "af_actor_calls",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("call_key", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("tries", sa.BigInteger(), nullable=False),
        sa.Column("answered_at", sa.Double()),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("request", sa.LargeBinary()),
        sa.Column("reply", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "af_actor_calls_answered",
        "af_actor_calls",
        ["answered_at"],
        sqlite_where=sa.text("answered_at IS NOT NULL"),
        postgresql_where=sa.text("answered_at IS NOT NULL"),
    )
    op.create_index(
        "af_actor_calls_due",
        "af_actor_calls",
        ["kind", "due_at"],
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        "af_actor_calls_key",
        "af_actor_calls",
        ["kind", "key", "call_key"],
        unique=True,
        sqlite_where=None,
        postgresql_where=None,
    )
    op.create_table(
        "af_admissions",
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("ticket", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("queue", "at", "ticket"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_code",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "af_commits",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("step_key", sa.Text(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run", "step_key"),
    )
    op.create_table(
        "af_inbox",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("kind", sa.BigInteger()),
        sa.Column("topic", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run", "number"),
    )
    op.create_index("af_inbox_key", "af_inbox", ["run", "key"], unique=True, sqlite_where=None, postgresql_where=None)
    op.create_table(
        "af_items",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("stream", sa.Text(), nullable=False),
        sa.Column("place", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("step_key", sa.Text()),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run", "stream", "place"),
    )
    op.create_table(
        "af_log",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("seen", sa.BigInteger(), nullable=False),
        sa.Column("origin", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("occurrence", sa.BigInteger(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("repeat", sa.BigInteger(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("note", sa.Text()),
        sa.Column("payload", sa.LargeBinary()),
        sa.Column("slot", sa.BigInteger()),
        sa.PrimaryKeyConstraint("run", "generation", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_names",
        sa.Column("namespace", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("namespace", "name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_nodes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.BigInteger(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("lease", sa.Double(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_output",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("descriptor", sa.BigInteger(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("pid", sa.BigInteger(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run", "number"),
    )
    op.create_table(
        "af_payloads",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("slot", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run", "slot"),
    )
    op.create_table(
        "af_published",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run", "name"),
    )
    op.create_table(
        "af_queues",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("concurrency", sa.BigInteger()),
        sa.Column("per_key", sa.BigInteger()),
        sa.Column("rate_count", sa.BigInteger()),
        sa.Column("rate_seconds", sa.Double()),
        sa.Column("next_at", sa.Double()),
        sa.PrimaryKeyConstraint("name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_schedules",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("cron", sa.Text(), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=False),
        sa.Column("last_due", sa.Double(), nullable=False),
        sa.Column("last_run", sa.BigInteger()),
        sa.PrimaryKeyConstraint("name"),
        sqlite_with_rowid=False,
    )
    settings = op.create_table(
        "af_settings",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "af_tickets",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True, nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("run", sa.BigInteger(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "af_tickets_holder", "af_tickets", ["run", "step"], unique=True, sqlite_where=None, postgresql_where=None
    )
    op.create_index(
        "af_tickets_key",
        "af_tickets",
        ["queue", "key", "state", "id"],
        sqlite_where=sa.text('"key" IS NOT NULL'),
        postgresql_where=sa.text('"key" IS NOT NULL'),
    )
    op.create_index(
        "af_tickets_line", "af_tickets", ["queue", "state", "rank", "id"], sqlite_where=None, postgresql_where=None
    )
    op.create_index("af_tickets_state", "af_tickets", ["run", "state"], sqlite_where=None, postgresql_where=None)
    op.create_table(
        "af_watchers",
        sa.Column("run", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("watcher", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("ended", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run", "watcher"),
        sqlite_with_rowid=False,
    )
    op.create_index("af_watchers_ended", "af_watchers", ["watcher", "ended"], sqlite_where=None, postgresql_where=None)
    op.create_table(
        "af_actors",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text()),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["owner"], ["af_nodes.id"]),
        sa.PrimaryKeyConstraint("kind", "key"),
    )
    op.create_index(
        "af_actors_owner",
        "af_actors",
        ["owner"],
        sqlite_where=sa.text("owner IS NOT NULL"),
        postgresql_where=sa.text("owner IS NOT NULL"),
    )
    op.create_table(
        "af_runs",
        sa.Column("key", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=False, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("home", sa.Text(), nullable=False),
        sa.Column("code", sa.LargeBinary(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("owner", sa.Text()),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("wake_at", sa.Double()),
        sa.Column("mail", sa.BigInteger(), nullable=False),
        sa.Column("deaths", sa.BigInteger(), nullable=False),
        sa.Column("streak", sa.BigInteger(), nullable=True),
        sa.Column("passed", sa.BigInteger(), nullable=True),
        sa.Column("tried", sa.Text()),
        sa.Column("tied", sa.BigInteger(), nullable=False),
        sa.Column("parent", sa.BigInteger()),
        sa.Column("queue", sa.Text()),
        sa.Column("queue_key", sa.Text()),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("timeout", sa.Double()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.Column("resumed_at", sa.Double()),
        sa.Column("ended_at", sa.Double()),
        sa.Column("waiting_for", sa.Text()),
        sa.Column("running", sa.Text()),
        sa.Column("metadata", sa.Text()),
        sa.Column("blame", sa.Text()),
        sa.Column("input", sa.LargeBinary()),
        sa.Column("result", sa.LargeBinary()),
        sa.Column("error", sa.Text()),
        sa.ForeignKeyConstraint(["owner"], ["af_nodes.id"]),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(
        "af_runs_due",
        "af_runs",
        ["home", "wake_at"],
        sqlite_where=sa.text("wake_at IS NOT NULL"),
        postgresql_where=sa.text("wake_at IS NOT NULL"),
    )
    op.create_index("af_runs_id", "af_runs", ["id"], unique=True, sqlite_where=None, postgresql_where=None)
    op.create_index("af_runs_name", "af_runs", ["name", "key"], sqlite_where=None, postgresql_where=None)
    op.create_index(
        "af_runs_owner",
        "af_runs",
        ["owner"],
        sqlite_where=sa.text("owner IS NOT NULL"),
        postgresql_where=sa.text("owner IS NOT NULL"),
    )
    op.create_index(
        "af_runs_parent",
        "af_runs",
        ["parent"],
        sqlite_where=sa.text("parent IS NOT NULL"),
        postgresql_where=sa.text("parent IS NOT NULL"),
    )
    op.create_index("af_runs_status", "af_runs", ["status", "key", "epoch"], unique=True)
    values = {
        "format": "1",
        "oldest_format": "1",
        "oldest_release": "0.1.0",
        "secret": secrets.token_hex(32),
        "store_id": secrets.token_hex(8),
    }
    op.bulk_insert(settings, [{"name": name, "value": value} for name, value in values.items()])

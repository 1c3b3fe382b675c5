"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "targets",
        sa.Column("id", Id, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("architecture", sa.Text(), nullable=False),
        sa.Column("features", sa.Text(), nullable=False),
        sa.Column("threads", sa.Integer(), nullable=False),
        sa.Column("machine", sa.Text(), nullable=False),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("l1_bytes", sa.Integer(), nullable=False),
        sa.Column("l2_bytes", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_targets"),
        sa.UniqueConstraint(
            "name", "architecture", "features", "threads", "machine", "unit", name="uq_targets_name"
        ),
    )
    op.create_table(
        "workloads",
        sa.Column("id", Id, nullable=False),
        sa.Column("kernel_key", sa.Text(), nullable=False),
        sa.Column("sizes", sa.Text(), nullable=False),
        sa.Column("operator", sa.Text(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
        sa.Column("flops", sa.Double(), nullable=False),
        sa.Column("bytes_moved", sa.Double(), nullable=False),
        sa.Column("extents", sa.Text(), nullable=False),
        sa.Column("script", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workloads"),
        sa.UniqueConstraint("kernel_key", "sizes", name="uq_workloads_kernel_key"),
    )
    op.create_table(
        "choices",
        sa.Column("id", Id, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("model_key", sa.Text(), nullable=False),
        sa.Column("target_id", Id, nullable=False),
        sa.Column("shapes", sa.Text(), nullable=False),
        sa.Column("trace", sa.Text(), nullable=False),
        sa.Column("cost", sa.Double(), nullable=False),
        sa.Column("generator", sa.Integer(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["target_id"], ["targets.id"], name="fk_choices_target_id"),
        sa.PrimaryKeyConstraint("id", name="pk_choices"),
        sa.UniqueConstraint("uid", name="uq_choices_uid"),
    )
    op.create_index("ix_choices_model", "choices", ["model_key"], unique=False)
    op.create_table(
        "sessions",
        sa.Column("id", Id, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("model_name", sa.Text(), nullable=False),
        sa.Column("model_key", sa.Text(), nullable=False),
        sa.Column("target_id", Id, nullable=False),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("finished", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["target_id"], ["targets.id"], name="fk_sessions_target_id"),
        sa.PrimaryKeyConstraint("id", name="pk_sessions"),
        sa.UniqueConstraint("uid", name="uq_sessions_uid"),
    )
    op.create_table(
        "standings",
        sa.Column("workload_id", Id, nullable=False),
        sa.Column("target_id", Id, nullable=False),
        sa.Column("best_trial_id", Id, nullable=True),
        sa.Column("default_cost", sa.Double(), nullable=True),
        sa.Column("trials", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["target_id"], ["targets.id"], name="fk_standings_target_id"),
        sa.ForeignKeyConstraint(["workload_id"], ["workloads.id"], name="fk_standings_workload_id"),
        sa.PrimaryKeyConstraint("workload_id", "target_id", name="pk_standings"),
    )
    op.create_table(
        "trials",
        sa.Column("id", Id, nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("session_id", Id, nullable=True),
        sa.Column("workload_id", Id, nullable=False),
        sa.Column("target_id", Id, nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("generator", sa.Integer(), nullable=False),
        sa.Column("cost", sa.Double(), nullable=True),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("message", sa.Text(), nullable=True),
        sa.Column("is_default", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("predicted", sa.Double(), nullable=True),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("trace", sa.Text(), nullable=False),
        sa.Column("features", sa.LargeBinary(), nullable=True),
        sa.CheckConstraint("(cost IS NULL) <> (failure IS NULL)", name="ck_trials_outcome"),
        sa.CheckConstraint("cost > 0", name="ck_trials_cost"),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name="fk_trials_session_id"),
        sa.ForeignKeyConstraint(["target_id"], ["targets.id"], name="fk_trials_target_id"),
        sa.ForeignKeyConstraint(["workload_id"], ["workloads.id"], name="fk_trials_workload_id"),
        sa.PrimaryKeyConstraint("id", name="pk_trials"),
        sa.UniqueConstraint("uid", name="uq_trials_uid"),
    )
    op.create_index(
        "ix_trials_cost", "trials", ["workload_id", "target_id", "generator", "cost"], unique=False
    )
    op.create_index(
        "ix_trials_decisive",
        "trials",
        ["workload_id", "target_id", "created", "uid"],
        unique=False,
        sqlite_where=sa.text("(verdict IS NOT NULL OR is_default)"),
        postgresql_where=sa.text("(verdict IS NOT NULL OR is_default)"),
    )
    op.create_index("ix_trials_session", "trials", ["session_id", "failure"], unique=False)
    op.create_table(
        "uses",
        sa.Column("session_id", Id, nullable=False),
        sa.Column("workload_id", Id, nullable=False),
        sa.Column("calls", sa.Integer(), nullable=False),
        sa.Column("layers", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], name="fk_uses_session_id"),
        sa.ForeignKeyConstraint(["workload_id"], ["workloads.id"], name="fk_uses_workload_id"),
        sa.PrimaryKeyConstraint("session_id", "workload_id", name="pk_uses"),
    )
    op.execute("""CREATE VIEW best_records AS
        SELECT t.id AS trial_id, w.id AS workload_id, w.operator, w.description, w.sizes,
               g.name AS target, g.threads, g.machine, t.cost, g.unit,
               s.default_cost / t.cost AS speedup, t.trace
        FROM standings s
        JOIN trials t ON t.id = s.best_trial_id
        JOIN workloads w ON w.id = s.workload_id
        JOIN targets g ON g.id = s.target_id""")
    op.execute("""CREATE VIEW trial_details AS
        SELECT t.id AS trial_id, t.session_id, e.model_name, w.id AS workload_id, w.operator, w.description,
               g.name AS target, g.threads, g.machine, t.cost, g.unit, t.failure, t.message,
               t.is_default, t.verdict, t.origin, t.predicted, t.generator, t.created, t.trace
        FROM trials t
        JOIN workloads w ON w.id = t.workload_id
        JOIN targets g ON g.id = t.target_id
        LEFT JOIN sessions e ON e.id = t.session_id""")

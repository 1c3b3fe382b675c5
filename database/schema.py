"""The current tables and views. Any change here needs a migration and a new `REVISION`."""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

REVISION = "0001"
VERSION_TABLE = "tracetune_version"


class Name(sa.TypeDecorator[str]):
    """Text from outside. NUL and lone surrogates, which SQL engines refuse, are stored as escapes."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


class Json(sa.TypeDecorator[Any]):
    """JSON as canonical text, which every engine can compare and index."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return json.dumps(value, separators=(",", ":"), sort_keys=True)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


class Floats(sa.TypeDecorator[Sequence[float]]):
    """Packed little-endian float32, the byte order of every supported host."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Sequence[float] | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else array("f", value).tobytes()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Sequence[float] | None:
        return None if value is None else array("f", bytes(value)).tolist()


# SQLite numbers rows by itself only in a column declared INTEGER, which has 64 bits there.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
    }
)


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


version = sa.Table(VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True))

workloads = sa.Table(
    "workloads",
    metadata,
    sa.Column("id", Id, primary_key=True),
    _required("kernel_key", Name),
    _required("sizes", Json),
    _required("operator", Name),
    _required("description", Name),
    _required("flops", sa.Double),
    _required("bytes_moved", sa.Double),
    _required("extents", Json),
    _required("script", Name),
    sa.UniqueConstraint("kernel_key", "sizes"),
)

targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", Id, primary_key=True),
    _required("name", Name),
    _required("architecture", Name),
    _required("features", Json),
    _required("threads", sa.Integer),
    _required("machine", Name),
    _required("unit", Name),
    _required("l1_bytes", sa.Integer),
    _required("l2_bytes", sa.Integer),
    sa.UniqueConstraint("name", "architecture", "features", "threads", "machine", "unit"),
)

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("id", Id, primary_key=True),
    _required("uid", Name),
    _required("model_name", Name),
    _required("model_key", Name),
    _required("target_id", sa.ForeignKey("targets.id")),
    _required("settings", Json),
    _required("state", Name),
    _required("started", sa.Double),
    sa.Column("finished", sa.Double),
    sa.UniqueConstraint("uid"),
)

uses = sa.Table(
    "uses",
    metadata,
    sa.Column("session_id", sa.ForeignKey("sessions.id"), primary_key=True),
    sa.Column("workload_id", sa.ForeignKey("workloads.id"), primary_key=True),
    _required("calls", sa.Integer),
    _required("layers", Json),
)

trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", Id, primary_key=True),
    _required("uid", Name),
    sa.Column("session_id", sa.ForeignKey("sessions.id")),
    _required("workload_id", sa.ForeignKey("workloads.id")),
    _required("target_id", sa.ForeignKey("targets.id")),
    _required("fingerprint", Name),
    _required("generator", sa.Integer),
    sa.Column("cost", sa.Double),
    sa.Column("failure", Name),
    sa.Column("message", Name),
    _required("is_default", sa.Boolean),
    sa.Column("verdict", Name),
    _required("origin", Name),
    sa.Column("predicted", sa.Double),
    _required("created", sa.Double),
    _required("trace", Json),
    sa.Column("features", Floats),
    sa.UniqueConstraint("uid"),
    sa.CheckConstraint("(cost IS NULL) <> (failure IS NULL)", name="ck_trials_outcome"),
    sa.CheckConstraint("cost > 0", name="ck_trials_cost"),
    sa.Index("ix_trials_cost", "workload_id", "target_id", "generator", "cost"),
    sa.Index("ix_trials_session", "session_id", "failure"),
)

# The few trials that decide a standing. SQLite picks the index only for a query with its condition and order.
DECISIVE = sa.text("(verdict IS NOT NULL OR is_default)")
sa.Index(
    "ix_trials_decisive",
    *trials.c["workload_id", "target_id", "created", "uid"],
    sqlite_where=DECISIVE,
    postgresql_where=DECISIVE,
)

# Derived from `trials` in the transaction that changes them, so that "best" never scans.
standings = sa.Table(
    "standings",
    metadata,
    sa.Column("workload_id", sa.ForeignKey("workloads.id"), primary_key=True),
    sa.Column("target_id", sa.ForeignKey("targets.id"), primary_key=True),
    sa.Column("best_trial_id", Id),
    sa.Column("default_cost", sa.Double),
    _required("trials", sa.BigInteger),
    _required("failed", sa.BigInteger),
)

choices = sa.Table(
    "choices",
    metadata,
    sa.Column("id", Id, primary_key=True),
    _required("uid", Name),
    _required("model_key", Name),
    _required("target_id", sa.ForeignKey("targets.id")),
    _required("shapes", Json),
    _required("trace", Json),
    _required("cost", sa.Double),
    _required("generator", sa.Integer),
    _required("created", sa.Double),
    sa.UniqueConstraint("uid"),
    sa.Index("ix_choices_model", "model_key"),
)

VIEWS = {
    "best_records": """
        SELECT t.id AS trial_id, w.id AS workload_id, w.operator, w.description, w.sizes,
               g.name AS target, g.threads, g.machine, t.cost, g.unit,
               s.default_cost / t.cost AS speedup, t.trace
        FROM standings s
        JOIN trials t ON t.id = s.best_trial_id
        JOIN workloads w ON w.id = s.workload_id
        JOIN targets g ON g.id = s.target_id""",
    "trial_details": """
        SELECT t.id AS trial_id, t.session_id, e.model_name, w.id AS workload_id, w.operator, w.description,
               g.name AS target, g.threads, g.machine, t.cost, g.unit, t.failure, t.message,
               t.is_default, t.verdict, t.origin, t.predicted, t.generator, t.created, t.trace
        FROM trials t
        JOIN workloads w ON w.id = t.workload_id
        JOIN targets g ON g.id = t.target_id
        LEFT JOIN sessions e ON e.id = t.session_id""",
}

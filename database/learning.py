"""What a new search takes from earlier ones: samples to train on, and the best traces of similar shapes."""

from __future__ import annotations

import math

import sqlalchemy as sa

from tracetune.database import queries, rows
from tracetune.database.records import Record, Sample, TargetRecord, Workload
from tracetune.database.schema import standings, targets, trials, workloads

# How many trials are looked at for each sample asked for, when few of them qualify.
SEARCH_FACTOR = 25


def training_sample(connection: sa.Connection, target: TargetRecord, width: int, limit: int) -> list[Sample]:
    # Uids are random, so the first ones in their index are a uniform sample that needs no scan.
    drawn = sa.select(trials.c.id).order_by(trials.c.uid).limit(limit * SEARCH_FACTOR)
    comparable = set(connection.scalars(_comparable(target)))
    query = sa.select(*trials.c["workload_id", "target_id", "cost", "features"]).where(
        trials.c.cost > 0, trials.c.verdict.is_(None), sa.func.length(trials.c.features) == 4 * width
    )
    found: list[sa.Row] = []
    for ids in rows.batches(connection.scalars(drawn) if comparable else [], min(limit, 5000)):
        batch = connection.execute(query.where(trials.c.id.in_(ids)).order_by(trials.c.uid))
        found += (row for row in batch if row.target_id in comparable)
        if len(found) >= limit:
            break
    summaries = sa.select(*standings.c["workload_id", "target_id"], trials.c.cost, workloads.c.flops)
    summaries = summaries.join_from(standings, workloads).join(
        trials, trials.c.id == standings.c.best_trial_id
    )
    best = {(row[0], row[1]): row for row in connection.execute(summaries)}
    return [
        Sample(group, row.features, row.cost, best[group].cost, best[group].flops)
        for row in found[:limit]
        if (group := (row.workload_id, row.target_id)) in best
    ]


def neighbours(
    connection: sa.Connection, workload: Workload, target: TargetRecord, limit: int
) -> list[Record]:
    target_of = rows.load_targets(connection)
    query = sa.select(
        *standings.c["best_trial_id", "target_id"], *workloads.c["kernel_key", "sizes", "extents"]
    )
    query = query.join_from(standings, workloads).where(
        (workloads.c.operator == workload.operator) | (workloads.c.kernel_key == workload.kernel_key),
        standings.c.target_id.in_(_comparable(target)),
        standings.c.best_trial_id.is_not(None),
    )
    distances = {}
    for row in connection.execute(query):
        other = target_of[row.target_id]
        itself = other == target and Workload(row.kernel_key, tuple(row.sizes)) == workload
        if not itself and len(row.extents) == len(workload.extents):
            ratios = zip([*row.extents, other.threads], [*workload.extents, target.threads], strict=True)
            distance = sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in ratios)
            distance += (row.kernel_key != workload.kernel_key) / 2 + (other.features != target.features)
            distances[row.best_trial_id] = distance
    nearest = sorted(distances, key=lambda trial_id: (distances[trial_id], trial_id))[:limit]
    records = queries.read_records(connection, [standings.c.best_trial_id.in_(nearest)])
    return sorted(records, key=lambda record: nearest.index(record.id))


def _comparable(target: TargetRecord) -> sa.Select:
    return sa.select(targets.c.id).filter_by(architecture=target.architecture, unit=target.unit)

"""Shows what each part of the search is worth: `python -m benchmarks.ablation`.

Every search starts from the default schedule, in the product's own space, and is scored by the trials
it takes to come within 3% of the best cost known. For transfer, the database holds one earlier
session of each of the other workloads.
"""

from __future__ import annotations

import argparse
import math
import random
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.stats import spearmanr

import tracetune as tt
from benchmarks import markdown
from benchmarks.operators import OPERATORS
from benchmarks.replay import ReplayRunner
from tracetune.base.target import host, thread_count
from tracetune.database.records import TargetRecord, Trial
from tracetune.runners.cpu import CpuRunner
from tracetune.runners.protocol import Job
from tracetune.schedules.search.space import Space
from tracetune.tuner import history, search
from tracetune.tuner.candidates import Candidate, feature_row
from tracetune.tuner.cost_model import AnalyticModel, BoostedModel
from tracetune.tuner.progress import Progress
from tracetune.tuner.tasks import weight_bytes

# The large dense layers are left out: their default is within 3%, so every search is done at once.
WORKLOADS = [
    "dense-16x1536x384",
    "dense-1x1000x2048",
    "depthwise-56x144x3x1",
    "conv-224x3x64x7x2",
    "softmax-1536x128",
    "layer_norm-128x768",
]
VARIANTS = ["full", "no transfer", "no XGBoost", "no Optuna", "random"]
CLOSE_ENOUGH = 1.03


class _Reached(Exception):
    pass


class Study:
    """The searches on one workload."""

    def __init__(self, name: str, folder: Path, runner: ReplayRunner, threads: int, trials: int) -> None:
        self.name, self._folder, self._runner, self._trials = name, folder, runner, trials
        folder.mkdir()
        path = next(case for case in OPERATORS if case.name == name).prepare(folder).path
        task = max(tt.tasks(path), key=lambda task: task.flops)
        self._task, self._job = task, Job(task.kernel, task.sizes, host(), threads, weight_bytes([task]))
        self._target = TargetRecord.of(host(), threads, runner.machine)
        self._space = Space(task.static, host(), threads)
        self._others = folder / "others.db"
        self._curves: dict[tuple[str, int], list[float]] = {}
        self.default_cost = self._costs([self._candidate(self._space.default())])[0]
        self._random_points = self._draw_at_random()

    @property
    def best_known(self) -> float:
        return self._runner.best_known(self._job)

    def earlier_session(self) -> list[Trial]:
        return self._tune(self._folder / "earlier.db", "no transfer", seed=1000, goal=0)

    def learn_from(self, trials: Sequence[Trial]) -> None:
        with tt.Database(self._others, create=True) as database:
            database.record(*(replace(trial, id=None, session_id=None) for trial in trials))

    def trials_needed(self, variant: str, seed: int) -> int | None:
        """None if the search did not get there. It runs again if the goal has moved since."""
        goal = CLOSE_ENOUGH * self.best_known
        curve = self._curves.get((variant, seed), [])
        if len(curve) < self._trials and min(curve, default=math.inf) > goal:
            curve = self._curves[variant, seed] = self._search(variant, seed, goal)
        return next((count for count, cost in enumerate(curve, 1) if cost <= goal), None)

    def rank_correlations(self) -> tuple[float, float]:
        """Of the estimate, and of a model that has seen the other workloads only, on random schedules."""
        features = np.array([candidate.features for candidate in self._random_points])
        model, costs = BoostedModel(), self._costs(self._random_points)
        with tt.Database(self._others) as database:
            history.teach(model, database, self._target, features.shape[1])
        return spearmanr(features[:, -1], costs)[0], spearmanr(model.predict("new", features), costs)[0]

    def _search(self, variant: str, seed: int, goal: float) -> list[float]:
        if variant == "random":
            costs = self._costs(self._random_points)
            return [self.default_cost, *random.Random(seed).sample(costs, min(self._trials - 1, len(costs)))]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "runs.db")
            if variant != "no transfer":
                shutil.copy(self._others, path)
            trials = self._tune(path, variant, seed, goal)
        return [trial.cost or math.inf for trial in trials if not trial.verdict]

    def _tune(self, path: Path, variant: str, seed: int, goal: float) -> list[Trial]:
        def stop_at_goal(progress: Progress) -> None:
            if 0 < progress.cost <= goal:
                raise _Reached

        samples = 0 if variant == "no Optuna" else search.OPTUNA_SAMPLES
        with tt.Database(path, create=True) as database:
            with suppress(_Reached), mock.patch.object(search, "OPTUNA_SAMPLES", samples):
                tt.tune(
                    self._task.kernel,
                    database,
                    time=None,
                    trials=self._trials,
                    seed=seed,
                    threads=self._job.threads,
                    runner=self._runner,
                    cost_model=AnalyticModel() if variant == "no XGBoost" else None,
                    progress=stop_at_goal,
                )
            self._runner.save()
            return database.trials(self._task.workload, self._target)

    def _draw_at_random(self) -> list[Candidate]:
        """Distinct schedules, drawn uniformly. Each seed of the random search takes its own sample."""
        draw, found = random.Random(0), {}
        for _ in range(100 * self._trials):
            with suppress(tt.ScheduleError):
                point = {name: draw.randrange(len(options)) for name, options in self._space.knobs.items()}
                candidate = self._candidate(point)
                found[candidate.fingerprint] = candidate
            if len(found) >= 1.25 * self._trials:
                break
        return list(found.values())

    def _candidate(self, point: dict[str, int]) -> Candidate:
        schedule = self._space.schedule(point)
        return Candidate(schedule.trace, feature_row(schedule, self._job.threads), "random")

    def _costs(self, candidates: Sequence[Candidate]) -> list[float]:
        results = self._runner.measure(self._job, [candidate.trace for candidate in candidates])
        self._runner.save()
        return [result.cost or math.inf for result in results]


def report(studies: Sequence[Study], variants: Sequence[str], seeds: int, trials: int) -> None:
    headings = ["workload", "default / best", *variants, "rank correlation: estimate", "XGBoost"]
    markdown.print_headings(f"Trials to within 3% of the best known, mean of {seeds} seeds", headings)
    totals: dict[str, list[int | None]] = {variant: [] for variant in variants}

    def cell(counts: Sequence[int | None]) -> str:
        mean, missed = statistics.mean(count or trials for count in counts), counts.count(None)
        return f"{mean:.0f} ({missed} missed)" if missed else f"{mean:.0f}"

    for study in studies:
        best = math.inf
        while best != study.best_known:
            best = study.best_known
            counts = {v: [study.trials_needed(v, seed) for seed in range(seeds)] for v in variants}
        for variant in variants:
            totals[variant] += counts[variant]
        correlations = (f"{value:.2f}" for value in study.rank_correlations())
        markdown.print_row(
            [study.name, f"{study.default_cost / best:.2f}", *map(cell, counts.values()), *correlations]
        )
    markdown.print_row(["all", "", *map(cell, totals.values()), "", ""])
    print(f"\nA search that missed counts as {trials} trials, the most that any was given.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=WORKLOADS, help="operators from `python -m benchmarks --list`")
    add("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    add("--seeds", type=int, default=5)
    add("--trials", type=int, default=160, help="the most that a search is given")
    add("--threads", type=int, help="default: all cores")
    add("--costs", type=Path, help="a file that keeps the measurements, for another run to replay")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, CpuRunner() as cpu:
        runner = ReplayRunner(cpu, arguments.costs or Path(folder, "costs.json"))
        settings = runner, thread_count(arguments.threads), arguments.trials
        studies = [Study(name, Path(folder, name), *settings) for name in arguments.workloads]
        earlier = {study: study.earlier_session() for study in studies}
        for study in studies:
            study.learn_from([trial for other in studies if other is not study for trial in earlier[other]])
        report(studies, arguments.variants, arguments.seeds, arguments.trials)


if __name__ == "__main__":
    main()

"""How quickly a database of a million trials answers."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from pathlib import Path

import tracetune as tt
from benchmarks import markdown, operators
from benchmarks.comparison import command
from tracetune.cli.output import cost
from tracetune.database.records import Trial, Workload
from tracetune.timing import median_seconds

WORKLOADS = 1000
KERNELS_OF_A_MODEL = 50


def run(folder: Path, count: int) -> None:
    model, path = operators.dense(64, 256, 256, folder).path, folder / "large.db"
    fill(model, path, count)
    markdown.print_headings(
        f"A SQLite database of {count:,} trials of {WORKLOADS:,} workloads", ["what", "time"]
    )
    for what, seconds in measure(model, path):
        markdown.print_row([what, cost(seconds)])
    print(f"\nThe file takes {path.stat().st_size / 1e6:,.0f} MB.")


def fill(model: Path, path: Path, count: int) -> None:
    command("tune", model, "--db", path, "--trials", 20)
    with tt.Database(path) as db:
        heaviest = db.best()[0]
        real = [trial for trial in db.trials(heaviest.workload, heaviest.target) if trial.features]
        for number in range(WORKLOADS):
            db.record(*_like(real, number, count // WORKLOADS))


def measure(model: Path, path: Path) -> Iterator[tuple[str, float]]:
    for name in ("best", "workloads", "sessions", "failures"):
        seconds = min(command("db", name, "--db", path)[1] for _ in range(2))
        yield f"`tracetune db {name} --json`, start-up included", seconds
    with tt.Database(path) as db:
        keys = [_key(number) for number in range(KERNELS_OF_A_MODEL)]
        yield (
            f"the three best records of each of a build's {len(keys)} kernels",
            median_seconds(lambda: db.best_by_kernel(keys, 3)),
        )
        start = time.time()
        result, _ = command("tune", model, "--db", path, "--trials", 1)
        (session,) = db.sessions(session=result["session_id"])
        trials = db.trials(db.uses(session.id)[0].workload, session.target)
        first = min(trial.created for trial in trials if trial.session_id == session.id)
        yield "`tracetune tune`, from its start to its first recorded trial", first - start


def _key(number: int) -> str:
    return f"{number:032x}"


def _like(real: list[Trial], number: int, count: int) -> Iterator[Trial]:
    """Trials of a made-up workload, with the traces and features of real ones."""
    rng, original = random.Random(number), real[0].workload
    extents = tuple(extent + number for extent in original.extents)
    workload = Workload(
        _key(number), (), original.operator, original.description, 1e6, 1e5, extents, original.script
    )
    for index in range(count):
        source, failed = rng.choice(real), rng.random() < 0.01
        yield Trial(
            workload,
            source.target,
            source.trace,
            f"{rng.getrandbits(96):024x}",
            source.generator,
            cost=None if failed else rng.uniform(1e-4, 1e-3),
            failure="timeout" if failed else None,
            is_default=index == 0,
            features=source.features,
            session_id=source.session_id,
        )

"""For each model: the time and the memory of an untuned build, the time to load it, and its error.

python -m benchmarks.builds [MODEL...] [--trials N]
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tracetune as tt
from benchmarks import markdown
from benchmarks.case import Case, Prepared
from benchmarks.models import MODELS, MORE_MODELS
from tracetune.cli.output import cost
from tracetune.peer import onnxruntime_session, relative_error

MB = 1e6
HEADINGS = [
    "model",
    "weights",
    "build",
    "peak memory",
    "3 x weights + 500 MB",
    "load",
    "error",
    "error, tuned",
    "kernels tuned",
]


def in_new_process(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *args).result()


def build(path: Path, shapes: Any, db: Path, artifact: Path) -> float:
    """The process's peak memory. `getrusage` would count that of its parent too."""
    tt.build(path, db, shapes=shapes).save(artifact)
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def load(artifact: Path) -> float:
    start = time.perf_counter()
    tt.load(artifact)
    return time.perf_counter() - start


def error_of(artifact: Path, prepared: Prepared) -> float:
    model, session = tt.load(artifact), onnxruntime_session(prepared.path, 1)
    results = ((model(**inputs), session.run(None, inputs)) for inputs in prepared.inputs.values())
    return max(
        relative_error(ours if isinstance(ours, tuple) else [ours], theirs) for ours, theirs in results
    )


def measure(case: Case, trials: int, folder: Path) -> bool:
    """Prints a row, and returns whether the outputs equal ONNX Runtime's."""
    prepared, db, artifact = case.prepare(folder), folder / "runs.db", folder / "model.tt"
    tt.Database(db, create=True).close()
    start = time.perf_counter()
    memory = in_new_process(build, prepared.path, prepared.shapes, db, artifact)
    seconds, loading = time.perf_counter() - start, in_new_process(load, artifact)
    errors, tuned = [error_of(artifact, prepared)], "-"
    if trials:
        module = tt.from_onnx(prepared.path)
        tt.tune(module, db, shapes=prepared.shapes, time=None, trials=trials)
        model = tt.build(module, db, shapes=prepared.shapes)
        model.save(artifact)
        report = tt.report_of(model)
        tuned = f"{report.from_database} of {len(report.kernels)}"
        errors.append(error_of(artifact, prepared))
    weights = prepared.path.stat().st_size
    sizes = [f"{size / MB:.0f} MB" for size in (weights, memory, 3 * weights + 500 * MB)]
    shown = [f"{error:.1e}" + " (wrong)" * (error > prepared.tolerance) for error in errors]
    row = [case.name, sizes[0], cost(seconds), *sizes[1:], cost(loading)]
    markdown.print_row([*row, shown[0], shown[1] if trials else "-", tuned])
    return max(errors) <= prepared.tolerance


def main() -> int:
    cases = {case.name: case for case in MODELS + MORE_MODELS}
    parser = argparse.ArgumentParser("python -m benchmarks.builds", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(cases))
    parser.add_argument("--trials", type=int, default=200, help="of tuning, for the last columns; 0 for none")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in cases]:
        parser.error(f"no model is called {', '.join(unknown)}")
    markdown.print_headings(f"Builds on {tt.Target.parse().name}", HEADINGS)
    right = True
    for name in arguments.models or cases:
        with tempfile.TemporaryDirectory() as folder:
            right &= measure(cases[name], arguments.trials, Path(folder))
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())

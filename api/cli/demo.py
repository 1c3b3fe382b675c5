"""`tracetune demo`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import tracetune as tt
from tracetune.base.files import atomic_write
from tracetune.cli import listings, options, output
from tracetune.cli.build import build_file, print_built
from tracetune.cli.tune import print_summary, tune_with_progress

_TOLERANCE = 1e-4


def demo(
    time: Annotated[float, Option(metavar="SECONDS", help="How long to tune.")] = 15,
    keep: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Keep the model, inputs, database and artifact in a new folder."),
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Tune, build and check a small network, with no download."""
    from tracetune.dump import new_folder

    with ExitStack() as cleanup:
        folder = new_folder(keep) if keep else Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        _demonstrate(folder, time, threads)


def _demonstrate(folder: Path, time: float, threads: int | None) -> None:
    from onnx.reference import ReferenceEvaluator

    from tracetune.demo_network import TOKENS, encoder_layer, example_input
    from tracetune.npz import write_npz
    from tracetune.peer import relative_error
    from tracetune.timing import best_in_turns, median_seconds

    network, x, shapes = encoder_layer(), example_input(), {"tokens": [TOKENS]}
    path, db = folder / "encoder.onnx", str(folder / "runs.db")
    with atomic_write(path) as file:
        file.write(network.SerializeToString())
    write_npz(folder / "in.npz", {"x": x})
    with tt.Database(db, create=True) as empty:
        untuned = tt.build(path, empty, shapes=shapes, threads=threads)

    output.say(f"1. Tuning a transformer encoder layer for {time:g} s\n")
    result, peak = tune_with_progress(path, db, "native", threads, shapes=shapes, time=time)
    print_summary(result, peak)
    if result.ending == "interrupted":
        raise typer.Exit(130)

    output.say("\n2. The database's best records\n")
    with tt.Database(db) as database:
        listings.RECORDS.print(database.best())

    output.say("\n3. Building\n")
    print_built(*build_file(path, folder / "encoder.tt", db, shapes=shapes, threads=threads))
    tuned = tt.load(folder / "encoder.tt", threads)

    output.say("\n4. Checking and timing\n")
    reference = ReferenceEvaluator(network)
    calls: dict[str, Callable[..., Any]] = {
        "ONNX's NumPy reference": lambda x: reference.run(None, {"x": x}),
        "untuned": untuned,
        "tuned": tuned,
    }
    error = relative_error([tuned(x)], list(calls["ONNX's NumPy reference"](x)))
    output.say(f"The result differs from ONNX's NumPy reference by {error:.1e} of the largest value.")
    if not error <= _TOLERANCE:
        output.note(f"error: that is more than {_TOLERANCE}, which is a fault in tracetune")
        raise typer.Exit(1)
    seconds = best_in_turns(
        {name: partial(median_seconds, partial(call, x), 0.3) for name, call in calls.items()}
    )
    rows = [
        (name, output.cost(cost), output.ratio(cost / seconds["tuned"])) for name, cost in seconds.items()
    ]
    output.print_table(("model", ">time", ">speed-up of tuned"), rows)

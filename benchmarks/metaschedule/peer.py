"""Runs in TVM's own environment: `peer.py tune|time CASE FOLDER THREADS`. Results go into the folder."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

TRIALS = 256


def dense(m: int, n: int, k: int) -> list[Any]:
    x, w, b = te.placeholder((m, k)), te.placeholder((k, n)), te.placeholder((n,))
    r = te.reduce_axis((0, k))
    product = te.compute(
        (m, n), lambda i, j: te.sum(x[i, r] * w[r, j], r), "product", attrs={"layout_free_placeholders": [w]}
    )
    return [x, w, b, te.compute((m, n), lambda i, j: product[i, j] + b[j], "y")]


def matmul(batch: int, m: int, n: int, k: int) -> list[Any]:
    a, b, r = te.placeholder((batch, m, k)), te.placeholder((batch, k, n)), te.reduce_axis((0, k))
    return [a, b, te.compute((batch, m, n), lambda h, i, j: te.sum(a[h, i, r] * b[h, r, j], r), "y")]


def conv(size: int, channels: int, filters: int, window: int, stride: int) -> list[Any]:
    x, w = te.placeholder((1, channels, size, size)), te.placeholder((filters, channels, window, window))
    b, padded = te.placeholder((filters,)), topi.nn.pad(x, [0, 0, window // 2, window // 2])
    c, r, s = (te.reduce_axis((0, extent)) for extent in (channels, window, window))
    shape = (1, filters, *[(size - 1) // stride + 1] * 2)
    total = te.compute(
        shape,
        lambda n, f, i, j: te.sum(padded[n, c, i * stride + r, j * stride + s] * w[f, c, r, s], [c, r, s]),
        "total",
        attrs={"layout_free_placeholders": [w]},
    )
    return [x, w, b, te.compute(shape, lambda n, f, i, j: te.max(total[n, f, i, j] + b[f], 0.0), "y")]


def tune(function: Any, target: Any, folder: Path, threads: int) -> dict[str, float]:
    history: list[tuple[float, float]] = []

    @derived_object
    class Watch(meta_schedule.measure_callback.PyMeasureCallback):
        def apply(self, *arguments: Any) -> None:
            costs = [
                np.mean([float(s) for s in result.run_secs]) for result in arguments[-1] if result.run_secs
            ]
            history.append((float(min(costs, default=np.inf)), time.perf_counter() - start))

    start = time.perf_counter()
    callbacks = [*meta_schedule.MeasureCallback.create("default"), Watch()]
    meta_schedule.tune_tir(
        function, target, str(folder), TRIALS, measure_callbacks=callbacks, num_tuning_cores=threads, seed=0
    )
    return {"seconds": time.perf_counter() - start, "best_after": min(history)[1]}


def time_winner(function: Any, target: Any, folder: Path) -> dict[str, float]:
    """As MetaSchedule measures: a native loop, with the weights already in the layout that it chose."""
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    winner = meta_schedule.tir_integration.compile_tir(database, function, target).mod
    winner = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(True)(winner)
    rng = np.random.default_rng(0)
    arrays = [
        tvm.runtime.tensor(rng.standard_normal([int(n) for n in info.shape], np.float32))
        for info in meta_schedule.arg_info.ArgInfo.from_entry_func(winner, False)
    ]
    timer = tvm.tirx.build(winner, target).time_evaluator("main", tvm.cpu(), 1, 25, min_repeat_ms=20)
    return {"seconds": float(timer(*arrays).median)}


def main(command: str, case: str, folder: Path, threads: int) -> None:
    kind, sizes = case.split("-")
    definitions: dict[str, Any] = {"dense": dense, "matmul": matmul, "conv": conv}
    function = te.create_prim_func(definitions[kind](*map(int, sizes.split("x"))))
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})
    result = (
        tune(function, target, folder, threads)
        if command == "tune"
        else time_winner(function, target, folder)
    )
    (folder / f"{command}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))

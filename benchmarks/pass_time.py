"""How the time to compile grows with the length of a chain of operators."""

from __future__ import annotations

import argparse
import random
import time

import numpy as np

import tracetune as tt
from benchmarks import markdown
from tracetune.base.dtypes import DType
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Constant, Module, Value, Var
from tracetune.ir.graph.traverse import kernel_calls
from tracetune.ir.graph.types import TensorType
from tracetune.ir.ops import elementwise
from tracetune.ir.passes.context import PassContext
from tracetune.ir.passes.instruments import Timer
from tracetune.ir.passes.pipeline import lower_module
from tracetune.ir.symbolic import Symbol

WIDTH = 32


def chain(length: int, x: np.ndarray) -> tuple[Module, np.ndarray]:
    """A chain and its result for `x`. The order is random, so that no two fused kernels are alike."""
    rng, data = random.Random(0), x
    value: Value = Var("x", TensorType((Symbol("n"), WIDTH), DType.FLOAT32))
    assert isinstance(value, Var)
    builder = Builder([value])
    with builder.dataflow():
        for _ in range(length):
            row = np.array([rng.uniform(0.9, 1.1) for _ in range(WIDTH)], np.float32)
            match rng.randrange(4):
                case 0:
                    value, data = elementwise.add(value, Constant(row)), data + row
                case 1:
                    value, data = elementwise.multiply(value, Constant(row)), data * row
                case 2:
                    value, data = elementwise.negative(value), -data
                case 3:
                    value, data = elementwise.absolute(value), np.abs(data)
            value = builder.emit(value)
    return Module({"main": builder.function(value)}), data


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pass_time", description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2000, 20000])
    parser.add_argument("--passes", action="store_true", help="print the time of each pass too")
    arguments = parser.parse_args()
    x = np.random.default_rng(0).standard_normal((3, WIDTH)).astype(np.float32)
    tt.build(chain(10, x)[0])  # Pays for the imports.
    markdown.print_headings("A chain of operators", ["operators", "kernels", "passes", "whole build"])
    timers = []
    for length in arguments.lengths:
        module, expected = chain(length, x)
        timers.append(Timer())
        start = time.perf_counter()
        with PassContext(instruments=timers[-1:]):
            kernels = sum(1 for _ in kernel_calls(lower_module(module, "native")))
        lowered = time.perf_counter()
        model = tt.build(module)
        built = time.perf_counter()
        np.testing.assert_allclose(model(x), expected, rtol=1e-3, atol=1e-3)
        markdown.print_row([f"{length:,}", kernels, f"{lowered - start:.2f} s", f"{built - lowered:.2f} s"])
    if arguments.passes:
        print("", *timers, sep="\n\n")


if __name__ == "__main__":
    main()

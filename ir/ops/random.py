"""Random numbers as a hash of a seed and a position, which any schedule computes alike."""

from __future__ import annotations

import math

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute
from tracetune.ir.loop.expr import Buffer, Expr, apply, as_expr
from tracetune.ir.ops.scalars import only_element, wide_type
from tracetune.ir.ops.sizes import require_sizes
from tracetune.ir.symbolic import Axis, Dim

_SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


@operator
def random_uniform(seed: Buffer, *, shape: tuple[Dim, ...], dtype: DType = DType.FLOAT32) -> Buffer:
    """Numbers from 0 up to but not including 1."""
    require_sizes(shape)
    return compute(
        shape, lambda *i: _uniform(seed, symbolic.flat_index(i, shape), DType.of(dtype)), "uniform"
    )


@operator
def random_normal(seed: Buffer, *, shape: tuple[Dim, ...], dtype: DType = DType.FLOAT32) -> Buffer:
    """Standard normal numbers, by the Box-Muller transform."""
    require_sizes(shape)

    def value(*i: Axis) -> Expr:
        counter = 2 * symbolic.flat_index(i, shape)
        u, v = (_uniform(seed, counter + n, wide_type(DType.of(dtype))) for n in range(2))
        return (apply("sqrt", -2 * apply("log", 1 - u)) * apply("cos", 2 * math.pi * v)).astype(dtype)

    return compute(shape, value, "normal")


def _uniform(seed: Buffer, counter: Dim, dtype: DType) -> Expr:
    """The SplitMix64 stream of the mixed seed."""
    state = _mixed(only_element(seed, "the seed").astype(DType.UINT64))
    word = _mixed(state + as_expr(counter + 1).astype(DType.UINT64) * 0x9E3779B97F4A7C15)
    bits = _SIGNIFICANT_BITS.get(dtype, 24)
    return (apply("shr", word, 64 - bits).astype(wide_type(dtype)) * 2.0**-bits).astype(dtype)


def _mixed(word: Expr) -> Expr:
    word = (word ^ apply("shr", word, 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ apply("shr", word, 27)) * 0x94D049BB133111EB
    return word ^ apply("shr", word, 31)

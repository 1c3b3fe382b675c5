"""Quantising with a scale that is taken from the data."""

from __future__ import annotations

from collections.abc import Sequence

from tracetune.base.dtypes import DType
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, make_reducer, reduce_tuple
from tracetune.ir.loop.expr import Buffer, Expr, apply, const
from tracetune.ir.ops.reduction import Rows
from tracetune.ir.ops.scalars import clipped, select
from tracetune.ir.ops.sizes import require_rank


@operator
def quantize_dynamically(x: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """`x` as uint8, with the scale and the zero point that cover its range and 0."""
    scale, zero = _whole_parameters(x)
    return compute(x.shape, lambda *i: _byte(x[i] / scale[()], zero[()]), "quantize"), scale, zero


@operator
def dynamic_parameters(x: Buffer) -> tuple[Buffer, Buffer]:
    """The scale and the zero point of `quantize_dynamically` alone."""
    return _whole_parameters(x)


@operator
def quantize_rows(x: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """Like `quantize_dynamically`, with a scale and a zero point for each row. They keep the last axis."""
    require_rank(x.shape, 1)
    rows = Rows.of(x.shape, [-1], keepdims=True)
    scale, zero = _parameters(*_bounds(rows, x, x))
    inverse = compute(rows.shape, lambda *i: 1 / scale[i], "reciprocal")
    values = compute(x.shape, lambda *i: _byte(x[i] * inverse[rows.row(i)], zero[rows.row(i)]), "quantize")
    return values, scale, zero


def _whole_parameters(x: Buffer) -> tuple[Buffer, Buffer]:
    # Going by rows first lets each thread read the part of `x` that it has just written.
    bounds = _bounds(Rows.of(x.shape, range(x.rank)[-1:]), x, x)
    return _parameters(*_bounds(Rows.of(bounds[0].shape, None), *bounds))


def _bounds(rows: Rows, lows: Buffer, highs: Buffer) -> tuple[Buffer, ...]:
    """The least of 0 and `lows`, and the greatest of 0 and `highs`, for each row."""

    def widest(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [apply("min", a[0], b[0]), apply("max", a[1], b[1])]

    reducer = make_reducer("range", [const(0, lows.dtype)] * 2, widest)
    return reduce_tuple(
        reducer, rows.shape, rows.extents, lambda *i: (lows[rows.position(i)], highs[rows.position(i)])
    )


def _parameters(low: Buffer, high: Buffer) -> tuple[Buffer, Buffer]:
    scale = compute(
        low.shape, lambda *i: select(apply("eq", high[i], low[i]), 1, (high[i] - low[i]) / 255), "scale"
    )
    return scale, compute(low.shape, lambda *i: _byte(-low[i] / scale[i], const(0, DType.UINT8)), "zero")


def _byte(steps: Expr, zero: Expr) -> Expr:
    return clipped(apply("round", steps) + zero.astype(steps.dtype), 0, 255).astype(DType.UINT8)

"""Fourier transforms. Complex numbers are a last axis of 2, and real ones a last axis of 1."""

from __future__ import annotations

import math

from tracetune.base.dtypes import DType
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Expr, apply, as_expr
from tracetune.ir.ops.scalars import select
from tracetune.ir.ops.sizes import require_rank, require_sizes
from tracetune.ir.symbolic import Axis, Dim


@operator
def fourier_basis(
    *, inputs: Dim, outputs: Dim, length: Dim, inverse: bool, mirrored: bool, dtype: DType
) -> Buffer:
    """The real matrix [inputs, 2, outputs, 2] of a transform of `length` points.

    With `mirrored` the inputs are one half of a spectrum, and also stand for their conjugates.
    """
    require_sizes([inputs, outputs, length])

    def value(n: Axis, source: Axis, k: Axis, target: Axis) -> Expr:
        # Reducing the angle as an integer keeps it exact for long transforms.
        angle = as_expr(n * k % length, DType.FLOAT64) / length * (2 * math.pi if inverse else -2 * math.pi)
        weight = select(
            apply("eq", as_expr(source), target), apply("cos", angle), apply("sin", angle) * (target - source)
        )
        if mirrored:
            weight = select((as_expr(n) > 0) & (as_expr(2 * n) < length), weight * 2, weight)
        return (weight / length if inverse else weight).astype(dtype)

    return compute((inputs, 2, outputs, 2), value, "basis")


@operator
def frames(x: Buffer, *, length: Dim, step: Dim) -> Buffer:
    """The overlapping pieces [batch, frames, length, ...] of the signals [batch, samples, ...]."""
    require_rank(x.shape, 2)
    require_sizes([length])
    require(1, "<=", step, "the step between frames must be positive")
    require(length, "<=", x.shape[1], "a frame is longer than the signal")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, *x.shape[2:])
    return compute(shape, lambda n, frame, k, *rest: x[n, frame * step + k, *rest], "frames")

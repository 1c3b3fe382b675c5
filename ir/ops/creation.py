"""Tensors made from sizes."""

from __future__ import annotations

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Check, Expr, apply, as_expr
from tracetune.ir.ops.scalars import clipped, only_element, select, widen
from tracetune.ir.ops.sizes import ENDLESS, require_sizes
from tracetune.ir.symbolic import Axis, Dim


@operator
def size_tensor(*, values: tuple[Dim, ...], shape: tuple[int, ...], dtype: DType = DType.INT64) -> Buffer:
    """A small tensor that holds symbolic integers, in row-major order."""
    if not values or len(values) != symbolic.product(shape):
        raise IRError(f"{len(values)} values do not fill the shape {shape}")

    def value(*i: Axis) -> Expr:
        position, result = as_expr(symbolic.flat_index(i, shape)), as_expr(values[0])
        for n, item in enumerate(values[1:], 1):
            result = select(apply("eq", position, n), item, result)
        return result.astype(dtype)

    return compute(shape, value, "sizes")


@operator
def bounded_integers(x: Buffer) -> Buffer:
    """The elements as an int64 vector, limited so that adding sizes to them cannot overflow."""

    def value(i: Axis) -> Expr:
        return clipped(x[symbolic.unflatten(i, x.shape)].astype(DType.INT64), -ENDLESS, ENDLESS)

    return compute((x.size,), value, "integers")


@operator
def require_equal(*, size: Dim, expected: Dim, message: str) -> Buffer:
    """The vector [0], or a failure with `message` if the sizes differ."""
    require(size, "==", expected, message)
    return compute((1,), lambda i: 0, "check")


@operator
def arange(start: Buffer, step: Buffer, *, length: Dim) -> Buffer:
    require_sizes([length])
    first, delta = widen(only_element(start, "start")), widen(only_element(step, "step"))
    return compute((length,), lambda i: (first + delta * i).astype(start.dtype), "arange")


@operator
def arange_length(start: Buffer, limit: Buffer, step: Buffer) -> Buffer:
    dtype = DType.FLOAT64 if start.dtype.is_float else DType.INT64
    first, last, delta = (only_element(x, "each operand").astype(dtype) for x in (start, limit, step))
    if dtype.is_float:
        steps = apply("ceil", (last - first) / delta)
    else:
        # The distance between two int64 values may need all 64 bits.
        low, high = apply("select", delta > 0, first, last), apply("select", delta > 0, last, first)
        span, stride = (x.astype(DType.UINT64) for x in (high - low, apply("abs", delta)))
        steps = apply("select", low < high, apply("min", (span - 1) // stride + 1, ENDLESS), 0)
    length = clipped(steps.astype(DType.INT64), 0, ENDLESS)
    return compute((), lambda: Check(apply("ne", delta, 0), length, "the step of a range is 0"), "length")


@operator
def eye(*, shape: tuple[Dim, Dim], diagonal: int = 0, dtype: DType = DType.FLOAT32) -> Buffer:
    require_sizes(shape)
    return compute(shape, lambda i, j: apply("eq", as_expr(j - i), diagonal).astype(dtype), "eye")

"""Converting to and from quantised integers, and products of them.

The products know no zero points, so that they map to dot-product instructions. A caller folds zero
points out into sums of rows and columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute
from tracetune.ir.loop.expr import Buffer, Expr, apply
from tracetune.ir.ops.contraction import matrix_product
from tracetune.ir.ops.convolution import convolve
from tracetune.ir.ops.elementwise import elementwise
from tracetune.ir.ops.scalars import clipped, only_element, wide_type, widen
from tracetune.ir.ops.sizes import axis_in, replaced, require_shape
from tracetune.ir.ops.window import Window
from tracetune.ir.symbolic import Axis


@operator
def quantize(x: Buffer, scale: Buffer, zero: Buffer, *, axis: int = 1, block_size: int = 0) -> Buffer:
    """`scale` and `zero` hold one value, one for each index of `axis`, or one for each block along it."""

    def value(*i: Axis) -> Expr:
        quotient = x[i].astype(scale.dtype) / _parameter(scale, i, axis, block_size)
        return _saturated(widen(quotient), _parameter(zero, i, axis, block_size))

    return compute(x.shape, value, "quantize")


@operator
def dequantize(x: Buffer, scale: Buffer, zero: Buffer, *, axis: int = 1, block_size: int = 0) -> Buffer:
    def value(*i: Axis) -> Expr:
        steps = x[i].astype(DType.INT32) - _parameter(zero, i, axis, block_size).astype(DType.INT32)
        real = steps.astype(wide_type(scale.dtype)) * widen(_parameter(scale, i, axis, block_size))
        return real.astype(scale.dtype)

    return compute(x.shape, value, "dequantize")


@elementwise
def requantize(total: Expr, multiplier: Expr, zero: Expr) -> Expr:
    """Turns an int32 sum into the type of `zero`."""
    return _saturated(total.astype(multiplier.dtype) * multiplier, zero)


@operator
def matmul_integer(a: Buffer, b: Buffer) -> Buffer:
    _require_bytes(a, b)
    return matrix_product(a, b, DType.INT32)


@operator
def conv_integer(
    x: Buffer, weight: Buffer, fill: Buffer | None = None, *, groups: int = 1, **geometry: Any
) -> Buffer:
    """Like `conv`, padding with `fill`: the input's zero point."""
    _require_bytes(x, weight)
    window = Window.over(x.shape, weight.shape[2:], **geometry)
    padded = window.pad(x, only_element(fill, "the zero point of the input") if fill else 0)
    return convolve(padded, weight, window, groups, DType.INT32)


def _saturated(steps: Expr, zero: Expr) -> Expr:
    if not zero.dtype.is_integer:
        raise IRError(f"a quantised type must be an integer type, not {zero.dtype}")
    return clipped(apply("round", steps) + zero.astype(steps.dtype), *zero.dtype.limits).astype(zero.dtype)


def _parameter(parameter: Buffer, i: Sequence[Axis], axis: int, block_size: int) -> Expr:
    if parameter.size == 1:
        return parameter[(0,) * parameter.rank]
    axis, shape = axis_in(axis, len(i)), [index.extent for index in i]
    if block_size < 1:
        require_shape(parameter.shape, [shape[axis]], "a scale or zero point for each channel")
        return parameter[i[axis]]
    blocks = replaced(shape, axis, symbolic.ceil_div(shape[axis], block_size))
    require_shape(parameter.shape, blocks, "a scale or zero point for each block")
    return parameter[*i[:axis], i[axis] // block_size, *i[axis + 1 :]]


def _require_bytes(*operands: Buffer) -> None:
    for operand in operands:
        if operand.dtype not in (DType.INT8, DType.UINT8):
            raise IRError(f"the operands must be int8 or uint8, not {operand.dtype}")

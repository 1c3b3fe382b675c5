"""Products of quantised tensors, with the zero points folded out of the sum.

The sum of (a - p)(b - q) over k terms is sum(ab) - p sum(b) - q (sum(a) - k p). The first part is a
pure 8-bit product, and sums over weights are constants.
"""

from __future__ import annotations

from typing import Any

from tracetune.base.dtypes import DType
from tracetune.frontends.writer import Tensor
from tracetune.ir import symbolic
from tracetune.ir.ops import elementwise, quantization, reduction


def matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """A zero point is one value, or one for each row of `a` or column of `b`."""
    if b.rank == 1:
        column = matmul(a, b.reshape(b.size, 1), a_zero, b_zero)
        return column.reshape(*column.shape[:-1])
    if a.rank == 1:
        row = matmul(a.reshape(1, a.size), b, a_zero, b_zero)
        return row.reshape(*row.shape[:-2], row.shape[-1])
    total = a.apply(quantization.matmul_integer, b)
    a_zero, b_zero, shape = _offset(a_zero), _offset(b_zero), total.shape
    if a_zero:
        total -= per_row(a_zero) * _sum(b, b.rank - 2)
    if b_zero:
        rows = _sum(a, a.rank - 1)
        total -= single(b_zero) * (rows - per_row(a_zero) * a.shape[-1] if a_zero else rows)
    return total.reshape(*shape)


def conv(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, **attrs: Any
) -> Tensor:
    """`x_zero` is one value, and `weight_zero` one or one for each filter."""
    offset, weight_offset = _offset(x_zero), _offset(weight_zero)
    fill, units = x_zero.reshape() if x_zero and offset else None, (1,) * (x.rank - 2)
    total = x.apply(quantization.conv_integer, weight, fill, **attrs)
    if offset:
        total -= offset.reshape() * _sum(weight, *range(1, weight.rank)).reshape(weight.shape[0], *units)
    if weight_offset:
        (batch, filters, *sizes), groups = total.shape, attrs["groups"]
        ones = x.writer.scalar(1, DType.INT8).broadcast_to(groups, *weight.shape[1:])
        windows = x.apply(quantization.conv_integer, ones, fill, **attrs)
        if offset:
            windows -= offset.reshape() * symbolic.product(weight.shape[1:])
        if groups not in (1, filters):
            spread = windows.reshape(batch, groups, 1, *sizes).broadcast_to(
                batch, groups, filters // groups, *sizes
            )
            windows = spread.reshape(*total.shape)
        total -= weight_offset.reshape(weight_offset.size, *units) * windows
    return total


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that cover its range and 0."""
    everything, zero = {"axes": tuple(range(x.rank)), "keepdims": False}, x.writer.scalar(0, x.dtype)
    low = x.apply(reduction.reduce_min, **everything).apply(elementwise.minimum, zero)
    high = x.apply(reduction.reduce_max, **everything).apply(elementwise.maximum, zero)
    scale = high.equals(low).where(x.writer.scalar(1, x.dtype), (high - low) / 255)
    point = (zero - low).apply(
        quantization.quantize, scale, x.writer.scalar(0, DType.UINT8), axis=0, block_size=0
    )
    return x.apply(quantization.quantize, scale, point, axis=0, block_size=0), scale, point


def single(parameter: Tensor) -> Tensor:
    """A scalar if it has one value, so that it broadcasts against anything."""
    return parameter.reshape() if parameter.size == 1 else parameter


def per_row(parameter: Tensor) -> Tensor:
    return single(parameter.reshape(parameter.size, 1) if parameter.rank == 1 else parameter)


def _offset(zero: Tensor | None) -> Tensor | None:
    """A zero point as int32, or None if it changes nothing."""
    return (
        None if zero is None or (zero.data is not None and not zero.data.any()) else zero.astype(DType.INT32)
    )


def _sum(x: Tensor, *axes: int) -> Tensor:
    return x.astype(DType.INT32).apply(reduction.reduce_sum, axes=axes, keepdims=True)

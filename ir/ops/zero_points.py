"""Products of quantised tensors, with the zero points folded out of the sum.

The sum of (a - p)(b - q) over k terms is sum(ab) - p sum(b) - q (sum(a) - k p). The first part is a
pure 8-bit product, and sums over weights are constants. Each function returns nested operator calls.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph.described import dtype_of, shape_of
from tracetune.ir.graph.nodes import Constant, Value
from tracetune.ir.ops.creation import size_tensor
from tracetune.ir.ops.elementwise import bitcast, bitwise_xor, cast, multiply, subtract
from tracetune.ir.ops.manipulation import broadcast_to, reshape
from tracetune.ir.ops.quantization import conv_integer, matmul_integer
from tracetune.ir.ops.reduction import reduce_sum
from tracetune.ir.symbolic import Dim


def matmul(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """Both operands are matrices, or batches of them. A zero point broadcasts over rows or columns."""
    total: Value = matmul_integer(a, b)
    a_offset, b_offset = _offset(a_zero), _offset(b_zero)
    if b_offset:
        rows = _sum(a, -1)
        if a_offset:
            rows = subtract(rows, multiply(a_offset, _count(shape_of(a)[-1])))
        total = subtract(total, multiply(b_offset, rows))
    return subtract(total, multiply(a_offset, _sum(b, -2))) if a_offset else total


def conv(x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None, **attrs: Any) -> Value:
    """`x_zero` is a scalar, and `weight_zero` has one value or one for each filter."""
    offset, weight_offset = _offset(x_zero), _offset(weight_zero)
    (filters, *window), groups = shape_of(weight), attrs.get("groups", 1)
    fill, per_filter = [x_zero] if x_zero and offset else [], (1,) * (len(window) - 1)
    total: Value = conv_integer(x, weight, *fill, **attrs)
    if weight_offset:
        ones = broadcast_to(Constant(np.ones((), dtype_of(weight).numpy)), shape=(groups, *window))
        windows: Value = conv_integer(x, ones, *fill, **attrs)
        if offset:
            windows = subtract(windows, multiply(offset, _count(symbolic.product(window))))
        if groups not in (1, filters):
            batch, _, *sizes = shape_of(total)
            windows = reshape(windows, shape=(batch, groups, 1, *sizes))
            windows = broadcast_to(windows, shape=(batch, groups, filters // groups, *sizes))
            windows = reshape(windows, shape=shape_of(total))
        column = reshape(weight_offset, shape=(symbolic.product(shape_of(weight_offset)), *per_filter))
        total = subtract(total, multiply(column, windows))
    if offset:
        sums = reshape(_sum(weight, *range(1, len(window) + 1)), shape=(filters, *per_filter))
        total = subtract(total, multiply(offset, sums))
    return total


def with_other_sign(x: Value) -> Value:
    """uint8 as int8 less 128, or int8 as uint8 plus 128. Values and their zero point move alike."""
    dtype = DType.UINT8 if dtype_of(x).is_signed else DType.INT8
    if isinstance(x, Constant):
        return Constant(np.asarray(x.data.view(np.uint8) ^ np.uint8(128)).view(dtype.numpy), x.name)
    top_bit = Constant(np.array(128, np.uint8).view(dtype.numpy))
    return bitwise_xor(bitcast(x, dtype=dtype), top_bit)


def _offset(zero: Value | None) -> Value | None:
    """A zero point as int32, or None if it changes nothing."""
    if zero is None or (isinstance(zero, Constant) and not zero.data.any()):
        return None
    return cast(zero, dtype=DType.INT32)


def _count(size: Dim) -> Value:
    return size_tensor(values=(size,), shape=(), dtype=DType.INT32)


def _sum(x: Value, *axes: int) -> Value:
    return reduce_sum(cast(x, dtype=DType.INT32), axes=axes, keepdims=True)

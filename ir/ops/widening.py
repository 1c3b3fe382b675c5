"""Products of 16-bit numbers whose sums have 32 bits."""

from __future__ import annotations

from typing import Any

from tracetune.base.dtypes import DType
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.ops.contraction import matrix_product
from tracetune.ir.ops.convolution import convolve
from tracetune.ir.ops.window import Window


@operator
def matmul_widening(a: Buffer, b: Buffer) -> Buffer:
    return matrix_product(a, b, _accumulator(a))


@operator
def conv_widening(x: Buffer, weight: Buffer, *, groups: int = 1, **geometry: Any) -> Buffer:
    window = Window.over(x.shape, weight.shape[2:], **geometry)
    return convolve(window.pad(x, 0), weight, window, groups, _accumulator(x))


def _accumulator(x: Buffer) -> DType:
    return DType.FLOAT32 if x.dtype.is_float else DType.INT32

"""Products of quantised tensors, in the shapes that ONNX gives their operands and zero points."""

from __future__ import annotations

from typing import Any

from tracetune.frontends.writer import Tensor, Writer
from tracetune.ir.graph.nodes import Value
from tracetune.ir.ops import dynamic_quantization, zero_points


def matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """A zero point is one value, or one for each row of `a` or column of `b`."""
    if b.rank == 1:
        column = matmul(a, b.reshape(b.size, 1), a_zero, b_zero)
        return column.reshape(*column.shape[:-1])
    if a.rank == 1:
        row = matmul(a.reshape(1, a.size), b, a_zero, b_zero)
        return row.reshape(*row.shape[:-2], row.shape[-1])
    writer = a.writer
    zeros = _atoms(writer, a_zero and per_row(a_zero), b_zero and single(b_zero))
    return writer.emit(zero_points.matmul(writer.atom(a), writer.atom(b), *zeros))[0]


def conv(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, **attrs: Any
) -> Tensor:
    """`x_zero` is one value, and `weight_zero` one or one for each filter."""
    writer = x.writer
    zeros = _atoms(writer, x_zero and x_zero.reshape(), weight_zero)
    return writer.emit(zero_points.conv(writer.atom(x), writer.atom(weight), *zeros, **attrs))[0]


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that cover its range and 0."""
    values, scale, zero = x.writer.call_many(dynamic_quantization.quantize_dynamically, x)
    return values, scale, zero


def single(parameter: Tensor) -> Tensor:
    """A scalar if it has one value, so that it broadcasts against anything."""
    return parameter.reshape() if parameter.size == 1 else parameter


def per_row(parameter: Tensor) -> Tensor:
    return single(parameter.reshape(parameter.size, 1) if parameter.rank == 1 else parameter)


def _atoms(writer: Writer, *tensors: Tensor | None) -> list[Value | None]:
    return [writer.atom(tensor) if tensor else None for tensor in tensors]

"""Operators that read or change a shape and leave the elements in order."""

from __future__ import annotations

from collections.abc import Sequence

from tracetune.base.errors import ModelError
from tracetune.frontends import axes
from tracetune.frontends.onnx.node import Node, converts
from tracetune.frontends.onnx.sequences import TensorSequence
from tracetune.frontends.writer import Tensor
from tracetune.ir import symbolic
from tracetune.ir.ops.broadcast import broadcast_shapes
from tracetune.ir.ops.sizes import choose, equals, is_negative, quotient
from tracetune.ir.symbolic import Dim


@converts("Identity")
def _identity(node: Node) -> Tensor | TensorSequence:
    return node.inputs[0] or node[0]


@converts("Shape")
def _shape(node: Node) -> Tensor:
    return node.writer.from_sizes(node[0].shape[node.attrs.get("start") : node.attrs.get("end")])


@converts("Size")
def _size(node: Node) -> Tensor:
    return node.writer.from_sizes([node[0].size], ())


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x, writer, requested = node[0], node.writer, node.required_sizes(1)
    given = list(requested)
    missing: list[Dim] = [0] * len(requested)
    for axis, size in enumerate(requested):
        # A size that is computed from other shapes means itself, even when it turns out to be 0.
        if isinstance(size, int) or writer.is_read(size):
            writer.require(symbolic.minimum(size, -1), -1, "a size of a reshape is below -1")
            copied = x.shape[axis] if axis < x.rank and not node.attrs.get("allowzero") else 0
            missing[axis] = is_negative(size)
            given[axis] = symbolic.maximum(size, 0) + missing[axis] + equals(size, 0) * copied
    writer.require(symbolic.maximum(symbolic.total(missing), 1), 1, "a reshape can infer only one size")
    known = writer.settle(given)
    inferred = quotient(x.size, symbolic.product(known))
    return x.reshape(*writer.settle(map(choose, missing, [inferred] * len(known), known)))


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attr("axis")
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of {x.rank} dimensions")
    return as_matrix(x, axis)


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, chosen = node[0], node.sizes(1, "axes")
    if not chosen:
        # The rank cannot depend on a run-time size, so a symbolic one stays and must not be 1.
        for size in x.shape:
            node.writer.require(equals(size, 1), int(size == 1), "Squeeze needs axes to drop a symbolic size")
        return x.reshape(*(size for size in x.shape if size != 1))
    flags = axes.axis_flags(node.writer, chosen, x.rank)
    return x.reshape(*axes.without_flagged(node.writer, x.shape, flags, len(chosen)))


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, chosen = node[0], node.required_sizes(1, "axes")
    flags = axes.axis_flags(node.writer, chosen, x.rank + len(chosen))
    return x.reshape(*axes.with_ones(node.writer, x.shape, flags))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    return node[0].broadcast_to(*broadcast_shapes(node[0].shape, as_shape(node, node.required_sizes(1))))


def as_matrix(x: Tensor, axis: int) -> Tensor:
    return x.reshape(symbolic.product(x.shape[:axis]), symbolic.product(x.shape[axis:]))


def as_shape(node: Node, sizes: Sequence[Dim]) -> tuple[Dim, ...]:
    for size in sizes:
        if isinstance(size, int) or node.writer.is_read(size):
            node.writer.require(is_negative(size), 0, "a size cannot be negative")
    return node.writer.settle(sizes)

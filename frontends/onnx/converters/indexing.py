"""Gather, scatter and their kin."""

from __future__ import annotations

from tracetune.base.dtypes import DType
from tracetune.frontends.onnx.node import Node, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir.ops import indexing, scatter
from tracetune.ir.ops.sizes import axis_in


@converts("Gather")
def _gather(node: Node) -> Tensor:
    return node[0].apply(indexing.gather, node[1], axis=axis_in(node.attr("axis"), node[0].rank))


@converts("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    return node[0].apply(indexing.gather_elements, node[1], axis=axis_in(node.attr("axis"), node[0].rank))


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    return node[0].apply(indexing.gather_nd, node[1], batch_dims=node.attrs.get("batch_dims", 0))


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    axis = axis_in(node.attr("axis"), node[0].rank + 1)
    return node[0].apply(indexing.one_hot, node[2], depth=node.size(1), axis=axis)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    return node[0].apply(indexing.reverse_sequence, node[1], **node.attrs)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Tensor:
    axis, reduction = axis_in(node.attr("axis"), node[0].rank), node.attrs.get("reduction", "none")
    return node[0].apply(scatter.scatter_elements, node[1], node[2], axis=axis, reduction=reduction)


@converts("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    return node[0].apply(scatter.scatter_nd, node[1], node[2], reduction=node.attrs.get("reduction", "none"))


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    x, circular = node[0], node.choice("mode", ["linear", "circular"]) == "circular"
    axis = axis_in(node.attr("axis"), x.rank)
    starts = node.optional(2) or node.writer.scalar(0, DType.INT64).broadcast_to(x.shape[0])
    return x.apply(scatter.overwrite, node[1], starts, axis=axis, circular=circular)

"""Reductions, running totals and ordering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from tracetune.base.dtypes import DType
from tracetune.frontends.torch.node import Node, at_least_1d, axes_of, axis_of, converts
from tracetune.frontends.writer import Tensor
from tracetune.ir import symbolic
from tracetune.ir.ops import elementwise, reduction, scan, sorting
from tracetune.ir.symbolic import Dim

Dims: TypeAlias = Sequence[int] | int | None

_PLAIN = {
    "sum": reduction.reduce_sum,
    "mean": reduction.reduce_mean,
    "prod": reduction.reduce_product,
    "logsumexp": reduction.reduce_log_sum_exp,
    **dict.fromkeys(["amax", "max"], reduction.reduce_max),
    **dict.fromkeys(["amin", "min"], reduction.reduce_min),
}


@converts("sum", "mean", "prod", "logsumexp", "amax", "amin", "max.default", "min.default")
def _reduce(node: Node, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return node.tensor(x).apply(_PLAIN[node.name], axes=axes_of(x, dims), keepdims=keepdim)


@converts("any", "all")
def _any(node: Node, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    op, flags = reduction.reduce_max if node.name == "any" else reduction.reduce_min, x.astype(DType.BOOL)
    return flags if dims == [] else flags.apply(op, axes=axes_of(x, dims), keepdims=keepdim)


@converts("argmax", "argmin")
def _place_of_extreme(node: Node, x: Tensor, dim: int | None) -> Tensor:
    op = reduction.argmax if node.name.endswith("max") else reduction.argmin
    rows = x.reshape(x.size) if dim is None or not x.rank else x
    return rows.apply(op, axis=axis_of(rows, dim or 0), keepdims=False, last=False).reshape(*node.shape)


@converts("max.dim", "min.dim")
def _extreme_and_place(node: Node, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_reduce(node, x, dim, keepdim), _place_of_extreme(node, x, dim)]


@converts("var.correction", "var_mean.correction")
def _variance(
    node: Node, x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool
) -> Tensor | list[Tensor]:
    x, axes = node.wide(x), axes_of(x, dims)
    mean = x.apply(reduction.reduce_mean, axes=axes, keepdims=True)
    squares = (x - mean).apply(reduction.reduce_sum_square, axes=axes, keepdims=keepdim)
    count = node.wide(symbolic.product(x.shape[axis] for axis in axes))
    freedom = (count - (1 if correction is None else correction)).apply(elementwise.maximum, node.wide(0))
    return squares / freedom if node.name == "var" else [squares / freedom, mean.reshape(*node.shape)]


@converts("linalg_vector_norm")
def _norm(node: Node, x: Tensor, order: float, dims: Dims, keepdim: bool) -> Tensor:
    return _vector_norm(node.wide(x), order, axes_of(x, dims), keepdim)


@converts("_cdist_forward")
def _distances(node: Node, a: Tensor, b: Tensor, order: float) -> Tensor:
    gaps = a.reshape(*a.shape[:-1], 1, a.shape[-1]) - b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
    return _vector_norm(node.wide(gaps), order, (gaps.rank - 1,), False)


def _vector_norm(x: Tensor, order: float, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    attrs, sizes = {"axes": axes, "keepdims": keepdims}, x.apply(elementwise.absolute)
    if order in (1, 2):
        return x.apply(reduction.reduce_l1 if order == 1 else reduction.reduce_l2, **attrs)
    if math.isinf(order):
        return sizes.apply(reduction.reduce_max if order > 0 else reduction.reduce_min, **attrs)
    if order == 0:
        return x.astype(DType.BOOL).astype(x.dtype).apply(reduction.reduce_sum, **attrs)
    total = sizes.apply(elementwise.power, x.writer.scalar(order, x.dtype)).apply(
        reduction.reduce_sum, **attrs
    )
    return total.apply(elementwise.power, x.writer.scalar(1 / order, x.dtype))


@converts("cumsum", "cumprod")
def _running(node: Node, x: Tensor, dim: int) -> Tensor:
    op = scan.cumulative_sum if node.name == "cumsum" else scan.cumulative_product
    return at_least_1d(node.tensor(x)).apply(op, axis=axis_of(x, dim)).reshape(*x.shape)


@converts("topk")
def _top(node: Node, x: Tensor, k: Dim, dim: int, largest: bool) -> list[Tensor]:
    results = node.writer.call_many(sorting.top_k, at_least_1d(x), k=k, axis=axis_of(x, dim), largest=largest)
    return results if x.rank else [result.reshape() for result in results]


@converts("sort.default", "sort.stable")
def _sort(node: Node, x: Tensor, *, dim: int, descending: bool) -> list[Tensor]:
    return _top(node, x, at_least_1d(x).shape[dim], dim, descending)

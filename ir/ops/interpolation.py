"""Sampling a tensor between its elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Expr, apply, as_expr, const
from tracetune.ir.ops.scalars import clipped, select, wide_type, widen
from tracetune.ir.ops.sizes import require_rank, require_shape, require_sizes
from tracetune.ir.ops.window import Window
from tracetune.ir.symbolic import Axis, Dim

FILTER_RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True)
class Tap:
    """An element along one axis that a sample is made of. `position` is a whole number, as a float."""

    position: Expr
    weight: Expr


def filter_weight(mode: str, offset: Expr, cubic_a: float = -0.75) -> Expr:
    x, a = apply("abs", offset), cubic_a
    if mode == "linear":
        return apply("max", 1 - x, 0)
    return select(
        x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, select(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0)
    )


def clamped_index(position: Expr, size: Dim) -> Expr:
    return clipped(position.astype(DType.INT64), 0, size - 1)


def taps_around(coordinate: Expr, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(apply("round", coordinate), const(1, coordinate.dtype))]
    base, radius = apply("floor", coordinate), FILTER_RADIUS[mode]
    return [Tap(base + n, filter_weight(mode, coordinate - base - n)) for n in range(1 - radius, radius + 1)]


def weighted_taps(x: Buffer, leading: Sequence[Dim | Expr], taps: Sequence[Sequence[Tap]]) -> list[Expr]:
    """The terms of a sample over the last axes of `x`. Taps outside `x` count as 0."""
    sizes, terms = x.shape[len(leading) :], []
    for size in sizes:
        require(1, "<=", size, "an empty tensor cannot be sampled")
    for corner in itertools.product(*taps):
        indices = (clamped_index(tap.position, size) for tap, size in zip(corner, sizes, strict=True))
        term = x[*leading, *indices].astype(corner[0].weight.dtype)
        for tap, size in zip(corner, sizes, strict=True):
            term = select((tap.position >= 0) & (tap.position < size), term * tap.weight, 0)
        terms.append(term)
    return terms


def sample(x: Buffer, leading: Sequence[Dim | Expr], taps: Sequence[Sequence[Tap]]) -> Expr:
    return functools.reduce(Expr.__add__, weighted_taps(x, leading, taps))


@operator
def grid_sample(
    x: Buffer, grid: Buffer, *, mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Buffer:
    """`grid` is [batch, *points, coordinates], from -1 to 1 and with the last axis of `x` first."""
    require_rank(x.shape, 3)
    rank = x.rank - 2
    if mode not in ("nearest", *FILTER_RADIUS) or padding not in ("zeros", "border", "reflection"):
        raise IRError(f"cannot sample with the mode {mode!r} and the padding {padding!r}")
    require_shape(grid.shape, (x.shape[0], *grid.shape[1 : rank + 1], rank), "the grid")
    dtype = DType.FLOAT64 if DType.FLOAT64 in (x.dtype, grid.dtype) else DType.FLOAT32

    def taps(normal: Expr, size: Dim) -> list[Tap]:
        place = (normal + 1) / 2 * (size - 1) if align_corners else ((normal + 1) * size - 1) / 2

        def inside(position: Expr) -> Expr:
            if padding == "reflection":
                position = _reflected(position, size, align_corners)
            return position if padding == "zeros" else clipped(position, 0, size - 1)

        if mode == "cubic":
            return [Tap(inside(tap.position), tap.weight) for tap in taps_around(place, mode)]
        return taps_around(inside(place), mode)

    def value(n: Axis, c: Axis, *point: Axis) -> Expr:
        along = [taps(grid[n, *point, rank - 1 - d].astype(dtype), x.shape[2 + d]) for d in range(rank)]
        return sample(x, (n, c), along).astype(x.dtype)

    return compute((*x.shape[:2], *grid.shape[1:-1]), value, "grid_sample")


@operator
def affine_grid(theta: Buffer, *, sizes: tuple[Dim, ...], align_corners: bool = False) -> Buffer:
    """The grid for `grid_sample` that maps an image of `sizes` by the matrices `theta`."""
    rank = len(sizes)
    require_shape(theta.shape, (*theta.shape[:1], rank, rank + 1), "theta")
    require_sizes(sizes)
    dtype = wide_type(theta.dtype)

    def place(index: Axis, size: Dim) -> Expr:
        if align_corners:
            return as_expr(2 * index, dtype) / symbolic.maximum(size - 1, 1) - 1
        return as_expr(2 * index + 1, dtype) / size - 1

    def value(n: Axis, *i: Axis) -> Expr:
        places = reversed(list(map(place, i[:-1], sizes)))
        terms = (widen(theta[n, i[-1], d]) * at for d, at in enumerate(places))
        return sum(terms, widen(theta[n, i[-1], rank])).astype(theta.dtype)

    return compute((theta.shape[0], *sizes, rank), value, "affine_grid")


@operator
def deformed_patches(
    x: Buffer, offsets: Buffer, mask: Buffer | None = None, *, groups: int = 1, **geometry: Any
) -> Buffer:
    """[batch, channels, taps, *steps]: what each tap of a window reads, when moved by its offsets.

    The channels form `groups` with offsets and a mask of their own.
    """
    window = Window.over(x.shape, **geometry)
    window.require_fit()
    require(1, "<=", groups, "the number of offset groups must be positive")
    (batch, channels, *_), rank, taps = x.shape, x.rank - 2, symbolic.product(window.kernel)
    members = channels // groups
    require(members * groups, "==", channels, "the offset groups do not divide the channels")
    require_shape(offsets.shape, (batch, groups * taps * rank, *window.steps), "the offsets")
    if mask:
        require_shape(mask.shape, (batch, groups * taps, *window.steps), "the mask")

    def value(n: Axis, c: Axis, tap: Axis, *step: Axis) -> Expr:
        own = c // members * taps + tap
        usual = window.unpadded(window.positions(step, symbolic.unflatten(tap, window.kernel)))
        moved = (widen(offsets[n, own * rank + d, *step]) + at for d, at in enumerate(usual))
        read = sample(x, (n, c), [taps_around(place, "linear") for place in moved])
        return (read * widen(mask[n, own, *step]) if mask else read).astype(x.dtype)

    return compute((batch, channels, taps, *window.steps), value, "patches")


def _reflected(position: Expr, size: Dim, align_corners: bool) -> Expr:
    """Mirrors at the centres of the outermost elements, or else at their outer edges."""
    margin, span = (0.0, symbolic.maximum(size - 1, 1)) if align_corners else (0.5, size)
    phase = apply("abs", position + margin) % (2 * span)
    return apply("min", phase, as_expr(2 * span, phase.dtype) - phase) - margin

"""Operators of object detectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tracetune.base.dtypes import DType
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.expr import Buffer, Check, Expr, apply, as_expr
from tracetune.ir.ops.interpolation import taps_around, weighted_taps
from tracetune.ir.ops.loops import written
from tracetune.ir.ops.scalars import checked_index, clipped, only_element, select, widen
from tracetune.ir.ops.sizes import require_rank, require_shape, require_sizes
from tracetune.ir.ops.sorting import Heap, below, stably
from tracetune.ir.symbolic import Dim

Interval = tuple[Expr, Expr]

# More samples than this along one side of a bin mean a box that is far larger than any image.
_MOST_SAMPLES = 4096


@operator
def suppress_boxes(
    boxes: Buffer,
    scores: Buffer,
    most: Buffer,
    overlap: Buffer,
    least_score: Buffer | None = None,
    *,
    centred: bool = False,
) -> tuple[Buffer, Buffer]:
    """Non-maximum suppression: the number of boxes kept, and rows of (batch, class, box) with room for all.

    `boxes` is [batch, boxes, 4] and `scores` is [batch, classes, boxes].
    """
    require_rank(scores.shape, 3, "scores")
    batch, classes, length = scores.shape[:3]
    require_shape(scores.shape, (batch, classes, length), "scores")
    require_shape(boxes.shape, (batch, length, 4), "boxes")
    limit, threshold = only_element(most, "the most boxes"), widen(only_element(overlap, "the overlap"))
    count, kept = Buffer("count", (1,), DType.INT64), Buffer("kept", (scores.size, 3), DType.INT64)
    with written("suppress", count, kept) as loops:
        loops.fill(kept, lambda *i: 0)
        total = loops.variable("total", 0)
        with loops.each(batch) as n, loops.each(classes) as c:
            heap = Heap(loops, length, stably(lambda i, j: below(scores[n, c, j], scores[n, c, i])))
            first = loops.variable("start", total)
            with loops.repeat_while((heap.size > 0) & (total - first < limit)):
                box, rival = heap.pop(), loops.variable("rival", first)
                is_wanted = (
                    scores[n, c, box] > only_element(least_score, "the score") if least_score else True
                )
                survives = loops.variable("survives", is_wanted)
                with loops.repeat_while(survives & (rival < total)):
                    pair = (_extent(boxes, n, index, centred) for index in (box, kept[rival, 2]))
                    loops.set(survives, ~(_intersection_over_union(*pair) > threshold))
                    loops.set(rival, rival + 1)
                with loops.when(survives):
                    for column, value in enumerate((as_expr(n), as_expr(c), box)):
                        loops.set(kept[total, column], value)
                    loops.set(total, total + 1)
        loops.set(count[0], total)
    return count, kept


def _extent(boxes: Buffer, n: Dim, box: Expr, centred: bool) -> list[Interval]:
    pairs = [(widen(boxes[n, box, d]), widen(boxes[n, box, d + 2])) for d in range(2)]
    if centred:
        return [(centre - size / 2, centre + size / 2) for centre, size in pairs]
    return [(apply("min", a, b), apply("max", a, b)) for a, b in pairs]


def _intersection_over_union(a: Sequence[Interval], b: Sequence[Interval]) -> Expr:
    def area(box: Sequence[Interval]) -> Expr:
        return apply("max", box[0][1] - box[0][0], 0) * apply("max", box[1][1] - box[1][0], 0)

    shared = area([(apply("max", p[0], q[0]), apply("min", p[1], q[1])) for p, q in zip(a, b, strict=True)])
    return select(shared > 0, shared / (area(a) + area(b) - shared), 0)


@operator
def roi_align(
    x: Buffer,
    boxes: Buffer,
    images: Buffer,
    *,
    size: tuple[int, int],
    scale: float = 1.0,
    samples: int = 0,
    half_pixel: bool = True,
    use_max: bool = False,
) -> Buffer:
    """Pools each box (x1, y1, x2, y2) of an image to `size`. `samples=0` takes one for each element."""
    require_rank(x.shape, 4)
    require_shape(x.shape, x.shape[:4], "the input")
    require_shape(boxes.shape, (images.size, 4), "boxes")
    require_shape(images.shape, boxes.shape[:1], "the images' indices")
    require_sizes(size)
    result = Buffer("pooled", (images.size, x.shape[1], *size), x.dtype)

    def bins(box: Dim, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where the bins start, their length, and the number of samples in each."""
        start, end = (widen(boxes[box, 1 - axis + 2 * side]) * scale - 0.5 * half_pixel for side in range(2))
        length = (end - start if half_pixel else apply("max", end - start, 1)) / size[axis]
        count = as_expr(samples) if samples > 0 else apply("ceil", length).astype(DType.INT64)
        return start, length, Check(count <= _MOST_SAMPLES, apply("max", count, 0), "a box is too large")

    with written("roi_align", result) as loops, loops.each(images.size, parallel=True) as box:
        image = loops.variable("image", checked_index(images[box], x.shape[0], images.size))
        axes = [[loops.variable("bin", part) for part in bins(box, axis)] for axis in range(2)]
        width, count = axes[1][2], axes[0][2] * axes[1][2]
        with loops.grid(result.shape[1:]) as (c, *cell):
            k, total = loops.variable("k", 0), loops.variable("total", as_expr(0, axes[0][0].dtype))
            with loops.repeat_while(k < count):
                places = [
                    start + length * index + (part.astype(start.dtype) + 0.5) * length / n.astype(start.dtype)
                    for (start, length, n), index, part in zip(
                        axes, cell, (k // width, k % width), strict=True
                    )
                ]
                value = _border_sample(x, (image, c), places, "max" if use_max else "add")
                loops.set(
                    total, select(k > 0, apply("max", total, value), value) if use_max else total + value
                )
                loops.set(k, k + 1)
            pooled = total if use_max else total / apply("max", count, 1).astype(total.dtype)
            loops.set(result[box, c, *cell], pooled.astype(x.dtype))
    return result


def _border_sample(x: Buffer, leading: Sequence[Dim | Expr], places: Sequence[Expr], combine: str) -> Expr:
    """Bilinear, with the border repeated for one element and zeros beyond."""
    pairs = list(zip(places, x.shape[2:], strict=True))
    taps = [taps_around(clipped(place, 0, size - 1), "linear") for place, size in pairs]
    value = functools.reduce(lambda a, b: apply(combine, a, b), weighted_taps(x, leading, taps))
    for place, size in pairs:
        value = select((place < -1) | (place > size), 0, value)
    return value

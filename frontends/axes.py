"""Axes that may be known only at run time, and the shapes that follow from them.

Axes are turned into a flag for each dimension. With constant axes all of this folds to plain sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracetune.base.errors import IRError
from tracetune.frontends.writer import Writer
from tracetune.ir import symbolic
from tracetune.ir.ops.sizes import axes_in, choose, equals
from tracetune.ir.symbolic import Dim


def constant_axes(axes: Sequence[Dim], rank: int) -> tuple[int, ...] | None:
    numbers = [axis for axis in axes if isinstance(axis, int)]
    return axes_in(numbers, rank) if len(numbers) == len(axes) else None


def axis_flags(writer: Writer, axes: Sequence[Dim], rank: int) -> tuple[Dim, ...]:
    """For each dimension, whether it is among `axes`."""
    if len(axes) > rank:
        raise IRError(f"{len(axes)} axes are too many for a tensor of {rank} dimensions")
    if (constant := constant_axes(axes, rank)) is not None:
        return tuple(int(dimension in constant) for dimension in range(rank))
    flags = writer.name_flags(
        symbolic.maximum(*(_names(axis, dimension, rank) for axis in axes)) for dimension in range(rank)
    )
    writer.require(symbolic.total(flags), len(axes), "the axes are out of range or repeated")
    return flags


def spread(writer: Writer, axes: Sequence[Dim], values: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
    """A value for each dimension: `values[n]` for `axes[n]`, and its default for any other."""
    rank = len(defaults)
    if len(axes) != len(values):
        raise IRError(f"{len(axes)} axes cannot have {len(values)} values")
    flags = axis_flags(writer, axes, rank)
    return [
        choose(flags[dimension], 0, default)
        + symbolic.total(
            _names(axis, dimension, rank) * value for axis, value in zip(axes, values, strict=True)
        )
        for dimension, default in enumerate(defaults)
    ]


def without_flagged(
    writer: Writer, shape: Sequence[Dim], flags: Sequence[Dim], count: int
) -> tuple[Dim, ...]:
    """`shape` without its `count` flagged dimensions."""
    return writer.name_sizes(
        symbolic.total(
            (1 - flags[old]) * equals(old - symbolic.total(flags[:old]), new) * shape[old]
            for old in range(new, new + count + 1)
        )
        for new in range(len(shape) - count)
    )


def with_ones(writer: Writer, shape: Sequence[Dim], flags: Sequence[Dim]) -> tuple[Dim, ...]:
    """A shape that has 1 where it is flagged, and the sizes of `shape` in the other places."""

    def next_size(new: int) -> Dim:
        position = new - symbolic.total(flags[:new])
        return symbolic.total(equals(position, old) * size for old, size in enumerate(shape))

    return writer.name_sizes(choose(flag, 1, next_size(new)) for new, flag in enumerate(flags))


def around(writer: Writer, shape: Sequence[Dim], axis: Dim) -> tuple[Dim, ...]:
    """The number of elements before `axis`, along it and after it."""
    flags = axis_flags(writer, [axis], len(shape))
    parts = [(shape[:n], shape[n : n + 1], shape[n + 1 :]) for n in range(len(shape))]
    return writer.name_sizes(
        symbolic.total(flag * symbolic.product(sizes) for flag, sizes in zip(flags, column, strict=True))
        for column in zip(*parts, strict=True)
    )


def _names(axis: Dim, dimension: int, rank: int) -> Dim:
    return equals(axis, dimension) + equals(axis, dimension - rank)

"""NumPy's broadcasting rule, over symbolic sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Expr, Operand
from tracetune.ir.ops.sizes import choose, equals
from tracetune.ir.symbolic import Axis, Compound, Dim


def broadcast_shapes(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """The common shape. What cannot be decided here is required by `broadcast_load`."""
    columns = list(itertools.zip_longest(*map(reversed, shapes), fillvalue=1))
    if any(len({size for size in column if isinstance(size, int)} - {1}) > 1 for column in columns):
        raise IRError(f"cannot broadcast the shapes {' and '.join(str(tuple(shape)) for shape in shapes)}")
    return tuple(functools.reduce(_common_size, column) for column in reversed(columns))


def broadcast_indices(shape: Sequence[Dim], axes: Sequence[Axis]) -> tuple[Dim, ...]:
    """Where a tensor of `shape` holds the element at `axes` of the broadcast result."""
    if len(shape) > len(axes):
        raise IRError(f"cannot broadcast {tuple(shape)} to {tuple(axis.extent for axis in axes)}")
    return tuple(map(_index, shape, axes[len(axes) - len(shape) :]))


def broadcast_load(buffer: Buffer, axes: Sequence[Axis]) -> Expr:
    return buffer[broadcast_indices(buffer.shape, axes)]


def pointwise(function: Callable[..., Operand], *operands: Buffer, name: str = "compute") -> Buffer:
    """A stage that applies `function` to the elements of the broadcast operands."""
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return compute(shape, lambda *i: function(*(broadcast_load(x, i) for x in operands)), name)


def _index(size: Dim, axis: Axis) -> Dim:
    if size == 1 and axis.extent != 1:
        return 0
    stride = 1 if size == axis.extent or _is_limited(size, axis.extent) else 1 - equals(size, 1)
    require(size, "==", choose(stride, axis.extent, 1), "sizes do not broadcast")
    return axis * stride


def _common_size(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size in sorted((a, b), key=lambda size: not isinstance(size, int)):
        if equals(size, 1) == 0:
            return size
    for limited, size in [(a, b), (b, a)]:
        if _is_limited(limited, size):
            return size
    return _either(*_alternatives(a), *_alternatives(b))


def _is_limited(limited: Dim, size: Dim) -> bool:
    """Whether `limited` is like `min(size, 512)`: 1 only when `size` is, so the two must be equal."""
    if not isinstance(limited, Compound) or size not in limited.operands:
        return False
    limits = [operand for operand in limited.operands if operand != size]
    if limited.op == "min":
        return all(symbolic.at_most(2, limit) for limit in limits)
    return limited.op == "max" and all(symbolic.at_most(limit, 0) for limit in limits)


def _either(*sizes: Dim) -> Dim:
    """The size that is not 1, whichever that turns out to be."""
    return symbolic.maximum(*sizes) * symbolic.minimum(*sizes, 1)


def _alternatives(size: Dim) -> tuple[Dim, ...]:
    """Undoes `_either`, so that sizes stay the same along a chain of operators."""
    for monomial in symbolic.terms_of(size):
        for atom in monomial:
            if isinstance(atom, Compound) and atom.op == "max" and _either(*atom.operands) == size:
                return atom.operands
    return (size,)

"""Scalar expressions that several operators share."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.loop.define import compute, require
from tracetune.ir.loop.expr import Buffer, Check, Expr, Operand, apply, as_expr
from tracetune.ir.symbolic import Dim


def wide_type(dtype: DType) -> DType:
    """The type to compute and accumulate in: float32 for the 16-bit floats."""
    return DType.FLOAT32 if dtype.is_float and dtype.bits == 16 else dtype


def widen(x: Expr) -> Expr:
    return x.astype(wide_type(x.dtype))


def converted(x: Buffer, dtype: DType) -> Buffer:
    """`x`, through a stage that casts it if it has another type."""
    return x if x.dtype is dtype else compute(x.shape, lambda *i: x[i].astype(dtype), "cast")


def select(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    return apply("select", condition, then, otherwise)


def clipped(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def log1p(x: Expr) -> Expr:
    # The quotient cancels the rounding error of the sum.
    total = x + 1
    corrected = apply("log", total) * (x / (total - 1))
    return select(apply("eq", total, 1), x, select(apply("eq", total, x), apply("log", total), corrected))


def expm1(x: Expr) -> Expr:
    # Dividing by the logarithm cancels the rounding error of the exponential.
    power = apply("exp", x)
    near_zero = select(apply("eq", power, 1), x, (power - 1) * (x / apply("log", power)))
    return select(apply("abs", x) < 0.5, near_zero, power - 1)


def logistic(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def within(indices: Iterable[Dim | Expr], extents: Iterable[Dim]) -> list[Expr]:
    """The conditions, other than those that can be proved, under which the indices are in range."""
    conditions = []
    for index, extent in zip(indices, extents, strict=True):
        if isinstance(index, Expr) or not symbolic.at_most(0, index):
            conditions.append(as_expr(index) >= 0)
        if isinstance(index, Expr) or not symbolic.at_most(index + 1, extent):
            conditions.append(as_expr(index) < extent)
    return conditions


def guarded(conditions: Iterable[Expr], value: Expr, otherwise: Operand) -> Expr:
    """`value`, which is not evaluated unless all the conditions hold."""
    needed = list(conditions)
    return apply("guard", functools.reduce(Expr.__and__, needed), value, otherwise) if needed else value


def load_or(buffer: Buffer, indices: tuple[Dim | Expr, ...], outside: Operand) -> Expr:
    return guarded(within(indices, buffer.shape), buffer[indices], outside)


def checked_index(index: Expr, extent: Dim, uses: Dim) -> Expr:
    """An index from data, counted from the end if negative. `uses` is how many elements are accessed."""
    if not index.dtype.is_integer:
        raise IRError(f"indices must be integers, not {index.dtype}")
    # A failed check yields index 0, which must exist.
    require(symbolic.minimum(uses, 1), "<=", extent, "an index into an empty dimension is out of range")
    position = index.astype(DType.INT64)
    if index.dtype.is_signed:
        position = select(position < 0, position + extent, position)
    return Check((position >= 0) & (position < extent), position, "an index is out of range")


def only_element(x: Buffer, what: str) -> Expr:
    require(x.size, "==", 1, f"{what} must be a single value")
    return x[(0,) * x.rank]

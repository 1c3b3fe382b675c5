"""Decisions on symbolic integers, as arithmetic.

A flag is a `Dim` that is 0 or 1. Flags fold away where the sizes are known, so one shape rule serves
constants, symbols and values that arrive at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tracetune.base.errors import IRError
from tracetune.ir.loop.define import require
from tracetune.ir.symbolic import Dim, maximum, minimum

T = TypeVar("T")

# No tensor is this long, so a larger bound means "to the end".
ENDLESS = 2**48


def clamp(x: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(x, low), high)


def is_negative(x: Dim) -> Dim:
    return clamp(-x, 0, 1)


def equals(x: Dim, y: Dim) -> Dim:
    return 1 - minimum(maximum(x - y, y - x), 1)


def choose(flag: Dim, then: Dim, otherwise: Dim) -> Dim:
    return otherwise + flag * (then - otherwise)


def quotient(x: Dim, divisor: Dim) -> Dim:
    """`x // divisor`, where a constant 0 divides like 1, as a symbol that turns out to be 0 does."""
    return x if divisor == 0 else x // divisor


def from_end(index: Dim, extent: Dim) -> Dim:
    """`index`, counted from the end if it is negative."""
    return index + is_negative(index) * extent


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IRError(f"axis {axis} is out of range for a tensor of {rank} dimensions")
    return axis % rank


def axes_in(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(axis_in(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise IRError(f"the axes {normal} name a dimension twice")
    return normal


def replaced(items: Sequence[T], position: int, *new: T) -> tuple[T, ...]:
    """`items` with the one at `position` exchanged for none, one or several."""
    return (*items[:position], *new, *items[position + 1 :])


def require_shape(actual: Sequence[Dim], expected: Sequence[Dim], what: str) -> None:
    if len(actual) != len(expected):
        raise IRError(f"{what} must have the shape {tuple(expected)}, not {tuple(actual)}")
    for size, wanted in zip(actual, expected, strict=True):
        require(size, "==", wanted, f"{what} has the wrong size")


def require_sizes(shape: Iterable[Dim]) -> None:
    for size in shape:
        require(0, "<=", size, "a size cannot be negative")


def require_rank(shape: Sequence[Dim], least: int, what: str = "the input") -> None:
    if len(shape) < least:
        raise IRError(f"{what} needs at least {least} dimensions but has the shape {tuple(shape)}")

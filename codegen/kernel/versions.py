"""Covering a tile's loop with straight-line code, when its extent shrinks in the last tile."""

from __future__ import annotations

import math
from collections.abc import Callable

from tracetune.codegen.kernel import arithmetic, lanes
from tracetune.codegen.kernel.expressions import Copy
from tracetune.codegen.kernel.frame import Frame
from tracetune.codegen.kernel.memory import Lanes
from tracetune.codegen.llvm.builder import Value, Values
from tracetune.ir import symbolic
from tracetune.ir.symbolic import Axis, Compound, Dim, Symbol

Copies = list[tuple[Copy, Lanes | None]]


def capacity(axis: Axis) -> int:
    return max(int(symbolic.interval(axis.extent)[1]), 0)


def fixed(count: int, vector: Lanes | None, first: Dim = 0) -> Copies:
    """Copies for `count` iterations, from the `first` iteration or the `first` vector on."""
    if vector is None:
        return [(Copy(n, count, first + n), None) for n in range(count)]
    assert vector.axis is not None
    vectors = -(-count // vector.width)
    copies: Copies = []
    for n in range(vectors):
        active = min(vector.width, count - n * vector.width)
        tail = lanes.first_lanes(active, vector.width) if active < vector.width else None
        copies.append(
            (
                Copy(n, vectors, (first + n) * vector.width + vector.axis),
                vector._replace(active=active, tail=tail),
            )
        )
    return copies


def masked(frame: Frame, extent: Value, vector: Lanes, first: Dim) -> Copies:
    """One vector, of which at least the first lane is below `extent`."""
    assert vector.axis is not None
    fn = frame.fn
    left = fn.convert("trunc", fn.binary("sub", extent, frame.dim(first * vector.width)), "i32")
    tail = lanes.below(fn, left, vector.width)
    return [(Copy(0, 1, first * vector.width + vector.axis), vector._replace(tail=tail))]


def cover(
    frame: Frame,
    axis: Axis,
    vector: Lanes | None,
    emit: Callable[[Copies, Values], Values],
    carried: Values = (),
    halving: bool = True,
    exact_tails: int = 2,
) -> Values:
    """Calls `emit` for groups of copies that, at run time, make up the loop exactly once.

    A tail gets its own code if it can have at most `exact_tails` lengths. Otherwise it runs as ever
    smaller tiles, or without `halving` one copy at a time.
    """
    fn, full = frame.fn, capacity(axis)
    if isinstance(axis.extent, int):
        return emit(fixed(full, vector), carried)
    extent = frame.dim(axis.extent)
    tails = _tail_lengths(axis.extent, full)

    def exactly(lengths: list[int]) -> Values:
        if not lengths:
            return carried if len(tails) <= exact_tails else in_pieces()
        here = fn.compare("icmp eq", extent, frame.dim(lengths[0]))
        return fn.branch(here, lambda: emit(fixed(lengths[0], vector), carried), lambda: exactly(lengths[1:]))

    def in_pieces() -> Values:
        unit = vector.width if vector else 1
        length = arithmetic.intrinsic(fn, "smax", extent, frame.dim(0))
        whole, done, values = fn.binary("udiv", length, frame.dim(unit)), frame.dim(0), carried
        size = -(-full // unit)
        while halving and (size := (size + 1) // 2) > 1:
            trips = fn.binary("udiv", fn.binary("sub", whole, done), frame.dim(size))
            values = repeat(done, trips, size, lambda first, n=size: fixed(n * unit, vector, first), values)
            done = fn.binary("add", done, fn.binary("mul", trips, frame.dim(size)))
        units = fn.binary("udiv", fn.binary("add", length, frame.dim(unit - 1)), frame.dim(unit))

        def last(first: Dim) -> Copies:
            return masked(frame, length, vector, first) if vector else fixed(1, None, first)

        return repeat(done, fn.binary("sub", units, done), 1, last, values)

    def repeat(
        start: Value, trips: Value, size: int, copies: Callable[..., Copies], values: Values
    ) -> Values:
        def body(trip: Value, current: Values) -> Values:
            first = Symbol("first", -(-full // (vector.width if vector else 1)))
            frame.values[first] = fn.binary("add", start, fn.binary("mul", trip, frame.dim(size)))
            return emit(copies(first), current)

        return fn.loop(frame.dim(0), trips, body, values)

    return exactly([full, *(tails if len(tails) <= exact_tails else ())])


def _tail_lengths(extent: Dim, full: int) -> list[int]:
    """The values between 0 and `full` that `extent` may take, going by its coefficients."""
    lengths: set[int] = set()
    for bound in extent.operands if isinstance(extent, Compound) and extent.op == "min" else (extent,):
        terms = dict(symbolic.terms_of(bound))
        constant = terms.pop((), 0)
        if terms:
            step, lowest = math.gcd(*terms.values()), max(1, symbolic.interval(bound)[0])
            lengths.update(n for n in range((constant - 1) % step + 1, full, step) if n >= lowest)
    return sorted(lengths)

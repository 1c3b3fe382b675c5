"""The linear maps of Winograd's F(m, 3), from interpolation at 0, at infinity and at pairs of points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from tracetune.ir.loop.expr import Expr

TAPS = 3


@dataclass(frozen=True)
class Transform:
    """Each point stands for itself and its negative, so the two share most of their arithmetic."""

    points: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.points)

    @property
    def inputs(self) -> int:
        return self.outputs + TAPS - 1

    def weight_matrix(self) -> np.ndarray:
        """[inputs, taps]: the filter at each point, with the interpolation's denominators folded in."""
        finite = [0.0, *(sign * point for point in self.points for sign in (1, -1))]
        rows = [p ** np.arange(TAPS) / np.prod([p - q for q in finite if q != p]) for p in finite]
        return np.array([*rows, np.eye(TAPS)[-1]])

    def of_inputs(self, data: Sequence[Expr]) -> list[Expr]:
        squares = [point * point for point in self.points]
        everywhere = polynomial.polyfromroots(squares)
        values = [_weighted(everywhere, data[::2])]
        for point in self.points:
            elsewhere = polynomial.polyfromroots([square for square in squares if square != point * point])
            even, odd = _weighted(elsewhere, data[2::2]), _weighted(elsewhere, data[1::2])
            values += [_weighted((sign * point, 1), (odd, even)) for sign in (1, -1)]
        return [*values, _weighted(everywhere, data[1::2])]

    def of_products(self, products: Sequence[Expr]) -> list[Expr]:
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        values = [_weighted([p**n for p in self.points], by_parity[n % 2]) for n in range(self.outputs)]
        return [values[0] + products[0], *values[1:-1], values[-1] + products[-1]]


# 5/8 and 3/2 keep the entries near 1, which loses fewer digits than the usual 1 and 2.
TRANSFORMS = {"winograd4": Transform((0.625, 1.5)), "winograd2": Transform((1.0,))}


def along_both_axes(
    apply: Callable[[Sequence[Expr]], list[Expr]], square: Sequence[Sequence[Expr]]
) -> list[Expr]:
    """The results in row-major order."""
    rows = [apply(row) for row in square]
    columns = [apply(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _weighted(factors: Sequence[float] | np.ndarray, values: Sequence[Expr]) -> Expr:
    """From the last term down, so that each further one is a single multiply-add."""
    (last, total), *others = reversed(list(zip(map(float, factors), values, strict=False)))
    total = total if last == 1 else total * last
    for factor, value in others:
        total = total + value if factor == 1 else total - value if factor == -1 else value * factor + total
    return total

"""exp, erf and tanh of float32 as plain arithmetic, so that they vectorise on every target.

The coefficients are minimax fits of the relative error. Each function is within 4e-7 of the true
value, relative to it, and gives the right result for NaN and the infinities.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tracetune.base.dtypes import DType
from tracetune.ir.loop.expr import Expr, apply, bitcast, const

_EXP = (1.0, 1.0, 0.49999994, 0.166665211, 0.041668389, 0.00836871006, 0.00138146128)
_ERF = (
    (1.12837911, 0.190407291, 0.0527488366, 0.00376565382, 0.000284883805, 2.05008405e-06),
    (1.0, 0.502076805, 0.114109457, 0.0149692902, 0.00116254494, 3.80917372e-05),
)
_TANH = (
    (1.0, 0.13380371, 0.00349481124, 2.05962751e-05, 1.33368507e-08),
    (1.0, 0.46713686, 0.0258740261, 0.000328436348, 7.76928403e-07),
)
_LN2_HIGH = 0.693359375  # has few enough bits to be multiplied exactly
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000


def _exp(x: Expr) -> Expr:
    # Zero is selected rather than reached by underflow, which is slow and which masked softmax would hit.
    vanishes = x < -104.0
    bounded = apply("select", vanishes, 0.0, apply("min", x, 89.0))
    shifted = bounded * (1 / math.log(2)) + _ROUNDER
    whole = shifted - _ROUNDER
    reduced = whole * (_LN2_HIGH - math.log(2)) + (whole * -_LN2_HIGH + bounded)
    # Two factors, since the exponents of denormal and of overflowing results do not fit in one.
    biased = bitcast(shifted, DType.INT32) + (2 * 127 - _ROUNDER_BITS)
    half = apply("shr", biased, 1)
    first, second = (bitcast(apply("shl", part, 23), DType.FLOAT32) for part in (half, biased - half))
    return apply("select", vanishes, 0.0, _polynomial(reduced, _EXP) * first * second)


def _saturating(fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Callable[[Expr], Expr]:
    """An odd function `x * p(x²) / q(x²)` that is 1 in float32 from `limit` on."""

    def function(x: Expr) -> Expr:
        square = x * x
        ratio = x * _polynomial(square, fit[0]) / _polynomial(square, fit[1])
        signed_one = bitcast(bitcast(x, DType.UINT32) & 0x80000000 | 0x3F800000, DType.FLOAT32)
        return apply(
            "select", square > limit * limit, signed_one, apply("max", apply("min", ratio, 1.0), -1.0)
        )

    return function


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "erf": _saturating(_ERF, 3.92),
    "tanh": _saturating(_TANH, 9.01),
}

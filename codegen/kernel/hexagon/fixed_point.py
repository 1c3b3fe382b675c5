"""Quantising to 8 bits in integer arithmetic, where the kernel says to do it in float32.

It covers `cast(clip(round(sum) + zero))`, in which each term of the sum is an integer times a finite
float. One term is a requantisation, and rounds exactly as float32 does while the integer is below
2 ** 24. Several are a quantised addition, and are summed with 29 bits where float32 has 24.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, NamedTuple

from tracetune.base.dtypes import DType
from tracetune.codegen.kernel import arithmetic, lanes
from tracetune.codegen.kernel.expressions import Analysis, Point
from tracetune.codegen.kernel.hexagon import hvx
from tracetune.codegen.kernel.hexagon.hvx import Unsupported
from tracetune.codegen.llvm.builder import Value, i32
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Apply, Const, Expr, Load, Placeholder, apply, bitcast, const

if TYPE_CHECKING:
    from tracetune.codegen.kernel.hexagon.evaluation import WordEvaluation

F32, I32 = DType.FLOAT32, DType.INT32

_ONE = const(1, F32)
# A product saturates at 512 or more, which no zero point brings back into range.
_FRACTION_BITS, _SATURATED = 19, 512
_WIDEST_TERM = 1 << 17


class _Term(NamedTuple):
    """Without an `integer` it is the same in every lane."""

    integer: Expr | None
    factor: Expr


class Quantization(NamedTuple):
    """`min(max(round(real) + zero, low), high)`, where `zero` is an int32."""

    real: Expr
    zero: Expr
    low: int
    high: int


def quantization_in(node: Expr) -> Quantization | None:
    match node:
        case Apply("cast", (inner,), DType.INT8 | DType.UINT8) if inner.dtype is F32:
            return _within(inner, *map(int, node.dtype.limits))
    return None


def _within(node: Expr, low: int, high: int) -> Quantization | None:
    match node:
        case Apply("min", (inner, Const(bound))) if bound >= low and bound % 1 == 0:
            return _within(inner, low, min(high, int(bound)))
        case Apply("max", (inner, Const(bound))) if bound <= high and bound % 1 == 0:
            return _within(inner, max(low, int(bound)), high)
        case Apply("add", (Apply("round", (real,)), zero)) if _magnitude(zero) <= _SATURATED // 2:
            whole = const(zero.value, I32) if isinstance(zero, Const) else zero.children[0].astype(I32)
            return Quantization(real, whole, low, high)
        case Apply("round", (real,)):
            return Quantization(real, const(0, I32), low, high)
    return None


def quantized(code: WordEvaluation, node: Expr, point: Point) -> Value:
    if (parts := quantization_in(node)) is None:
        raise Unsupported
    return _Quantizer(code, point).quantized(parts)


class _Quantizer:
    def __init__(self, code: WordEvaluation, point: Point) -> None:
        self._code, self._fn, self._point = code, code.fn, point

    def quantized(self, parts: Quantization) -> Value:
        whole = self._op("add", self._rounded(parts.real, _ONE), self._value(parts.zero))
        return self._op("smin", self._op("smax", whole, parts.low), parts.high)

    def _rounded(self, node: Expr, factor: Expr) -> Value:
        """`round(node * factor)`. Bounds, such as those of a ReLU, commute with the rounding."""
        match node:
            case Apply("mul" | "div" as op, (Apply("min" | "max") as inner, scale)) if not self._varies(
                scale
            ):
                return self._rounded(inner, apply(op, factor, scale))
            case Apply("min" | "max" as op, (inner, bound)) if not self._varies(bound):
                value, limit = (
                    self._rounded(inner, factor),
                    self._value(apply("round", bound * factor).astype(I32)),
                )
                other = "min" if op == "max" else "max"
                flipped, usual = (self._op(f"s{name}", value, limit) for name in (other, op))
                return self._fn.select(self._value(factor < 0), flipped, usual)
        terms = [_Term(integer, _times(own, factor)) for integer, own in self._terms(node)]
        (integer, factor), *others = terms
        return self._sum(terms) if others or integer is None else self._product(integer, factor)

    def _terms(self, node: Expr) -> list[_Term]:
        if not self._varies(node):
            return [_Term(None, node)]
        match node:
            case Apply("cast", (integer,)) if integer.dtype.is_integer and integer.dtype is not DType.UINT32:
                return [_Term(integer, _ONE)]
            case Apply("add", (left, right)):
                return self._terms(left) + self._terms(right)
            case Apply("sub", (left, right)):
                return self._terms(left) + [_Term(integer, -own) for integer, own in self._terms(right)]
            case Apply("mul", (inner, scale)) if isinstance(scale, Load) or not self._varies(scale):
                return [_Term(integer, _times(own, scale)) for integer, own in self._terms(inner)]
            case Apply("mul", (scale, inner)) if isinstance(scale, Load) or not self._varies(scale):
                return [_Term(integer, _times(own, scale)) for integer, own in self._terms(inner)]
            case Apply("div", (inner, scale)):
                return [_Term(integer, own / scale) for integer, own in self._terms(inner)]
        raise Unsupported

    def _product(self, integer: Expr, factor: Expr) -> Value:
        op, fn = self._op, self._fn
        if isinstance(factor, Load) and self._varies(factor):
            given: dict[Expr, Value] = {
                (bits := Placeholder("bits", I32)): self._code.bits(factor, self._point)
            }
            parts = _decomposed(bits)
            code = type(self._code)(self._code.frame, Analysis(parts), given)
            mantissa, shift, limit, negated = (code.value(part, Point()) for part in parts)
        else:
            mantissa, shift, limit, negated = map(self._value, _decomposed(bitcast(factor, I32)))
        lifted = op("shl", op("smax", op("smin", self._value(integer), limit), negated), shift)
        low, high = self._wide_product(lifted, mantissa)
        floor = op("ashr", high, _FRACTION_BITS)
        fraction = op("or", op("shl", high, 32 - _FRACTION_BITS), op("lshr", low, _FRACTION_BITS))
        # float32 rounds to a tie whatever lies within half of its last place, and a tie goes to even.
        half_place = op("lshr", 1 << 30, op("sub", hvx.instruction(fn, "vnormamtw", floor), 8))
        threshold = op("xor", half_place, op("sub", 0, op("and", floor, 1)))
        goes_up = fn.compare("icmp sgt", op("xor", fraction, -(1 << 31)), threshold)
        return fn.select(goes_up, op("add", floor, 1), floor)

    def _sum(self, terms: list[_Term]) -> Value:
        op = self._op
        sizes = [_magnitude(integer) if integer else 0 for integer, _ in terms]
        if max(sizes) >= _WIDEST_TERM:
            raise Unsupported
        widths = [int(size).bit_length() for size in sizes]
        bounds = (apply("abs", factor) * 2.0**width for (_, factor), width in zip(terms, widths, strict=True))
        exponent = apply("shr", bitcast(functools.reduce(operator.add, bounds), I32), 23) - 127
        places = apply("max", apply("min", 29 - exponent, 29), 1)
        unit = bitcast(apply("shl", places + 127, 23), F32)
        total = i32(0)
        for (integer, factor), width in zip(terms, widths, strict=True):
            value = self._value((factor * unit * 2.0 ** (width + bool(integer))).astype(I32))
            if integer:
                value = self._wide_product(op("shl", self._value(integer), 31 - width), value)[1]
            total = op("add", total, value)
        count, almost_half = self._value(places), self._value(apply("shl", 1, places - 1) - 1)
        is_odd = op("and", op("ashr", total, count), 1)
        return op("ashr", op("add", op("add", total, almost_half), is_odd), count)

    def _wide_product(self, left: Value, right: Value) -> list[Value]:
        operands = [hvx.words(self._fn, value) for value in (left, right)]
        even = hvx.instruction(self._fn, "vmpyewuh.64", *operands, result=hvx.PAIR)
        return hvx.halves(self._fn, "vmpyowh.64.acc", even, *operands)

    def _varies(self, node: Expr) -> bool:
        return self._code.varies(node, self._point)

    def _value(self, node: Expr) -> Value:
        """Of any expression, ours included. What depends on single numbers alone is computed only once."""
        code = self._code
        code.analysis.include([node])
        if all(part.buffer in code.frame.inputs and part.buffer.size == 1 if isinstance(part, Load)
               else isinstance(part, (Apply, Const)) for part in expr.walk(node)):  # fmt: skip
            return code.once(node)
        return code.value(node, self._point)

    def _op(self, name: str, left: Value | int, right: Value | int) -> Value:
        operands = [i32(x) if isinstance(x, int) else x for x in (left, right)]
        first, second = (lanes.splat(self._fn, operand, hvx.WORD_LANES) for operand in operands)
        if name in ("smin", "smax"):
            return arithmetic.intrinsic(self._fn, name, first, second)
        return self._fn.binary(name, first, second)


def _times(left: Expr, right: Expr) -> Expr:
    return right if left is _ONE else left if right is _ONE else left * right


def _decomposed(bits: Expr) -> list[Expr]:
    """A float as `mantissa * 2 ** (shift - 32 - _FRACTION_BITS)`, and the bounds of what can be shifted."""
    power = (apply("shr", bits, 23) & 255) - (157 - 32 - _FRACTION_BITS)
    size = apply("shr", apply("shl", bits & 0x7FFFFF, 7) | 1 << 30, apply("max", -power, 0))
    shift = apply("min", apply("max", power, 0), 30)
    limit = apply("shr", 2**31 - 1, shift)
    return [apply("select", bits < 0, -size, size), shift, limit, -limit]


def _magnitude(node: Expr) -> float:
    """A bound on a whole number, from the types that it was made of."""
    low, high = node.dtype.limits
    bound = max(-low, high)
    match node:
        case Const(value) if value % 1 == 0:
            return abs(value)
        case Apply("cast", (inner,)) if inner.dtype.is_integer and inner.dtype.bits < node.dtype.bits:
            return _magnitude(inner) if low < 0 or not inner.dtype.is_signed else bound
        case Apply("add" | "sub", (left, right)) if node.dtype.is_signed:
            return min(bound, _magnitude(left) + _magnitude(right))
    return bound

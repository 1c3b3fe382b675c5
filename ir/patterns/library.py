"""The built-in composites, as single operators and in the forms that exporters take them apart into."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.base.errors import UsageError
from tracetune.ir.graph.described import dtype_of, shape_of
from tracetune.ir.graph.nodes import Constant, Value
from tracetune.ir.graph.types import TensorType
from tracetune.ir.ops.creation import size_tensor
from tracetune.ir.ops.elementwise import divide, multiply
from tracetune.ir.ops.manipulation import reshape, transpose
from tracetune.ir.patterns.language import Pattern, anything, call
from tracetune.ir.patterns.matching import Composite, Match
from tracetune.ir.symbolic import Dim

Arguments = Sequence[Value | None]


def _tensor(name: str, test: Callable[[tuple[Dim, ...]], object] = lambda shape: True) -> Pattern:
    """A tensor of known dtype and shape, if that shape passes `test`."""

    def fits(value: Value) -> object:
        type = value.type
        return isinstance(type, TensorType) and type.dtype and type.shape is not None and test(type.shape)

    return anything(name).where(fits)


def _single(name: str) -> Pattern:
    return _tensor(name, lambda shape: all(size == 1 for size in shape))


def _reshaped(value: Value, *shape: Dim) -> Value:
    return value if shape_of(value) == shape else reshape(value, shape=shape)


def _transposed(value: Value) -> Value:
    rank = len(shape_of(value))
    return transpose(value, perm=(*range(rank - 2), rank - 1, rank - 2))


def _scalar(number: float, dtype: DType) -> Value:
    return Constant(np.array(number, dtype.numpy))


def _any_of(patterns: Iterable[Pattern]) -> Pattern:
    return functools.reduce(operator.or_, patterns)


def _keeps_shape(match: Match, name: str) -> bool:
    """Whether nothing that is broadcast makes the result larger than the part `name`."""
    return match.result.type == match[name].type


def _conv_bias(space: int) -> Composite:
    def has_rank(shape: tuple[Dim, ...]) -> bool:
        return len(shape) == space + 2

    def is_per_filter(match: Match) -> bool:
        own = (shape_of(match["weight"])[0], *[1] * space)
        return _keeps_shape(match, "conv") and shape_of(match["bias"]) in (own, (1, *own))

    def arguments(match: Match) -> Arguments:
        attrs, filters = match.call("conv").attrs, shape_of(match["weight"])[0]
        defaults = {"strides": (1,) * space, "pads": (0,) * 2 * space, "dilations": (1,) * space}
        geometry = [tuple(attrs.get(name) or default) for name, default in defaults.items()]
        return [
            *(match["x"], match["weight"], _reshaped(match["bias"], filters)),
            *(size_tensor(values=sizes, shape=(len(sizes),)) for sizes in geometry),
            _scalar(attrs.get("groups", 1), DType.INT64),
        ]

    conv = call("conv", _tensor("x", has_rank), _tensor("weight", has_rank)).named("conv")
    parameters = ("x", "weight", "bias", "strides", "pads", "dilations", "groups")
    return Composite(f"conv{space}d_bias", conv + _tensor("bias"), is_per_filter, arguments, parameters)


def _linear(with_bias: bool) -> Composite:
    """Without a bias, the matrix must be constant, or be transposed first as frameworks store it."""

    def is_matrix(shape: tuple[Dim, ...]) -> bool:
        return len(shape) == 2

    def is_per_column(match: Match) -> bool:
        bias, columns = shape_of(match["bias"]), shape_of(match["product"])[-1]
        return _keeps_shape(match, "product") and bias == (*[1] * (len(bias) - 1), columns)

    def arguments(match: Match) -> Arguments:
        weight = _transposed(match["rows"]) if "rows" in match else match["weight"]
        bias = [_reshaped(match["bias"], shape_of(weight)[1])] if with_bias else []
        return [match["x"], weight, *bias]

    stored = call("transpose", _tensor("rows", is_matrix), perm=lambda perm: perm in (None, (1, 0)))
    weight = stored | _tensor("weight", is_matrix).where(
        lambda value: with_bias or isinstance(value, Constant)
    )
    product = (_tensor("x") @ weight).named("product")
    if with_bias:
        return Composite(
            "linear_bias", product + _tensor("bias"), is_per_column, arguments, ("x", "weight", "bias")
        )
    return Composite("linear", product, None, arguments, ("x", "weight"))


def _gelu(approximate: bool) -> Composite:
    x = _tensor("x")
    if approximate:
        cube = call("power_by", x, exponent=3) | call("power", x, 3) | x * x * x
        root = math.sqrt(2 / math.pi)
        inner = (x + cube * 0.044715) * root | x * root * (x * 0.044715 * x + 1)
        gate = call("tanh", inner) + 1
        whole = call("gelu", x, approximate="tanh")
    else:
        gate = call("erf", x / math.sqrt(2) | x * math.sqrt(0.5)) + 1
        whole = call("gelu", x, approximate=lambda kind: kind in (None, "none"))
    forms = [whole, x * gate * 0.5, x * 0.5 * gate, x * (gate * 0.5), x * gate / 2]
    return Composite("gelu_tanh" if approximate else "gelu", _any_of(forms), lambda m: _keeps_shape(m, "x"))


def _layer_norm() -> Composite:
    def mean(of: Pattern, name: str) -> Pattern:
        return call("reduce_mean", of, keepdims=True).named(name)

    def first_axis(match: Match) -> int | None:
        rank = len(shape_of(match["x"]))
        if "whole" in match:
            return int(match.call("whole").attrs.get("axis", -1) % rank)
        axes = (
            {axis % rank for axis in match.call(name).attrs.get("axes") or ()}
            for name in ("mean", "variance")
        )
        of_mean, of_variance = axes
        start = rank - len(of_mean)
        return start if of_mean and of_mean == of_variance == set(range(start, rank)) else None

    def check(match: Match) -> bool:
        start = first_axis(match)
        affine = (shape_of(match[name]) for name in ("scale", "bias") if name in match)
        fitting = start is not None and all(shape == shape_of(match["x"])[start:] for shape in affine)
        return fitting and _keeps_shape(match, "x")

    def arguments(match: Match) -> Arguments:
        if "whole" in match:
            epsilon = _scalar(match.call("whole").attrs.get("epsilon", 1e-5), DType.FLOAT32)
        else:
            epsilon = _reshaped(match["epsilon"])
        return [match["x"], match["scale"], match.parts.get("bias"), epsilon]

    x, scale, bias = _tensor("x"), _tensor("scale"), _tensor("bias")
    average = mean(x, "mean")
    # Two pattern objects, so that the difference may be computed once or twice.
    centred, again = x - average, x - average
    square = call("power_by", again, exponent=2) | call("power", again, 2) | again * again
    deviation = call("sqrt", mean(square, "variance") + _single("epsilon"))
    scaled = (centred / deviation | centred * call("reciprocal", deviation)) * scale
    whole = (call("layer_norm", x, scale, bias) | call("layer_norm", x, scale)).named("whole")
    return Composite(
        "layer_norm", whole | scaled + bias | scaled, check, arguments, ("x", "scale", "bias", "epsilon")
    )


def _attention() -> Composite:
    """The scale may be a factor or a divisor, of the scores, the query, the key, or several of them."""
    places = ("scores", "query", "key")

    def scaled(pattern: Pattern, place: str) -> Pattern:
        return pattern * _single(f"{place}_factor") | pattern / _single(f"{place}_divisor") | pattern

    def is_batch(shape: tuple[Dim, ...]) -> bool:
        return len(shape) >= 2

    def check(match: Match) -> bool:
        rank = len(shape_of(match["product"]))
        last_axis = match.call("weights").attrs.get("axis", -1) in (-1, rank - 1)
        return last_axis and match["weights"].type == match["product"].type

    def arguments(match: Match) -> Arguments:
        scale = _scalar(1, dtype_of(match["query"]))
        for place in places:
            for kind, apply in (("factor", multiply), ("divisor", divide)):
                if f"{place}_{kind}" in match:
                    scale = apply(scale, _reshaped(match[f"{place}_{kind}"]))
        key = _transposed(match["key_transposed"])
        return [match["query"], key, match["value"], match.parts.get("mask"), scale]

    query, key = (
        scaled(_tensor("query", is_batch), "query"),
        scaled(_tensor("key_transposed", is_batch), "key"),
    )
    scores = scaled((query @ key).named("product"), "scores")
    weights = call("softmax", scores + _tensor("mask") | scores).named("weights")
    parameters = ("query", "key", "value", "mask", "scale")
    return Composite("attention", weights @ _tensor("value", is_batch), check, arguments, parameters)


def _embedding() -> Composite:
    table = _tensor("table", lambda shape: len(shape) == 2)
    lookup = call("gather", table, _tensor("indices", len), axis=lambda axis: axis in (None, 0, -2))
    return Composite("embedding", lookup, lambda match: dtype_of(match["table"]).is_float)


# Larger ones come first, since each takes what it matches away from the rest.
COMPOSITES = {
    composite.name: composite
    for composite in [
        _attention(),
        _layer_norm(),
        _gelu(approximate=False),
        _gelu(approximate=True),
        _conv_bias(1),
        _conv_bias(2),
        _linear(with_bias=True),
        _linear(with_bias=False),
        Composite("matmul", _tensor("a") @ _tensor("b")),
        _embedding(),
    ]
}


def as_composite(which: str | Composite) -> Composite:
    if not isinstance(which, Composite) and which not in COMPOSITES:
        raise UsageError(
            f"there is no composite called {which}; the built-in ones are {', '.join(COMPOSITES)}"
        )
    return which if isinstance(which, Composite) else COMPOSITES[which]

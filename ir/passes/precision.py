"""Running the matrix products and convolutions of a float32 model in a lower precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.base.errors import UsageError
from tracetune.ir import symbolic
from tracetune.ir.graph import infer
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import Constant, Module, OpCall, Value, Var
from tracetune.ir.graph.operands import all_bindings
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import TensorType
from tracetune.ir.loop.define import unique_name
from tracetune.ir.ops import elementwise, quantization, zero_points
from tracetune.ir.ops.contraction import matmul
from tracetune.ir.ops.convolution import conv
from tracetune.ir.ops.dynamic_quantization import dynamic_parameters, quantize_rows
from tracetune.ir.ops.indexing import gather
from tracetune.ir.ops.manipulation import reshape
from tracetune.ir.ops.reduction import reduce_max
from tracetune.ir.ops.widening import conv_widening, matmul_widening
from tracetune.ir.ops.zero_points import dtype_of, is_described, shape_of
from tracetune.ir.passes.kinds import is_optimizable, module_pass
from tracetune.ir.symbolic import Dim

FLOAT32 = "float32"
# A longer sum of products of uint8 and int8 could overflow 32 bits.
_MOST_INT8_TERMS = 2**31 // (255 * 127)


@dataclass(frozen=True)
class Layer:
    """A product whose right operand serves every row or pixel of the left one."""

    var: Var
    call: OpCall
    terms: int

    @property
    def multiplications(self) -> Dim:
        return symbolic.product(shape_of(self.call)) * self.terms


def find_layers(module: Module) -> list[Layer]:
    """Attention's batched products and depthwise convolutions reuse too little to repay a conversion."""
    functions = filter(is_optimizable, module.functions.values())
    layers = []
    for binding in (binding for function in functions for binding in all_bindings(function)):
        call = binding.value
        if not (isinstance(call, OpCall) and call.op in (matmul, conv) and all(map(is_described, call.args))):
            continue
        left, right = map(shape_of, call.args)
        if call.op is matmul:
            terms, fits = right[0], len(left) >= 2 and len(right) == 2
        else:
            terms, fits = symbolic.product(right[1:]), right[1] != 1 or call.attrs.get("groups", 1) == 1
        if fits and dtype_of(call) is DType.FLOAT32 and isinstance(terms, int) and terms <= _MOST_INT8_TERMS:
            layers.append(Layer(binding.var, call, terms))
    return layers


@module_pass(name="lower_precision")
class LowerPrecision:
    """Takes one precision for all of `find_layers`, or a sequence with one for each."""

    def __init__(self, precisions: str | Sequence[str]) -> None:
        for precision in [precisions] if isinstance(precisions, str) else precisions:
            if precision != FLOAT32 and precision not in FORMS:
                raise UsageError(f"the precision must be {FLOAT32}, {' or '.join(FORMS)}, not {precision!r}")
        self._precisions = precisions

    def __call__(self, module: Module) -> Module:
        layers, given = find_layers(module), self._precisions
        chosen = [given] * len(layers) if isinstance(given, str) else given
        if len(chosen) != len(layers):
            raise UsageError(f"{len(chosen)} precisions were given for {len(layers)} layers")
        forms = {
            layer.var: FORMS[name] for layer, name in zip(layers, chosen, strict=True) if name != FLOAT32
        }
        return _Rewriter(forms).module(module)


def with_switches(module: Module, precisions: Sequence[str]) -> Module:
    """A module whose extra last input picks each layer's precision, so one build can try any mixture.

    It holds for each layer 0 for float32, or 1 more than a position in `precisions`. Layers outside
    `main` stay in float32.
    """
    layers, main = find_layers(module), module.main
    name = unique_name("precisions", {param.name for param in main.params})
    switches = Var(name, TensorType((len(layers),), DType.INT64))

    def switched(position: int) -> Form:
        def form(builder: Builder, call: OpCall) -> Value:
            result: Value = call
            for number, precision in enumerate(precisions, 1):
                own = gather(switches, Constant(np.array(position)), axis=0)
                is_chosen = elementwise.equal(own, Constant(np.array(number)))
                result = elementwise.where(is_chosen, FORMS[precision](builder, call), result)
            return result

        return form

    rewriter = _Rewriter({layer.var: switched(position) for position, layer in enumerate(layers)})
    main = rewriter.function(replace(main, params=(*main.params, switches)))
    return replace(module, functions={**module.functions, "main": main})


def _in_bfloat16(builder: Builder, call: OpCall) -> Value:
    operands = (elementwise.cast(x, dtype=DType.BFLOAT16) for x in call.args)
    return (matmul_widening if call.op is matmul else conv_widening)(*operands, **call.attrs)


def _in_int8(builder: Builder, call: OpCall) -> Value:
    """Weights have a scale for each output channel. Activations have one for each row, or for all pixels."""
    x, weight = call.args
    if call.op is matmul:
        rows = builder.emit(quantize_rows(x), "rows")
        values, scale, zero = (infer.item(rows, n) for n in range(3))
        integers, weight_scale = _quantized_weight(weight, 1)
        total = zero_points.matmul(values, integers, zero, None)
    else:
        parameters = builder.emit(dynamic_parameters(x), "range")
        scale, zero = (infer.item(parameters, n) for n in range(2))
        integers, weight_scale = _quantized_weight(weight, 0)
        filters, _, *window = shape_of(weight)
        weight_scale = reshape(weight_scale, shape=(filters, *[1] * len(window)))
        total = zero_points.conv(quantization.quantize(x, scale, zero), integers, zero, None, **call.attrs)
    real = elementwise.cast(total, dtype=DType.FLOAT32)
    return elementwise.multiply(elementwise.multiply(real, scale), weight_scale)


def _quantized_weight(weight: Value, axis: int) -> tuple[Value, Value]:
    others = tuple(n for n in range(len(shape_of(weight))) if n != axis)
    largest = reduce_max(elementwise.absolute(weight), axes=others)
    step = elementwise.divide(largest, Constant(np.array(127, np.float32)))
    scale = elementwise.maximum(step, Constant(np.array(np.finfo(np.float32).smallest_normal)))
    return quantization.quantize(weight, scale, Constant(np.zeros((), np.int8)), axis=axis), scale


Form = Callable[[Builder, OpCall], Value]
FORMS: Mapping[str, Form] = {"bf16": _in_bfloat16, "int8": _in_int8}


class _Rewriter(Mutator):
    def __init__(self, forms: Mapping[Var, Form]) -> None:
        super().__init__()
        self._forms = forms

    def rewrite(self, value: Value, var: Var) -> Value:
        return (
            self._forms[var](self.builder, value)
            if var in self._forms and isinstance(value, OpCall)
            else value
        )

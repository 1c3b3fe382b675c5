"""Which values depend on weights alone."""

from __future__ import annotations

from tracetune.base.errors import IRError
from tracetune.ir.graph import relations
from tracetune.ir.graph.nodes import (
    Constant,
    Function,
    KernelCall,
    OpCall,
    ShapeOf,
    Tuple,
    TupleItem,
    Value,
    Var,
    View,
)
from tracetune.ir.graph.operands import used_symbols, walk
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.ops.markers import stops_lifting


def weight_parameters(function: Function) -> list[Var]:
    """The parameters that the attribute `weights` names."""
    names = set(function.attrs.get("weights", ()))
    if unknown := names.difference(param.name for param in function.params):
        raise IRError(f"the attribute weights names no parameter: {', '.join(sorted(unknown))}")
    weights = [param for param in function.params if param.name in names]
    bound = relations.bare_symbols(*(weight.type for weight in weights))
    for weight in weights:
        if unbound := [symbol.name for symbol in relations.symbols_in(weight.type) if symbol not in bound]:
            raise IRError(
                f"the weight {weight.name} is {weight.type}, but only the other inputs tell {unbound[0]}, "
                "and weights are prepared without them; give that size a symbol of its own, or a number"
            )
    return weights


def weight_variables(function: Function) -> set[Var]:
    """The weight parameters, and what the function's own body computes from them and their sizes alone."""
    weights = set(weight_parameters(function))
    symbols = set(relations.bare_symbols(*(param.type for param in weights)))
    for binding in function.body.bindings if weights else ():
        value = binding.value
        is_plain = isinstance(value, (OpCall, KernelCall, View, Tuple, TupleItem, ShapeOf, Var))
        if not is_plain or stops_lifting(value):
            continue
        inputs = [x for x in walk(value) if isinstance(x, (Var, Constant))]
        is_fixed = all(isinstance(x, Constant) or x in weights for x in inputs)
        if inputs and is_fixed and symbols.issuperset(used_symbols(value)):
            weights.add(binding.var)
    return weights


class WeightMutator(Mutator):
    """A mutator that knows the weights of the functions that it is in."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: set[Var] = set()

    def function(self, function: Function) -> Function:
        self._weights |= weight_variables(function)
        return super().function(function)

    def is_weight(self, value: Value) -> bool:
        return isinstance(value, Constant) or value in self._weights

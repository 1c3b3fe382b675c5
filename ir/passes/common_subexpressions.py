"""Computing equal pure values once."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable

from tracetune.ir.graph.nodes import (
    Binding,
    Body,
    Call,
    Constant,
    ExternCall,
    Function,
    GlobalRef,
    KernelCall,
    Module,
    OpCall,
    Scalar,
    Shape,
    ShapeOf,
    Tuple,
    TupleItem,
    Value,
    Var,
    View,
)
from tracetune.ir.graph.operands import is_atom, is_pure, operands
from tracetune.ir.graph.operator import Attributes, exact_key
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import Type
from tracetune.ir.passes.kinds import function_pass

# Larger constants are equal only to themselves: hashing every weight would cost more than it finds.
_COMPARED_BYTES = 1024


class _Sharer(Mutator):
    def __init__(self) -> None:
        super().__init__()
        self._known: ChainMap[Hashable, Value] = ChainMap()

    def function(self, function: Function) -> Function:
        # Reusing values from outside would make a closure capture them.
        outer, self._known = self._known, ChainMap()
        result = super().function(function)
        self._known = outer
        return result

    def body(self, body: Body, params: Iterable[Var] = ()) -> tuple[Body, Type]:
        self._known = self._known.new_child()
        result = super().body(body, params)
        self._known = self._known.parents
        return result

    def binding(self, binding: Binding) -> None:
        value = self.value(binding.value)
        key = _key(value)
        if is_atom(value):
            self.replaced[binding.var] = value
        elif key is not None and key in self._known:
            self.replaced[binding.var] = self._known[key]
        else:
            self.rebind(binding, value)
            if key is not None:
                self._known[key] = self.value(binding.var)


def _key(value: Value) -> Hashable | None:
    """Equal for values that must be equal, and None for those that are never shared."""
    own: Hashable
    match value:
        case Var():
            return value
        case Constant(data):
            return (value.type, data.tobytes()) if data.nbytes <= _COMPARED_BYTES else value
        case Scalar(number, dtype):
            return exact_key(number), dtype
        case OpCall():
            own = value.op, Attributes(value.attrs)
        case KernelCall():
            own = value.kernel, value.sizes
        case TupleItem():
            own = value.index
        case ShapeOf():
            own = value.contents
        case GlobalRef(name) | ExternCall(name) if is_pure(value):
            own = name
        case Shape() | Tuple() | View() | Call() if is_pure(value):
            own = None
        case _:
            return None
    return type(value).__name__, own, value.type, tuple(map(_key, operands(value)))


@function_pass(level=1)
def share_common_subexpressions(function: Function, module: Module) -> Function:
    """Also puts atoms where the variables bound to them were used, which opens known tuples."""
    return _Sharer().function(function)

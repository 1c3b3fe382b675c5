"""Turning operators into calls of kernels."""

from __future__ import annotations

from dataclasses import replace

from tracetune.base.errors import IRError
from tracetune.ir.graph.nodes import Module, OpCall, Value, Var
from tracetune.ir.graph.operands import is_atom, with_operands
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import TensorType
from tracetune.ir.passes.kinds import module_pass
from tracetune.ir.symbolic import Symbol


class _Legalizer(Mutator):
    def rewrite(self, value: Value, var: Var) -> Value:
        if not isinstance(value, OpCall):
            return value
        try:
            call = with_operands(value, [self._with_sizes(arg) for arg in value.args])
            assert isinstance(call, OpCall)
            scratch = self.builder.nested()
            result = scratch.normalize(call.op.legalize(scratch, call))
        except IRError as error:
            raise IRError(f"{var.name} = {value.op.name}(...): {error}") from None
        # What the operator emitted may hold operators in turn.
        for binding in scratch.finish(var).bindings:
            self.binding(binding)
        result = self.value(result)
        return result if is_atom(result) else self.rewrite(result, var)

    def _with_sizes(self, arg: Value) -> Value:
        """A kernel needs a name for every size."""
        type = arg.type
        if not (isinstance(type, TensorType) and type.shape is None and type.rank is not None):
            return arg
        name = arg.name if isinstance(arg, Var) else "v"
        sized = replace(type, shape=tuple(Symbol(f"{name}_{n}") for n in range(type.rank)))
        return self.builder.match_cast(arg, sized, name)


@module_pass
def legalize(module: Module) -> Module:
    """Applies to every function, since none could run otherwise."""
    return _Legalizer().module(module)

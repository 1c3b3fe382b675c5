"""Lambda lifting: every nested function becomes a global one."""

from __future__ import annotations

from dataclasses import replace

from tracetune.ir.graph.nodes import (
    Binding,
    Block,
    Call,
    Closure,
    Function,
    GlobalRef,
    Module,
    Value,
    Var,
)
from tracetune.ir.graph.operands import all_bindings, free_variables, size_carriers, used_symbols
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import FunctionType
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.kinds import is_optimizable, module_pass


@module_pass
def lift_lambdas(module: Module) -> Module:
    """What a closure captured becomes further parameters: variables, then one shape for its symbols."""
    names = UniqueNames(module.functions)
    functions: dict[str, Function] = {}
    pending = list(module.functions.items())
    for name, function in pending:
        has_closures = any(isinstance(b.value, Function) for b in all_bindings(function))
        lifter = _Lifter(name, names)
        functions[name] = (
            lifter.function(function) if has_closures or name not in module.functions else function
        )
        inherited = {} if is_optimizable(function) else {"no_optimize": True}
        pending += [(key, replace(f, attrs={**f.attrs, **inherited})) for key, f in lifter.lifted.items()]
    return replace(module, functions=functions)


class _Lifter(Mutator):
    """Lifts the outermost closures of one function. Theirs are lifted when their own turn comes."""

    def __init__(self, owner: str, names: UniqueNames) -> None:
        super().__init__()
        self._owner = owner
        self._names = names
        self.lifted: dict[str, Function] = {}

    def binding(self, binding: Binding) -> None:
        function, var = binding.value, binding.var
        if not isinstance(function, Function):
            super().binding(binding)
            return
        assert isinstance(function.type, FunctionType)
        captured = [free for free in free_variables(function) if free is not var]
        symbols = [symbol for symbol in used_symbols(function) if self.builder.binds(symbol)]
        carriers = size_carriers(symbols)
        extra = [Var(x.name, x.type) for x in captured] + [Var("sizes", x.type) for x in carriers]
        params = (*function.params, *extra)
        name = self._names.fresh(f"{self._owner}_{var.name}")
        reference = GlobalRef(
            name, FunctionType(tuple(x.type for x in params), function.result_type, function.pure)
        )

        # A recursive closure is made anew at the start of its own body.
        renamer = Mutator()
        renamer.replaced = dict(zip(captured, extra, strict=False))
        blocks = function.body.blocks
        if var in free_variables(function):
            renamer.replaced[var] = own = Var(var.name, var.type)
            blocks = (Block((Binding(own, Closure(reference, tuple(extra), function.type)),)), *blocks)
        self.lifted[name] = renamer.function(
            replace(function, params=params, body=replace(function.body, blocks=blocks))
        )
        values = (*(self.value(free) for free in captured), *carriers)
        self.builder.bind(var, Closure(reference, values, function.type))

    def rewrite(self, value: Value, var: Var) -> Value:
        if isinstance(value, Call) and isinstance(closure := self.builder.lookup(value.callee), Closure):
            return Call(closure.function, (*value.args, *closure.captured), value.type)
        return value

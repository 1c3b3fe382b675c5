"""The visitor and the mutator. Both loop over bindings, so a body may be of any length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tracetune.ir import symbolic
from tracetune.ir.graph import relations
from tracetune.ir.graph.builder import Builder
from tracetune.ir.graph.nodes import (
    Binding,
    Block,
    Body,
    Function,
    GlobalRef,
    If,
    KernelCall,
    Module,
    OpCall,
    Scalar,
    Shape,
    Value,
    Var,
)
from tracetune.ir.graph.operands import bodies, is_atom, operands, used_variables, walk, with_operands
from tracetune.ir.graph.types import FunctionType, Type
from tracetune.ir.symbolic import Dim, Symbol, SymInt


def kernel_calls(module: Module) -> Iterator[KernelCall]:
    """Every call of a kernel, in program order, those in branches and closures included."""
    values = (value for function in module.functions.values() for value in walk(function))
    return (value for value in values if isinstance(value, KernelCall))


class Visitor:
    """Visits a program in order. Override a method, and call the inherited one to go deeper."""

    def module(self, module: Module) -> None:
        for function in module.functions.values():
            self.value(function)

    def body(self, body: Body) -> None:
        for block in body.blocks:
            self.block(block)
        self.value(body.result)

    def block(self, block: Block) -> None:
        for binding in block.bindings:
            self.binding(binding)

    def binding(self, binding: Binding) -> None:
        self.value(binding.value)
        self.define(binding.var)

    def value(self, value: Value) -> None:
        for operand in operands(value):
            self.value(operand)
        for param in value.params if isinstance(value, Function) else ():
            self.define(param)
        for body in bodies(value):
            self.body(body)

    def define(self, var: Var) -> None:
        """Called where a parameter or a bound variable comes into being."""


class Mutator:
    """Rebuilds a program, and infers descriptions again wherever operands have changed.

    Most passes override `rewrite` alone. A variable keeps its identity while its description stays
    the same. `replaced` and `sizes` say what stands for old variables and symbols from here on.
    """

    def __init__(self) -> None:
        self.builder = Builder()
        self.replaced: dict[Var, Value] = {}
        self.sizes: dict[Symbol, Dim] = {}
        self.block_outputs: frozenset[Var] = frozenset()
        self._pinned: frozenset[Var] = frozenset()

    def rewrite(self, value: Value, var: Var) -> Value:
        """What to bind in place of `value`, whose operands are already new. `var` is its old variable.

        The result may be nested, and may use what this method emits with `self.builder`.
        """
        return value

    def module(self, module: Module) -> Module:
        return with_functions(module, {name: self.function(f) for name, f in module.functions.items()})

    def function(self, function: Function) -> Function:
        params = tuple(self._retyped(param, self.type(param.type)) for param in function.params)
        body, type = self.body(function.body, params)
        declared = self.type(function.result_type)
        changed = body.result.type != function.body.result.type
        result_type = type if changed and relations.conflicts(declared, type) else declared
        return replace(function, params=params, body=body, result_type=result_type)

    def body(self, body: Body, params: Iterable[Var] = ()) -> tuple[Body, Type]:
        """The new body, and the description of its result as seen from outside."""
        outer = self.builder, self.block_outputs, dict(self.sizes)
        self.builder = inner = self.builder.nested(params)
        for block in body.blocks:
            self.block(block)
        new = inner.finish(self.value(body.result))
        self.builder, self.block_outputs, self.sizes = outer
        return new, inner.visible_type(new.result)

    def block(self, block: Block) -> None:
        self.block_outputs = frozenset(block.outputs)
        with self.builder.block(block.dataflow, block.name):
            for binding in block.bindings:
                self.binding(binding)
            for var in block.outputs:
                self.builder.output(*used_variables(self.value(var)))

    def mutate_block(self, block: Block) -> Block:
        """One block on its own, as a block pass needs it."""
        self.builder = Builder()
        self._pinned = frozenset(block.outputs)
        self.block(block)
        return next(iter(self.builder.finish(Shape(())).blocks), replace(block, bindings=(), outputs=()))

    def binding(self, binding: Binding) -> None:
        var = binding.var
        if isinstance(binding.value, Function):
            self._retyped(var, self.type(var.type))  # A closure may call itself.
        mapped = self.value(binding.value)
        value = self.rewrite(mapped, var)
        was_alias = value is mapped and is_atom(binding.value)
        if is_atom(value) and not was_alias and var not in self._pinned:
            self.replaced[var] = value
        else:
            self.rebind(binding, value)

    def rebind(self, binding: Binding, value: Value) -> None:
        """Emits `value` in the place of an old binding."""
        var = binding.var
        if isinstance(binding.value, Function) and isinstance(own := self.replaced.get(var, var), Var):
            self.builder.bind(own, value)
        else:
            type = self.type(var.type) if value.type == binding.value.type else value.type
            self.builder.bind(self._retyped(var, type), value)

    def value(self, value: Value) -> Value:
        """`value` with what has been replaced put in."""
        match value:
            case Var():
                return self.replaced.get(value, value)
            case Function():
                return self.function(value)
            case If():
                (then, first), (otherwise, second) = self.body(value.then), self.body(value.otherwise)
                return If(self.value(value.condition), then, otherwise, relations.join(first, second))
        if self.sizes:
            value = self._resized(value)
        return with_operands(value, [self.value(operand) for operand in operands(value)])

    def type(self, type: Type) -> Type:
        return relations.substitute_type(type, self.sizes)

    def _retyped(self, var: Var, type: Type) -> Var:
        if type == var.type:
            self.replaced.pop(var, None)
            return var
        self.replaced[var] = new = Var(var.name, type)
        return new

    def _resized(self, value: Any) -> Value:
        def resize(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(resize, part))
            return symbolic.substitute(part, self.sizes) if isinstance(part, SymInt) else part

        match value:
            case Shape(dims):
                return Shape(resize(dims))
            case Scalar(number, dtype):
                return Scalar(resize(number), dtype)
            case GlobalRef():
                return value
            case OpCall():
                value = replace(value, attrs={name: resize(part) for name, part in value.attrs.items()})
            case KernelCall():
                value = replace(value, sizes=resize(value.sizes))
        return replace(value, type=self.type(value.type)) if "type" in value.__dataclass_fields__ else value


def with_functions(module: Module, functions: Mapping[str, Function]) -> Module:
    """`module` with new versions of its functions. If a description changed, callers are inferred again."""
    old = module.functions
    # A change reaches one more caller in each round.
    for _ in functions:
        changed = {name: f.type for name, f in functions.items() if f.type != old[name].type}
        if not changed:
            break
        old, functions = functions, {name: _Relinker(changed).function(f) for name, f in functions.items()}
    return replace(module, functions=functions)


class _Relinker(Mutator):
    def __init__(self, types: Mapping[str, Type]) -> None:
        super().__init__()
        self._types = types

    def value(self, value: Value) -> Value:
        if isinstance(value, GlobalRef) and isinstance(type := self._types.get(value.name), FunctionType):
            return GlobalRef(value.name, type)
        return super().value(value)

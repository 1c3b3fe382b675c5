"""The parts of a value, and walks over them. Only nesting recurses here, never the length of a body."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tracetune.ir import symbolic
from tracetune.ir.graph import infer, relations
from tracetune.ir.graph.nodes import (
    Binding,
    Body,
    Call,
    Closure,
    Constant,
    ExternCall,
    Function,
    GlobalRef,
    If,
    KernelCall,
    MatchCast,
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
from tracetune.ir.graph.types import FunctionType
from tracetune.ir.symbolic import Symbol, SymInt

LEAVES = (Var, Constant, Shape, Scalar, GlobalRef)


def is_atom(value: Value) -> bool:
    return isinstance(value, LEAVES) or (isinstance(value, Tuple) and all(map(is_atom, value.fields)))


def operands(value: Value) -> tuple[Value, ...]:
    """The values that `value` takes directly. The bodies of an `If` or a `Function` are not among them."""
    match value:
        case OpCall() | KernelCall() | ExternCall():
            return value.args
        case Tuple(fields):
            return fields
        case TupleItem(source) | View(source) | ShapeOf(source) | MatchCast(source) | If(source):
            return (source,)
        case Call(callee, args):
            return (callee, *args)
        case Closure(function, captured):
            return (function, *captured)
    return ()


def with_operands(value: Value, new: Sequence[Value]) -> Value:
    """`value` on other operands, with its description inferred again if theirs differ."""
    old = operands(value)
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    same = all(a.type == b.type for a, b in zip(old, new, strict=True))
    match value:
        case OpCall() if not same:
            return value.op(*new, **value.attrs)
        case OpCall() | KernelCall() | ExternCall():
            return replace(value, args=tuple(new))
        case Tuple():
            return Tuple(tuple(new))
        case TupleItem() if isinstance(source := new[0], Tuple):
            return source.fields[infer.item(source, value.index).index]
        case TupleItem() if not same:
            return infer.item(new[0], value.index)
        case ShapeOf() if not same:
            return infer.shape_of(new[0], value.contents)
        case MatchCast() if not same:
            return infer.match_cast(new[0], value.type)
        case TupleItem() | View() | ShapeOf() | MatchCast():
            return replace(value, source=new[0])
        case Closure() if isinstance(function := new[0], GlobalRef):
            return Closure(function, tuple(new[1:]), value.type)
        case If():
            return replace(value, condition=new[0])
        case Call() if same:
            return Call(new[0], tuple(new[1:]), value.type)
    return infer.call(*new)


def bodies(value: Value) -> tuple[Body, ...]:
    match value:
        case If(_, then, otherwise):
            return then, otherwise
        case Function():
            return (value.body,)
    return ()


def walk(root: Value | Body) -> Iterator[Value]:
    """Every value under `root`, nested bodies included, operands first. A variable comes once per use."""
    if isinstance(root, Body):
        for binding in root.bindings:
            yield from walk(binding.value)
        yield from walk(root.result)
        return
    for operand in operands(root):
        if isinstance(operand, LEAVES):
            yield operand
        else:
            yield from walk(operand)
    for body in bodies(root):
        yield from walk(body)
    yield root


def all_bindings(root: Value | Body) -> Iterator[Binding]:
    """Every binding under `root`, those of nested bodies included."""
    for body in (root,) if isinstance(root, Body) else bodies(root):
        for binding in body.bindings:
            yield from all_bindings(binding.value)
            yield binding


def used_variables(root: Value | Body) -> list[Var]:
    return [value for value in walk(root) if isinstance(value, Var)]


def use_counts(root: Value | Body) -> Counter[Var]:
    return Counter(used_variables(root))


def free_variables(root: Value | Body) -> list[Var]:
    """The variables that `root` uses and does not define, in the order of their first use."""
    defined = {binding.var for binding in all_bindings(root)}
    defined.update(param for value in walk(root) if isinstance(value, Function) for param in value.params)
    return [var for var in dict.fromkeys(used_variables(root)) if var not in defined]


def used_symbols(root: Value | Body) -> list[Symbol]:
    """The symbols that descriptions, sizes and attributes under `root` mention."""
    found: list[Symbol] = []
    for value in walk(root):
        if isinstance(value, Function):
            found += relations.symbols_in(*(param.type for param in value.params), value.result_type)
        elif not isinstance(value, (GlobalRef, Constant)):
            found += relations.symbols_in(value.type)
        if isinstance(value, KernelCall):
            found += _symbols_in_attribute(value.sizes)
        elif isinstance(value, OpCall):
            found += _symbols_in_attribute(tuple(value.attrs.values()))
        elif isinstance(value, Scalar):
            found += _symbols_in_attribute(value.value)
    return list(dict.fromkeys(found))


def size_carriers(symbols: Sequence[Symbol]) -> list[Value]:
    """Values that bind `symbols` in a function that takes them: one shape, and signed ones as scalars."""
    sizes = tuple(symbol for symbol in symbols if symbol.low >= 0)
    return [*(Scalar(symbol) for symbol in symbols if symbol.low < 0), *([Shape(sizes)] if sizes else [])]


def is_pure(value: Value) -> bool:
    """Whether computing `value` has no effect other than its result, or an error."""
    match value:
        case ExternCall():
            return value.pure
        case Call(callee):
            return isinstance(callee.type, FunctionType) and callee.type.pure
        case If():
            return all(is_pure(binding.value) for body in bodies(value) for binding in body.bindings)
    return True


def _symbols_in_attribute(attribute: Any) -> list[Symbol]:
    if isinstance(attribute, tuple):
        return [symbol for part in attribute for symbol in _symbols_in_attribute(part)]
    return symbolic.in_order(attribute.symbols) if isinstance(attribute, SymInt) else []

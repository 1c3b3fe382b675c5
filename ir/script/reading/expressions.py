"""Reading the scalar expressions of a kernel.

Numbers and sizes stay Python numbers and symbolic integers until they meet something with a dtype.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Buffer, Check, Expr, Load, Operand
from tracetune.ir.script.reading.scope import (
    DTYPES,
    SIZE_OPERATORS,
    Scope,
    combine_sizes,
    is_size,
    unknown_name,
)
from tracetune.ir.script.reading.source import arguments, at, elements, fail, text_of

OPERATORS: dict[type, str] = {
    **SIZE_OPERATORS,
    **{ast.Div: "div", ast.Pow: "pow", ast.LShift: "shl", ast.RShift: "shr"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
}
# With whether the operands swap.
COMPARISONS: dict[type, tuple[str, bool]] = {
    **{ast.Eq: ("eq", False), ast.NotEq: ("ne", False), ast.Lt: ("lt", False), ast.LtE: ("le", False)},
    **{ast.Gt: ("lt", True), ast.GtE: ("le", True)},
}
_ON_NUMBERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class Retype(Exception):
    """A variable that began as a bare number has met its real dtype, so reading starts again."""

    def __init__(self, origin: ast.AST, dtype: DType) -> None:
        self.origin = origin
        self.dtype = dtype


class ExpressionReader:
    """`generator` reads a call such as `sum(... for k in ...)`, which needs statements of its own."""

    def __init__(self, scope: Scope, generator: Callable[[ast.Call], Expr]) -> None:
        self.scope = scope
        self.generator = generator
        self.guessed: dict[Buffer, ast.AST] = {}
        self._reads: dict[Expr, frozenset[Buffer]] = {}
        self._guards = 0

    def value(self, node: ast.expr) -> Any:
        with at(node):
            return self._value(node)

    def typed(self, node: ast.AST, value: Operand, dtype: DType) -> Expr:
        """`value` for a place that takes `dtype` alone."""
        if isinstance(value, Expr) and value.dtype is not dtype:
            self.settle(value, dtype)
            fail(node, f"expected {dtype}, not {value.dtype}; convert it with {dtype}(...)")
        with at(node):
            return expr.as_expr(value, dtype)

    def condition(self, node: ast.expr) -> Expr:
        value = self.value(node)
        if isinstance(value, Expr) and value.dtype is DType.BOOL:
            return value
        if not isinstance(value, bool):
            fail(node, "expected a condition, such as x != 0")
        return expr.as_expr(value)

    def reads(self, node: Operand) -> frozenset[Buffer]:
        """The buffers that `node` loads. Named parts are remembered, so this never recurses far."""
        if not isinstance(node, Expr):
            return frozenset()
        if node not in self._reads:
            own = frozenset([node.buffer] if isinstance(node, Load) else [])
            self._reads[node] = own.union(*map(self.reads, node.children))
        return self._reads[node]

    def settle(self, value: Expr, dtype: DType) -> None:
        """If `value` has its dtype from a variable whose dtype was a guess, guesses `dtype` instead."""
        for load in expr.loads_in(value):
            origin = self.guessed.get(load.buffer)
            if origin and load.dtype is value.dtype and (dtype.is_float or not load.dtype.is_float):
                raise Retype(origin, dtype)

    def operation(self, node: ast.AST, op: str, *operands: Any) -> Any:
        last = operands[-2:]
        typed = [operand for operand in last if isinstance(operand, Expr)]
        has_float = any(isinstance(operand, float) for operand in last)
        if not typed and len(operands) == 2 and (folded := _fold(node, op, *operands)) is not None:
            return folded
        if len(typed) == 2 and typed[0].dtype is not typed[1].dtype:
            self.settle(typed[0], typed[1].dtype)
            self.settle(typed[1], typed[0].dtype)
        elif typed and has_float and not typed[0].dtype.is_float:
            self.settle(typed[0], DType.FLOAT32)
        with at(node):
            if not typed and (has_float or op in expr.FLOAT_FUNCTIONS):
                operands = (*operands[:-2], *(expr.as_expr(operand, DType.FLOAT32) for operand in last))
            return expr.apply(op, *operands)

    def binary(self, node: ast.BinOp | ast.AugAssign, left: Any, right: Any) -> Any:
        if (op := OPERATORS.get(type(node.op))) is None:
            fail(node, "a kernel works on single elements, and has no @")
        if op == "pow" and isinstance(left, Expr) and isinstance(right, int) and right == 2:
            return self.operation(node, "mul", left, left)
        result = self.operation(node, op, left, right)
        if op == "div" and isinstance(result, Expr) and not result.dtype.is_float:
            self.settle(result, DType.FLOAT32)
            fail(node, "/ is for floats; on integers // rounds down and div(a, b) towards zero")
        return result

    def access(self, node: ast.Subscript) -> Load:
        buffer = self.scope.lookup(node.value) if isinstance(node.value, ast.Name) else None
        if not isinstance(buffer, Buffer):
            fail(node, "only a buffer can be indexed, as in x[i, j]")
        parts = elements(node.slice)
        if len(parts) != buffer.rank:
            fail(node, f"{buffer.name} has {buffer.rank} dimensions but is indexed with {len(parts)}")
        return Load(buffer, tuple(map(self._index, parts)))

    def _index(self, node: ast.expr) -> symbolic.Dim | Expr:
        index = self.value(node)
        if isinstance(index, Expr) and index.dtype.is_integer:
            return index.astype(DType.INT64)
        if not is_size(index):
            fail(node, "an index must be an integer")
        return index

    def _value(self, node: ast.expr) -> Any:
        if (number := self.scope.number(node)) is not None:
            return number
        match node:
            case ast.Name(name):
                meaning = self.scope.lookup(node)
                if isinstance(meaning, Buffer):
                    return meaning[()] if meaning.rank == 0 else fail(node, f"{name} needs indices")
                if not isinstance(meaning, (Expr, symbolic.SymInt, int, float)):
                    fail(node, f"{name} has no value yet")
                return meaning
            case ast.Subscript(ast.Attribute()):
                return self.scope.dim(node)
            case ast.Subscript():
                return self.access(node)
            case ast.BinOp(left, _, right):
                return self.binary(node, self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.condition(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand)
            case ast.UnaryOp(ast.Invert(), operand):
                return ~expr.as_expr(self.value(operand))
            case ast.Compare():
                return self._comparison(node)
            case ast.BoolOp(op, [first, *others]):
                conditions = [self.condition(first), *(self._guarded(self.condition, o) for o in others)]
                return self._short_circuit(conditions, isinstance(op, ast.And))
            case ast.IfExp(test, then, otherwise):
                condition = self.condition(test)
                arms = (self._guarded(self.value, arm) for arm in (then, otherwise))
                return self.operation(node, "guard", condition, *arms)
            case ast.Call(ast.Name(name)):
                return self._call(node, name)
        fail(node, "this kind of expression has no meaning in a kernel")

    def _guarded(self, read: Callable[[ast.expr], Any], node: ast.expr) -> Any:
        self._guards += 1
        try:
            return read(node)
        finally:
            self._guards -= 1

    def _comparison(self, node: ast.Compare) -> Expr:
        sides = [self.value(side) for side in (node.left, *node.comparators)]
        conditions = []
        for sign, left, right in zip(node.ops, sides, sides[1:], strict=False):
            op, swapped = COMPARISONS.get(type(sign)) or fail(node, "expected one of == != < <= > >=")
            conditions.append(self.operation(node, op, *((right, left) if swapped else (left, right))))
        return self._short_circuit(conditions, conjunction=True)

    def _short_circuit(self, conditions: list[Expr], conjunction: bool) -> Expr:
        result, *others = conditions
        for other in others:
            if not self.reads(other):
                result = result & other if conjunction else result | other
            else:
                result = expr.apply("guard", result, *((other, False) if conjunction else (True, other)))
            self.reads(result)
        return result

    def _call(self, node: ast.Call, name: str) -> Any:
        if node.args and isinstance(node.args[0], ast.GeneratorExp):
            if self._guards:
                fail(node, "a reduction cannot be part of a conditional expression; give it a name first")
            return self.generator(node)
        if name in DTYPES:
            value = self.value(*arguments(node, f"{name}(value)", 1))
            return (
                value.astype(DTYPES[name]) if isinstance(value, Expr) else expr.as_expr(value, DTYPES[name])
            )
        match name:
            case "len":
                (buffer,) = arguments(node, "len(buffer)", 1)
                shape = self.scope.shape(ast.Attribute(buffer, "shape"))
                return shape[0] if shape else fail(node, "len takes a buffer with at least one dimension")
            case "check":
                test, value, message = arguments(node, 'check(condition, value, "message")', 3)
                return Check(self.condition(test), expr.as_expr(self.value(value)), text_of(message))
            case "bitcast":
                value, target = arguments(node, "bitcast(value, dtype)", 2)
                if not isinstance(dtype := self.scope.literal(target), DType):
                    fail(target, "expected a dtype")
                return expr.bitcast(expr.as_expr(self.value(value)), dtype)
            case "min" | "max":
                values = map(self.value, arguments(node, f"{name}(a, b, ...)", 2, -1))
                return functools.reduce(lambda a, b: self.operation(node, name, a, b), values)
            case "sum" | "prod":
                fail(node, f"expected {name}(term for k in range(...))")
        if name not in expr.ARITY:
            unknown_name(node, name, [*expr.ARITY, *DTYPES, "check", "len"], "function")
        parts = arguments(node, f"{expr.ARITY[name]} arguments for {name}", expr.ARITY[name])
        return self.operation(node, name, *map(self.value, parts))


def _fold(node: ast.AST, op: str, left: Any, right: Any) -> Any:
    """The result of an operation on two bare numbers or sizes, if it is one too."""
    if is_size(left) and is_size(right) and op in ("min", "max", *SIZE_OPERATORS.values()):
        # A symbolic integer cannot be divided by something negative.
        signed = isinstance(right, symbolic.Symbol) and right.low < 0
        return None if signed and op in ("floordiv", "mod") else combine_sizes(node, op, left, right)
    if op in _ON_NUMBERS and not isinstance(left, symbolic.SymInt) and not isinstance(right, symbolic.SymInt):
        return _ON_NUMBERS[op](left, right) if right or op != "div" else fail(node, "division by zero")
    return None

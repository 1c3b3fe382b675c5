"""Patterns over the graph IR.

x, weight = anything("x"), constant("weight")
dense = x @ weight
pattern = call("relu", dense + anything("bias") | dense)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from tracetune.base.errors import UsageError
from tracetune.ir.graph import relations
from tracetune.ir.graph.nodes import Constant, OpCall, Tuple, TupleItem, Value, Var
from tracetune.ir.graph.operands import operands
from tracetune.ir.graph.types import Type
from tracetune.ir.ops.catalog import operators

COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "equal", "not_equal"})
# Exporters write constants such as sqrt(2) to float32, or to fewer digits than that.
_NUMBER_TOLERANCE = 1e-5

Definitions: TypeAlias = Mapping[Var, Value]


@dataclass(frozen=True)
class Partial:
    """A match under way: the value of each pattern so far, and the variables whose bindings it takes."""

    values: Mapping[Pattern, Value] = field(default_factory=dict)
    parts: Mapping[str, Value] = field(default_factory=dict)
    inside: frozenset[Var] = frozenset()


def _sign(name: str, swap: bool = False) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda self, other: call(name, other, self) if swap else call(name, self, other)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Matches anything. A pattern object, or a name, that occurs twice must match one value twice."""

    children: tuple[Pattern, ...] = ()

    __add__, __radd__ = _sign("add"), _sign("add", swap=True)
    __sub__, __rsub__ = _sign("subtract"), _sign("subtract", swap=True)
    __mul__, __rmul__ = _sign("multiply"), _sign("multiply", swap=True)
    __truediv__, __rtruediv__ = _sign("divide"), _sign("divide", swap=True)
    __matmul__ = _sign("matmul")

    def __or__(self, other: Pattern) -> Pattern:
        """The first alternative that fits is taken, so the larger one goes first."""
        return _Either((self, _as_pattern(other)))

    def __getitem__(self, index: int) -> Pattern:
        return _Item((self,), index)

    __iter__ = None  # `__getitem__` alone would make it an endless sequence.

    def named(self, name: str) -> Pattern:
        return _Named((self,), name)

    def where(self, test: Callable[[Value], object]) -> Pattern:
        """Matches only a value that passes `test`."""
        return _Where((self,), test)

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        """The names of the parts that a match does not look into, from left to right."""
        return tuple(dict.fromkeys(name for child in self.children for name in child.operand_names))

    @property
    def is_operand(self) -> bool:
        return all(child.is_operand for child in self.children)

    def matches(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        """Every way in which `value` fits, given the definitions of the variables that may be entered."""
        if self in so_far.values:
            return iter([so_far] if so_far.values[self] is value else [])
        ways = self._fits(value, definitions, so_far)
        return (replace(way, values={**way.values, self: value}) for way in ways)

    def _fits(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        yield so_far


def anything(name: str | None = None, type: Type | None = None) -> Pattern:
    """Any value, or any whose description `type` covers."""
    pattern = Pattern() if type is None else Pattern().where(lambda value: relations.covers(type, value.type))
    return pattern if name is None else pattern.named(name)


def constant(name: str | None = None) -> Pattern:
    return anything(name).where(lambda value: isinstance(value, Constant))


def number(value: float) -> Pattern:
    """A constant of one element that is `value`, up to rounding. Plain numbers in patterns mean this."""

    def is_it(found: Value) -> bool:
        if not isinstance(found, Constant) or found.data.size != 1:
            return False
        rounded = float(found.data.dtype.type(value)) if found.data.dtype.itemsize == 2 else value
        return math.isclose(float(found.data.item()), rounded, rel_tol=_NUMBER_TOLERANCE)

    return Pattern().where(is_it)


def call(op: str | Iterable[str], /, *args: Pattern | float, **attrs: Any) -> Pattern:
    """A call of one of the named operators. An attribute is a value to equal, or a test to pass.

    One that the call leaves out counts as None. Commutative operators match in either order.
    """
    names = frozenset([op] if isinstance(op, str) else op)
    if unknown := sorted(names.difference(operators())):
        raise UsageError(f"there is no operator called {unknown[0]}")
    return _Call(tuple(map(_as_pattern, args)), names, attrs)


def tuple_of(*fields: Pattern) -> Pattern:
    return _Tuple(fields)


def _as_pattern(operand: Pattern | float) -> Pattern:
    if not isinstance(operand, (Pattern, int, float)):
        raise UsageError(f"expected a pattern or a number, not {type(operand).__name__}")
    return operand if isinstance(operand, Pattern) else number(operand)


@dataclass(frozen=True, eq=False)
class _Either(Pattern):
    def _fits(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        for option in self.children:
            yield from option.matches(value, definitions, so_far)


@dataclass(frozen=True, eq=False)
class _Named(Pattern):
    name: str = ""

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return (self.name,) if self.is_operand else self.children[0].operand_names

    def _fits(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        if so_far.parts.get(self.name, value) is value:
            named = replace(so_far, parts={**so_far.parts, self.name: value})
            yield from self.children[0].matches(value, definitions, named)


@dataclass(frozen=True, eq=False)
class _Where(Pattern):
    test: Callable[[Value], object] = bool

    def _fits(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        return (way for way in self.children[0].matches(value, definitions, so_far) if self.test(value))


@dataclass(frozen=True, eq=False)
class _Computation(Pattern):
    """Looks into the binding of a variable, and matches its operands against the children."""

    is_operand = False

    def orders(self, value: Value) -> list[tuple[Value, ...]]:
        """The operands in each order to try; none if `value` is something else."""
        raise NotImplementedError

    def _fits(self, value: Value, definitions: Definitions, so_far: Partial) -> Iterator[Partial]:
        if isinstance(value, Var) and value in definitions:
            so_far = replace(so_far, inside=so_far.inside | {value})
            value = definitions[value]
        for order in self.orders(value):
            if len(order) == len(self.children):
                yield from self._rest(0, order, definitions, so_far)

    def _rest(
        self, start: int, order: tuple[Value, ...], known: Definitions, so_far: Partial
    ) -> Iterator[Partial]:
        if start == len(order):
            yield so_far
            return
        for way in self.children[start].matches(order[start], known, so_far):
            yield from self._rest(start + 1, order, known, way)


@dataclass(frozen=True, eq=False)
class _Call(_Computation):
    names: frozenset[str] = frozenset()
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def orders(self, value: Value) -> list[tuple[Value, ...]]:
        if not isinstance(value, OpCall) or value.op.name not in self.names:
            return []
        for name, wanted in self.attrs.items():
            actual = value.attrs.get(name)
            if not (wanted(actual) if callable(wanted) else wanted == actual):
                return []
        return [value.args, value.args[::-1]] if value.op.name in COMMUTATIVE else [value.args]


@dataclass(frozen=True, eq=False)
class _Item(_Computation):
    index: int = 0

    def orders(self, value: Value) -> list[tuple[Value, ...]]:
        return [operands(value)] if isinstance(value, TupleItem) and value.index == self.index else []


@dataclass(frozen=True, eq=False)
class _Tuple(_Computation):
    def orders(self, value: Value) -> list[tuple[Value, ...]]:
        return [value.fields] if isinstance(value, Tuple) else []

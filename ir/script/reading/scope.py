"""Reading sizes, descriptions and attributes, which both levels of the language share."""

from __future__ import annotations

import ast
import difflib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph import relations
from tracetune.ir.graph.nodes import Value
from tracetune.ir.graph.types import (
    FunctionType,
    ObjectType,
    ScalarType,
    ShapeType,
    TensorType,
    TupleType,
    Type,
)
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.script.bounds import atoms_in
from tracetune.ir.script.reading.source import arguments, called, elements, fail
from tracetune.ir.symbolic import Dim, Symbol, SymInt

DTYPES = {str(dtype): dtype for dtype in DType}
NUMBERS = {"inf": math.inf, "nan": math.nan}
# The annotations that make a parameter a symbol, and whether that may be negative.
SYMBOL_KINDS = {"Size": False, "Index": True}
SIZE_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
}
MAX_TERMS = 500
_MAX_INTEGER = 2**64
_TOO_LARGE = f"a size cannot have more than {MAX_TERMS} terms or factors when multiplied out"


def unknown_name(node: ast.AST, name: str, known: Iterable[str], what: str = "name") -> NoReturn:
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    fail(node, f"unknown {what} {name}" + (f"; did you mean {close[0]}?" if close else ""))


def symbol_kind(annotation: ast.expr | None) -> bool | None:
    """For `Size` and `Index`, whether the symbol is signed."""
    return SYMBOL_KINDS.get(annotation.id) if isinstance(annotation, ast.Name) else None


def is_size(value: object) -> bool:
    return isinstance(value, (int, SymInt)) and not isinstance(value, bool)


def combine_sizes(node: ast.AST, op: str, left: Dim, right: Dim) -> Dim:
    counts = len(symbolic.terms_of(left)), len(symbolic.terms_of(right))
    if (counts[0] * counts[1] if op == "mul" else sum(counts)) > MAX_TERMS:
        fail(node, _TOO_LARGE)
    match op:
        case "add" | "sub":
            result = left + right if op == "add" else left - right
        case "mul":
            result = left * right
        case "floordiv" | "mod" if right == 0:
            fail(node, "division by zero")
        case "floordiv" | "mod":
            result = left // right if op == "floordiv" else left % right
        case _:
            result = symbolic.apply_compound(op, (left, right))
    if any(abs(coefficient) > _MAX_INTEGER for coefficient in symbolic.terms_of(result).values()):
        fail(node, "this does not fit in 64 bits")
    if next(itertools.islice(atoms_in(result), MAX_TERMS, None), None) is not None:
        fail(node, _TOO_LARGE)
    return result


class Scope:
    """What the names mean at one place of a script: sizes, values, buffers and expressions."""

    def __init__(self) -> None:
        self.names: ChainMap[str, Any] = ChainMap()
        self.new_symbol: Callable[[str], Symbol] = Symbol
        # Gives symbols to the unknown sizes of a named value, and returns the value that has them.
        self.reveal: Callable[[str, Value], Value] | None = None
        self._introduced: dict[Symbol, ast.AST] | None = None

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.names = self.names.new_child()
        try:
            yield
        finally:
            self.names = self.names.parents

    def lookup(self, node: ast.Name) -> Any:
        if node.id not in self.names:
            unknown_name(node, node.id, self.names)
        return self.names[node.id]

    @contextmanager
    def binding(self) -> Iterator[list[Type]]:
        """Inside, unknown sizes are new symbols. The descriptions put in the list must bind them all."""
        outer, self._introduced = self._introduced, {}
        binders: list[Type] = []
        yield binders
        bound = set(relations.bare_symbols(*binders))
        for symbol, node in self._introduced.items():
            if symbol not in bound:
                fail(
                    node,
                    f"{symbol.name} appears only inside expressions, so nothing gives it a value; "
                    f"use it as a whole size, or add the parameter `{symbol.name}: Size`",
                )
        self._introduced = outer

    def number(self, node: ast.expr) -> Dim | float | None:
        """The value of a literal number, of `inf` or of `nan`; None for anything else."""
        match node:
            case ast.Constant(int() | float() as number):
                return self.dim(node) if is_size(number) else number
            case ast.Name(name) if name not in self.names:
                return NUMBERS.get(name)
        return None

    def dim(self, node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return combine_sizes(node, "add", number, 0)
            case ast.Name(name) if name not in self.names and self._introduced is not None:
                symbol = self.new_symbol(name)
                self._introduced[symbol] = node
                if name != "_":
                    self.names[name] = symbol
                return symbol
            case ast.Name(name):
                meaning = self.lookup(node)
                if is_size(meaning):
                    return meaning
                if isinstance(meaning, Value) and isinstance(meaning.type, ScalarType):
                    if meaning.type.value is not None:
                        return meaning.type.value
                    fail(node, f"{name} is a number with no symbol; declare it as `{name}: Size`")
            case ast.UnaryOp(ast.USub(), operand):
                return -self.dim(operand)
            case ast.BinOp(left, op, right) if type(op) in SIZE_OPERATORS:
                return combine_sizes(node, SIZE_OPERATORS[type(op)], self.dim(left), self.dim(right))
            case ast.Call(ast.Name("min" | "max" as op), [_, _, *_] as parts, []):
                return symbolic.apply_compound(op, tuple(map(self.dim, parts)))
            case ast.Subscript(source, position) if (sizes := self.shape(source)) is not None:
                index = self.dim(position)
                if not isinstance(index, int) or not -len(sizes) <= index < len(sizes):
                    fail(position, f"a shape of {len(sizes)} sizes has no size {index}")
                return sizes[index]
        fail(node, "expected a size: integers and symbols, with + - * // % min max")

    def shape(self, node: ast.expr) -> tuple[Dim, ...] | None:
        """The sizes of a shape value, of `x.shape` or of `shape(...)`; None for anything else."""
        match node:
            case ast.Call(ast.Name("shape"), parts, []):
                return self.dims(parts)
            case ast.Attribute(ast.Name(name) as source, "shape"):
                meaning, kind = self.lookup(source), TensorType
            case ast.Name(name) if name in self.names:
                meaning, kind = self.names[name], ShapeType  # type: ignore[assignment]
            case _:
                return None
        if isinstance(meaning, Buffer) and kind is TensorType:
            return meaning.shape
        if not isinstance(meaning, Value) or not isinstance(meaning.type, kind):
            return None
        if meaning.type.rank is None:
            fail(node, f"the rank of {name} is unknown; match_cast can tell it")
        if relations.dims_of(meaning.type) is None and self.reveal:
            meaning = self.reveal(name, meaning)
        return relations.dims_of(meaning.type)

    def dims(self, nodes: Sequence[ast.expr]) -> tuple[Dim, ...]:
        """A list of sizes, in which a shape stands for all of its own."""
        dims: list[Dim] = []
        for node in nodes:
            sizes = self.shape(node.value if isinstance(node, ast.Starred) else node)
            dims += [self.dim(node)] if sizes is None else sizes
            if dims and sizes is None and symbolic.interval(dims[-1])[1] < 0:
                fail(node, "a size cannot be negative")
        return tuple(dims)

    def type(self, node: ast.expr) -> Type:
        match node:
            case ast.Name(name) if name in DTYPES or name == "Scalar":
                return ScalarType(DTYPES.get(name))
            case ast.Call(ast.Name(name)) if name in DTYPES or name == "Scalar":
                if name in DTYPES and not DTYPES[name].is_integer:
                    fail(node, f"only an integer can have a symbolic value; a tensor is {name}[...]")
                return ScalarType(DTYPES.get(name), self.dim(*arguments(node, f"{name}(value)", 1)))
            case ast.Name("Tensor" | "Shape" | "Object" | "Callable" as name):
                plain = {"Tensor": TensorType, "Shape": ShapeType, "Callable": FunctionType}
                return plain.get(name, ObjectType)()
            case ast.Subscript(ast.Name(name), sizes) if name in DTYPES or name in ("Tensor", "Shape"):
                dims, rank = self._sizes(sizes)
                return ShapeType(dims, rank) if name == "Shape" else TensorType(dims, DTYPES.get(name), rank)
            case ast.Subscript(ast.Name("tuple"), fields):
                return TupleType(tuple(map(self.type, elements(fields))))
            case ast.Subscript(ast.Name("Callable" | "Impure" as name), ast.Tuple([takes, result])):
                return self._function_type(takes, result, pure=name == "Callable")
            case ast.Name(name) | ast.Subscript(ast.Name(name)) if name not in SYMBOL_KINDS:
                if name not in (
                    known := [*DTYPES, "Tensor", "Shape", "tuple", "Callable", "Impure", "Object"]
                ):
                    unknown_name(node, name, known, "type")
        fail(node, "expected a type, such as float32[n, 4], Shape[n], int64 or tuple[...]")

    def literal(self, node: ast.expr) -> Any:
        """An attribute: plain data, dtypes and sizes."""
        match node:
            case ast.Constant(value) if isinstance(value, (int, float, str, bytes)) or value is None:
                return value
            case ast.Name(name) if name not in self.names and (name in DTYPES or name in NUMBERS):
                return (DTYPES | NUMBERS)[name]
            case ast.UnaryOp(ast.USub(), operand) if isinstance(number := self.literal(operand), float):
                return -number
            case ast.Tuple(parts) | ast.List(parts):
                values = [value for part in parts for value in self._spliced(part)]
                return values if isinstance(node, ast.List) else tuple(values)
            case ast.Dict(keys, parts) if all(isinstance(key, ast.Constant) for key in keys):
                return {self.literal(k): self.literal(v) for k, v in zip(keys, parts, strict=True) if k}
            case ast.Call() if called(node) == "opaque":
                fail(node, "this attribute was no plain data, so the script does not hold it")
        sizes = self.shape(node)
        return self.dim(node) if sizes is None else sizes

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.literal(keyword.value)
            more = value if keyword.arg is None else {keyword.arg: value}
            if not isinstance(more, dict) or not all(isinstance(key, str) for key in more):
                fail(keyword, "expected name=value")
            if repeated := [key for key in more if key in values]:
                fail(keyword, f"{repeated[0]} is given twice")
            values |= more
        return values

    def attributes(self, call: ast.Call | None) -> dict[str, Any]:
        if call is not None and call.args:
            fail(call.args[0], "expected name=value")
        return self.keywords(call) if call else {}

    def _spliced(self, node: ast.expr) -> Sequence[Any]:
        return self.dims([node]) if isinstance(node, ast.Starred) else [self.literal(node)]

    def _sizes(self, node: ast.expr) -> tuple[tuple[Dim, ...] | None, int | None]:
        parts = elements(node)
        if isinstance(node, ast.Constant) and node.value is ...:
            return None, None
        blanks = [part for part in parts if isinstance(part, ast.Name) and part.id == "_"]
        if parts and len(blanks) == len(parts):
            return None, len(parts)
        if blanks and self._introduced is None:
            fail(blanks[0], "here either all sizes are _ or none; match_cast can name an unknown size")
        return self.dims(parts), None

    def _function_type(self, takes: ast.expr, result: ast.expr, pure: bool) -> Type:
        if isinstance(takes, ast.Constant) and takes.value is ...:
            return FunctionType(None, self.type(result), pure)
        if not isinstance(takes, ast.List):
            fail(takes, "expected a list of the parameters' types, or ...")
        with self.nested():
            with self.binding() as params:
                params += map(self.type, takes.elts)
            return FunctionType(tuple(params), self.type(result), pure)

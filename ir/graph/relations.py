"""How descriptions relate: covering, conflict, joining, and the symbols that they use and bind."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.graph.types import (
    FunctionType,
    ObjectType,
    ScalarType,
    ShapeType,
    TensorType,
    TupleType,
    Type,
)
from tracetune.ir.symbolic import Dim, Symbol

T = TypeVar("T")


def dims_of(type: Type) -> tuple[Dim, ...] | None:
    """The sizes of a tensor or a shape, or the value of a scalar, where they are known."""
    match type:
        case TensorType(dims) | ShapeType(dims):
            return dims
        case ScalarType(_, value) if value is not None:
            return (value,)
    return None


def leaves(type: Type) -> Iterator[Type]:
    """The descriptions inside nested tuples, in order."""
    if isinstance(type, TupleType):
        for field in type.fields:
            yield from leaves(field)
    else:
        yield type


def symbols_in(*types: Type) -> list[Symbol]:
    """The symbols that the descriptions use. Those that a function's parameters bind are left out."""
    found: list[Symbol] = []
    for leaf in (leaf for type in types for leaf in leaves(type)):
        if isinstance(leaf, FunctionType):
            params = leaf.params or ()
            own = bare_symbols(*params)
            found += [symbol for symbol in symbols_in(*params, leaf.result) if symbol not in own]
        else:
            found += symbolic.in_order(symbolic.symbols_of(*(dims_of(leaf) or ())))
    return list(dict.fromkeys(found))


def bare_symbols(*types: Type) -> list[Symbol]:
    """The symbols that are a whole size or value, which parameters and `match_cast` can bind."""
    dims = (dim for type in types for leaf in leaves(type) for dim in dims_of(leaf) or ())
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, Symbol)))


def substitute_type(type: Type, values: Mapping[Symbol, Dim]) -> Type:
    if not values:
        return type
    return _map_dims(type, lambda dims: tuple(symbolic.substitute(dim, values) for dim in dims))


def erase(type: Type, hidden: Container[Symbol]) -> Type:
    """`type` as seen from where the `hidden` symbols are not bound."""

    def visible(dims: tuple[Dim, ...]) -> tuple[Dim, ...] | None:
        return None if any(symbol in hidden for symbol in symbolic.symbols_of(*dims)) else dims

    return _map_dims(type, visible)


def covers(general: Type, specific: Type) -> bool:
    """Whether every value that `specific` describes is provably described by `general` too."""
    match general, specific:
        case ObjectType(), _:
            return True
        case TupleType(fields), TupleType(others):
            return len(fields) == len(others) and all(map(covers, fields, others))
        case FunctionType(), FunctionType():
            return _covers_function(general, specific)
    return type(general) is type(specific) and all(
        known is None or known == other
        for known, other in zip(_facts(general), _facts(specific), strict=True)
    )


def conflicts(first: Type, second: Type) -> bool:
    """Whether provably no value fits both descriptions."""
    match first, second:
        case (ObjectType(), _) | (_, ObjectType()):
            return False
        case TupleType(fields), TupleType(others):
            return len(fields) != len(others) or any(map(conflicts, fields, others))
        case FunctionType(params), FunctionType(others):
            return params is not None and others is not None and len(params) != len(others)
    if type(first) is not type(second):
        return True
    dtypes_and_ranks = zip(_facts(first)[:2], _facts(second)[:2], strict=True)
    if any(None not in (ours, theirs) and ours != theirs for ours, theirs in dtypes_and_ranks):
        return True
    pairs = zip(dims_of(first) or (), dims_of(second) or (), strict=False)
    return any(symbolic.at_most(a + 1, b) or symbolic.at_most(b + 1, a) for a, b in pairs)


def join(first: Type, second: Type) -> Type:
    """The most specific description that covers both."""
    match first, second:
        case TensorType(), TensorType():
            shape, dtype = _common(first.shape, second.shape), _common(first.dtype, second.dtype)
            return TensorType(shape, dtype, _common(first.rank, second.rank))
        case ShapeType(), ShapeType():
            return ShapeType(_common(first.dims, second.dims), _common(first.rank, second.rank))
        case ScalarType(), ScalarType():
            return ScalarType(_common(first.dtype, second.dtype), _common(first.value, second.value))
        case TupleType(fields), TupleType(others) if len(fields) == len(others):
            return TupleType(tuple(map(join, fields, others)))
        case FunctionType(), FunctionType():
            pure = first.pure and second.pure
            if covers(first, second) or covers(second, first):
                return first if covers(first, second) else second
            if first.params == second.params:
                return FunctionType(first.params, join(first.result, second.result), pure)
            return FunctionType(pure=pure)
    return ObjectType()


def match_symbols(patterns: Iterable[Type], actuals: Iterable[Type]) -> dict[Symbol, Dim]:
    """What the bare symbols of `patterns` stand for when values of the `actuals` are bound to them."""
    values: dict[Symbol, Dim] = {}
    for pattern, actual in zip(patterns, actuals, strict=False):
        if isinstance(pattern, TupleType) and isinstance(actual, TupleType):
            values = match_symbols(pattern.fields, actual.fields) | values
        elif type(pattern) is type(actual):
            for dim, other in zip(dims_of(pattern) or (), dims_of(actual) or (), strict=False):
                if isinstance(dim, Symbol):
                    values.setdefault(dim, other)
    return values


def call_type(callee: Type, args: tuple[Type, ...], closed: bool = False) -> Type:
    """The result of a call. A `closed` function shares no symbols with its caller."""
    if isinstance(callee, ObjectType):
        return callee
    if not isinstance(callee, FunctionType):
        raise IRError(f"only a function can be called, not {callee}")
    params = callee.params or ()
    if callee.params is not None and len(params) != len(args):
        raise IRError(f"the function takes {len(params)} arguments, not {len(args)}")
    values = match_symbols(params, args)
    unknown = set(symbols_in(*params, callee.result) if closed else bare_symbols(*params)) - set(values)
    for position, (param, arg) in enumerate(zip(params, args, strict=False)):
        if conflicts(expected := substitute_type(erase(param, unknown), values), arg):
            raise IRError(f"argument {position} must be {expected}, not {arg}")
    return substitute_type(erase(callee.result, unknown), values)


def _facts(type: Type) -> tuple[object, ...]:
    return getattr(type, "dtype", None), getattr(type, "rank", None), dims_of(type)


def _common(first: T | None, second: T | None) -> T | None:
    return first if first == second else None


def _covers_function(general: FunctionType, specific: FunctionType) -> bool:
    if general.pure and not specific.pure:
        return False
    if general.params is None:
        return covers(general.result, erase(specific.result, bare_symbols(*specific.params or ())))
    if specific.params is None or len(general.params) != len(specific.params):
        return False
    values = match_symbols(specific.params, general.params)
    params = (substitute_type(param, values) for param in specific.params)
    return all(map(covers, params, general.params)) and covers(
        general.result, substitute_type(specific.result, values)
    )


def _map_dims(type: Type, change: Callable[[tuple[Dim, ...]], tuple[Dim, ...] | None]) -> Type:
    match type:
        case TensorType(shape) if shape is not None:
            return replace(type, shape=change(shape))
        case ShapeType(dims) if dims is not None:
            return replace(type, dims=change(dims))
        case ScalarType(dtype, value) if value is not None:
            changed = change((value,))
            return ScalarType(dtype, changed[0] if changed else None)
        case TupleType(fields):
            return TupleType(tuple(_map_dims(field, change) for field in fields))
        case FunctionType(params, result, pure):
            params = params and tuple(_map_dims(param, change) for param in params)
            return FunctionType(params, _map_dims(result, change), pure)
    return type

"""Mapping over nested tuples. Python tuples mirror the nesting, and anything else is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tracetune.base.errors import IRError
from tracetune.ir.graph import infer
from tracetune.ir.graph.nodes import Tuple, Value
from tracetune.ir.graph.types import TupleType


def unpack(value: Value) -> Any:
    """The leaves of `value` in nested Python tuples. Items of a variable are left for a builder to bind."""
    if isinstance(value, Tuple):
        return tuple(map(unpack, value.fields))
    if isinstance(value.type, TupleType):
        return tuple(unpack(infer.item(value, index)) for index in range(len(value.type.fields)))
    return value


def pack(nested: Any) -> Value:
    """The value whose leaves are those of nested Python tuples."""
    return Tuple(tuple(map(pack, nested))) if isinstance(nested, tuple) else nested


def flatten(nested: Any) -> Iterator[Any]:
    if isinstance(nested, tuple):
        for part in nested:
            yield from flatten(part)
    else:
        yield nested


def map_nested(function: Callable[..., Any], *nested: Any) -> Any:
    """Calls `function` on the corresponding leaves of equally nested Python tuples."""
    lengths = {len(part) if isinstance(part, tuple) else None for part in nested}
    if len(lengths) > 1:
        raise IRError("the tuples are not nested alike")
    if lengths == {None}:
        return function(*nested)
    return tuple(map_nested(function, *parts) for parts in zip(*nested, strict=True))


def map_leaves(function: Callable[..., Value], *values: Value) -> Value:
    """The value nested like `values` that holds `function` of their corresponding leaves."""
    return pack(map_nested(function, *map(unpack, values)))

"""Binding parameters to values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracetune.base.errors import IRError, UsageError
from tracetune.ir import symbolic
from tracetune.ir.graph import infer, relations
from tracetune.ir.graph.nodes import (
    Binding,
    Block,
    Constant,
    Function,
    GlobalRef,
    Module,
    Scalar,
    Shape,
    Tuple,
    Value,
)
from tracetune.ir.graph.operands import walk
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import ScalarType, ShapeType, TupleType, Type
from tracetune.ir.loop.expr import as_expr, const
from tracetune.ir.passes.kinds import Pass


def bind_parameters(values: Mapping[str, Any], function: str = "main") -> Pass:
    """Replaces parameters by arrays, numbers, or tuples of them, and their symbols by the sizes."""

    def transform(module: Module) -> Module:
        bound = _bind(function_to_change(module, function), values)
        return replace(module, functions={**module.functions, function: bound})

    return Pass("bind_parameters", transform)


def function_to_change(module: Module, name: str) -> Function:
    """The function whose parameters a pass is about to change, which would break any call of it."""
    if name not in module.functions:
        raise UsageError(f"there is no function {name!r}; choose one of {', '.join(module.functions)}")
    for caller, function in module.functions.items():
        if any(isinstance(value, GlobalRef) and value.name == name for value in walk(function)):
            raise UsageError(f"the parameters of {name} cannot change, because {caller} calls it")
    return module.functions[name]


def _bind(function: Function, values: Mapping[str, Any]) -> Function:
    names = [param.name for param in function.params]
    if unknown := [name for name in values if name not in names]:
        raise UsageError(f"there is no parameter {', '.join(unknown)}; choose among {', '.join(names)}")
    atoms = {p: _atom(values[p.name], p.type, p.name) for p in function.params if p.name in values}
    mutator = Mutator()
    mutator.sizes = relations.match_symbols((p.type for p in atoms), (atom.type for atom in atoms.values()))
    for symbol, size in mutator.sizes.items():
        if symbolic.interval(size)[0] < symbol.low:
            raise IRError(f"the size {symbol.name} cannot be negative")
    checks = []
    for param, atom in atoms.items():
        expected = mutator.type(param.type)
        if relations.conflicts(expected, atom.type):
            raise IRError(f"the parameter {param.name} must be {expected}, not {atom.type}")
        if relations.covers(expected, atom.type):
            mutator.replaced[param] = atom
        else:
            # Its sizes depend on a parameter that stays, so they are checked at run time.
            checks.append(Binding(param, infer.match_cast(atom, param.type)))
    attrs = dict(function.attrs)
    if "weights" in attrs:
        attrs["weights"] = tuple(name for name in attrs["weights"] if name not in values)
    body = replace(function.body, blocks=(Block(tuple(checks)), *function.body.blocks))
    params = tuple(param for param in function.params if param not in atoms)
    return mutator.function(replace(function, params=params, body=body, attrs=attrs))


def _atom(data: Any, type: Type, name: str) -> Value:
    is_sequence = isinstance(data, (tuple, list))
    match type:
        case TupleType(fields) if is_sequence and len(data) == len(fields):
            return Tuple(tuple(_atom(x, fields[n], f"{name}_{n}") for n, x in enumerate(data)))
        case ShapeType() if is_sequence and all(isinstance(x, (int, np.integer)) and x >= 0 for x in data):
            return Shape(tuple(map(int, data)))
        case ScalarType(dtype) if isinstance(data, (int, float, np.number)):
            number = data.item() if isinstance(data, np.number) else data
            dtype = dtype or as_expr(number).dtype
            return Scalar(const(number, dtype).value, dtype)
    if not isinstance(data, (np.ndarray, np.generic)):
        raise IRError(f"the parameter {name} must be {type}, not {data!r:.60}")
    return Constant(np.array(data, order="C"), name)

"""The conditions on sizes under which a program was exported, as checks of its inputs.

Python code that branched on a size left only one branch in the graph, which is wrong for other sizes.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tracetune.base.errors import ModelError
from tracetune.frontends.torch.sizes import INTEGER_FUNCTIONS, Sizes
from tracetune.ir import symbolic
from tracetune.ir.ops.sizes import ENDLESS
from tracetune.ir.symbolic import Dim

_OPERATIONS: dict[type | str, str] = {
    **{ast.Add: "Add", ast.Mult: "Mul", ast.FloorDiv: "FloorDiv", ast.Mod: "Mod"},
    **{ast.And: "And", ast.Or: "Or", ast.Not: "Not", ast.Eq: "Equality", ast.NotEq: "Unequality"},
    **{ast.Lt: "StrictLessThan", ast.LtE: "LessThan", ast.Gt: "StrictGreaterThan", ast.GtE: "GreaterThan"},
    **{"min": "Min", "max": "Max", "torch.sym_min": "Min", "torch.sym_max": "Max", "abs": "Abs"},
}
# PyTorch traces a size as if it were at least 2, and itself accepts 0 and 1 afterwards.
_ASSUMED_LEAST = 2


def check_guards(program: ExportedProgram, inputs: list[Any], sizes: Sizes) -> None:
    """`inputs` are the example values of the user's inputs."""
    for symbol, bounds in program.range_constraints.items():
        if (size := sizes.known.get(symbol)) is None:
            continue
        if bounds.lower > _ASSUMED_LEAST:
            message = f"the model was exported for {size} of at least {bounds.lower}"
            sizes.require(INTEGER_FUNCTIONS["GreaterThan"](size, int(bounds.lower)), message)
        if bounds.upper < ENDLESS:
            message = f"the model was exported for {size} of at most {bounds.upper}"
            sizes.require(INTEGER_FUNCTIONS["LessThan"](size, int(bounds.upper)), message)
    sources = _sources(program, inputs, sizes)
    for code in program._guards_code:
        # Inputs are always dense here, so what was assumed of their strides does not matter.
        if ".stride()" not in code and ".storage_offset()" not in code:
            flag = _evaluate(ast.parse(code, mode="eval").body, sources)
            sizes.require(flag, f"the model was exported for inputs with {code}")


def _sources(program: ExportedProgram, inputs: list[Any], sizes: Sizes) -> dict[str, Dim]:
    """Each size of the inputs, by the text that guards have for it."""
    signature = program.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or ()
    paths = _leaf_paths(program.call_spec.in_spec)
    sources = {}
    for (group, key, *rest), value in zip(paths, inputs, strict=True):
        is_named = group.idx == 0 and key.idx < len(names)
        text = f"L[{names[key.idx]!r}]" if is_named else f"L{pytree.keystr((key,))}"
        text += pytree.keystr(tuple(rest))
        if isinstance(value, torch.Tensor):
            sources |= {f"{text}.size()[{axis}]": sizes.dim(size) for axis, size in enumerate(value.shape)}
        elif isinstance(value, (int, torch.SymInt)):
            sources[text] = sizes.dim(value)
    return sources


def _leaf_paths(spec: pytree.TreeSpec) -> list[Any]:
    leaves = pytree.tree_unflatten([torch.empty(0)] * spec.num_leaves, spec)
    return [path for path, _ in pytree.tree_leaves_with_path(leaves)]


def _evaluate(node: ast.expr, sources: Mapping[str, Dim]) -> Dim:
    def call(operation: type | str, *operands: ast.expr) -> Dim:
        return INTEGER_FUNCTIONS[_OPERATIONS[operation]](*(_evaluate(x, sources) for x in operands))

    match node:
        case _ if ast.unparse(node) in sources:
            return sources[ast.unparse(node)]
        case ast.Constant(int(number)):
            return int(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, sources)
        case ast.BinOp(left, ast.Sub(), right):
            return _evaluate(left, sources) - _evaluate(right, sources)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))) if 0 <= exponent < 64:
            return symbolic.product([_evaluate(base, sources)] * exponent)
        case ast.UnaryOp(ast.Not(), operand):
            return call(ast.Not, operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATIONS:
            return call(type(op), left, right)
        case ast.BoolOp(connective, operands):
            return call(type(connective), *operands)
        case ast.Compare(first, ops, others) if all(type(op) in _OPERATIONS for op in ops):
            return symbolic.minimum(*map(call, map(type, ops), (first, *others), others))
        case ast.Call(function, operands) if ast.unparse(function) in _OPERATIONS:
            return call(ast.unparse(function), *operands)
    raise ModelError(f"cannot check {ast.unparse(node)}, which the export has a condition on")

"""Rules for scalar expressions that keep every result, NaN and infinities included."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np

from tracetune.ir.loop import expr
from tracetune.ir.loop.arithmetic import compute_nodes
from tracetune.ir.loop.expr import Apply, Check, Const, Expr, Index, Load


def simplify(roots: Iterable[Expr]) -> tuple[Expr, ...]:
    """The expressions simplified, with equal subexpressions made one node."""
    nodes: dict[Hashable, Expr] = {}

    def rule(node: Expr) -> Expr:
        node = _simplified(node)
        return nodes.setdefault(_key(node), node)

    return expr.rewrite(roots, rule)


def _key(node: Expr) -> Hashable:
    match node:
        case Apply(op, operands, dtype):
            return op, operands, dtype
        case Load(buffer, indices):
            return buffer, indices
        case Const(value, dtype):
            return repr(value), dtype
        case Index(value, dtype):
            return Index, value, dtype
        case Check(condition, value, message):
            return condition, value, message
    return node


def _simplified(node: Expr) -> Expr:
    match node:
        case Index(int(value), dtype):
            return Const(value, dtype)
        case Apply("guard", (Const(condition), then, otherwise)):
            return then if condition else otherwise
        case Apply(op, operands) if op != "bitcast" and all(isinstance(x, Const) for x in operands):
            with np.errstate(all="ignore"):
                (result,) = compute_nodes(expr.walk(node), [node], {})
            return Const(float(result) if node.dtype.is_float else result.item(), node.dtype)
        case Apply("mul", (x, Const(1)) | (Const(1), x)) | Apply("div" | "pow", (x, Const(1))):
            return x
        case Apply("pow", (x, Const(2))):
            return x * x
        case Check(Const(True), checked):
            return checked
    return node

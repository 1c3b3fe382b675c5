"""A second version of a tile, for where none of its guards on indices can fail, such as inside padding."""

from __future__ import annotations

import functools
from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Apply, Const, Expr, Index
from tracetune.ir.loop.stmt import If, Stmt
from tracetune.ir.symbolic import Dim
from tracetune.schedules.lowering.tile import Tile


def with_interior(tile: Tile) -> Stmt:
    slacks: dict[Dim, None] = {}

    def unguarded(node: Expr) -> Expr:
        if (
            isinstance(node, Apply)
            and node.op == "guard"
            and (found := _least_slacks(node.operands[0], tile))
        ):
            slacks.update(dict.fromkeys(found))
            return node.operands[1]
        return node

    values = expr.rewrite(tile.values, unguarded)
    if not slacks or tile.intrinsic or any(symbolic.interval(slack)[1] < 0 for slack in slacks):
        return tile
    tests = [Index(slack) >= 0 for slack in slacks if not symbolic.at_most(0, slack)]
    interior = replace(tile, values=values)
    return If(functools.reduce(Expr.__and__, tests), (interior,), (tile,)) if tests else interior


def _least_slacks(condition: Expr, tile: Tile) -> list[Dim] | None:
    """Numbers such that, if none is negative, `condition` holds throughout the tile."""
    match condition:
        case Apply("and", operands):
            first, second = (_least_slacks(operand, tile) for operand in operands)
            return first and second and first + second
        case Apply("lt" | "le" as op, (Index(left) | Const(int(left)), Index(right) | Const(int(right)))):
            slack = right - left - (op == "lt")
        case _:
            return None
    for loop in reversed(tile.spatial + tile.reduction):
        parts = symbolic.linear(slack, loop.axis)
        if parts is None or not isinstance(parts[0], int):
            return None
        slack = parts[1] + min(parts[0], 0) * (loop.axis.extent - 1)
    return [slack]

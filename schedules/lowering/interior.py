"""Guards on indices, such as those of padding, and a version of a tile for where none can fail."""

from __future__ import annotations

import functools
from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Apply, Const, Expr, Index
from tracetune.ir.loop.stmt import If, LoopKind, Stmt
from tracetune.ir.symbolic import Dim
from tracetune.schedules.lowering.tile import Tile


def tests_of(condition: Expr) -> list[tuple[Expr, Dim | None]]:
    """The parts of a conjunction. One that compares indices holds just where its slack is not negative."""
    match condition:
        case Apply("and", operands):
            return [test for operand in operands for test in tests_of(operand)]
        case Apply("lt" | "le" as op, (Index(left) | Const(int(left)), Index(right) | Const(int(right)))):
            return [(condition, right - left - (op == "lt"))]
    return [(condition, None)]


def with_interior(tile: Tile) -> Stmt:
    slacks: dict[Dim, None] = {}
    lanes = {loop.axis for loop in tile.spatial + tile.reduction if loop.kind is LoopKind.VECTORIZED}
    # A reduction's code decides most guards on whole vectors by itself.
    pays = tile.reducer is None

    def unguarded(node: Expr) -> Expr:
        nonlocal pays
        if not (isinstance(node, Apply) and node.op == "guard"):
            return node
        own = [slack for _, slack in tests_of(node.operands[0])]
        least = [_least(slack, tile) for slack in own]
        if None in least:
            return node
        pays |= not lanes.isdisjoint(symbolic.symbols_of(*filter(None, own)))
        slacks.update((slack, None) for slack in least if slack is not None)
        return node.operands[1]

    values = expr.rewrite(tile.values, unguarded)
    if not slacks or tile.intrinsic or any(symbolic.interval(slack)[1] < 0 for slack in slacks):
        return tile
    interior = replace(tile, values=values)
    if not (tests := [Index(slack) >= 0 for slack in slacks if not symbolic.at_most(0, slack)]):
        return interior
    return If(functools.reduce(Expr.__and__, tests), (interior,), (tile,)) if pays else tile


def _least(slack: Dim | None, tile: Tile) -> Dim | None:
    """The lowest value that it takes in the tile."""
    for loop in reversed(tile.spatial + tile.reduction):
        parts = None if slack is None else symbolic.linear(slack, loop.axis)
        if parts is None or not isinstance(parts[0], int):
            return None
        slack = parts[1] + min(parts[0], 0) * (loop.axis.extent - 1)
    return slack

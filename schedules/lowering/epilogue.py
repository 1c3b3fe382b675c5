"""Runs an elementwise tile on a reduction's results while they are still in registers."""

from __future__ import annotations

from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Expr, Load
from tracetune.ir.loop.stmt import If, Stmt
from tracetune.ir.symbolic import Dim, Symbol
from tracetune.schedules.lowering.tile import Epilogue, Tile


def with_epilogue(reduction: Stmt, reader: Stmt) -> Stmt | None:
    """One statement for both, if they are tiles of one shape. Nothing else may read the reduction."""
    if isinstance(reduction, If) and len(reduction.body) == len(reduction.otherwise) == 1:
        then, otherwise = (with_epilogue(arm, reader) for arm in reduction.body + reduction.otherwise)
        return If(reduction.condition, (then,), (otherwise,)) if then and otherwise else None
    if not (isinstance(reduction, Tile) and isinstance(reader, Tile) and _have_one_shape(reduction, reader)):
        return None
    if not reduction.reducer or reader.reducer or reduction.resume or reduction.epilogue:
        return None
    same: dict[Symbol, Dim] = {b.axis: a.axis for a, b in zip(reduction.spatial, reader.spatial, strict=True)}
    results = {target.buffer: target for target in reduction.targets}

    def in_registers(node: Expr) -> Expr:
        result = results.get(node.buffer) if isinstance(node, Load) else None
        return result if isinstance(node, Load) and result and result.indices == node.indices else node

    moved = expr.rewrite(expr.substitute(reader.targets + reader.values, same), in_registers)
    targets, values = moved[: len(reader.targets)], moved[len(reader.targets) :]
    if any(load.buffer in results and load is not results[load.buffer] for load in expr.loads_in(*moved)):
        return None
    return replace(reduction, epilogue=Epilogue(tuple(t for t in targets if isinstance(t, Load)), values))


def _have_one_shape(first: Tile, second: Tile) -> bool:
    if first.mask or second.mask or len(first.spatial) != len(second.spatial):
        return False
    return all(
        a.kind is b.kind
        and symbolic.at_most(a.axis.extent, b.axis.extent)
        and symbolic.at_most(b.axis.extent, a.axis.extent)
        for a, b in zip(first.spatial, second.spatial, strict=True)
    )

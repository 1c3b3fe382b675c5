"""Tiles on Hexagon's scalar unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracetune.base.dtypes import DType
from tracetune.codegen.device import floats
from tracetune.codegen.kernel import arithmetic, versions
from tracetune.codegen.kernel.expressions import Evaluation, Point
from tracetune.codegen.kernel.frame import Frame
from tracetune.codegen.kernel.hexagon.fixed_point import quantization_in
from tracetune.codegen.kernel.tiles import TileEmitter
from tracetune.codegen.llvm.builder import Value, Values, i32
from tracetune.ir.loop.expr import Apply, Expr
from tracetune.ir.loop.stmt import LoopKind
from tracetune.ir.symbolic import Symbol
from tracetune.schedules.lowering.tile import Tile, TileLoop

_MOST_UNROLLED = 16
# Independent points that fill the slots of a packet.
_INTERLEAVED = 4
_ROUNDINGS = {"round": floats.nearest, "floor": floats.floor, "ceil": floats.ceil}


def emit_scalar_tile(frame: Frame, tile: Tile) -> None:
    """The vectorised loop is unrolled if it is short, and else runs a few iterations at a time."""

    def plain(loop: TileLoop) -> TileLoop:
        if loop.kind is not LoopKind.VECTORIZED:
            return loop
        is_short = versions.capacity(loop.axis) <= _MOST_UNROLLED
        return TileLoop(loop.axis, LoopKind.UNROLLED if is_short else LoopKind.SERIAL)

    spatial, reduction = (tuple(map(plain, loops)) for loops in (tile.spatial, tile.reduction))
    _Scalars(
        frame, replace(tile, spatial=spatial, reduction=reduction, intrinsic=None, operands=()), 0
    ).emit()


class _ScalarEvaluation(Evaluation):
    def _compute(self, node: Expr, point: Point) -> Value:
        fn = self.frame.fn
        if parts := quantization_in(node):
            self.analysis.include([parts.zero])
            real = self.value(parts.real, point)
            # Both instructions saturate, and the first rounds to even.
            whole = fn.call("i32", "@llvm.hexagon.F2.conv.sf2w", real, pure=True)
            whole = fn.call("i32", "@llvm.hexagon.A2.addsat", whole, self.value(parts.zero, point), pure=True)
            for name, bound in (("smax", parts.low), ("smin", parts.high)):
                whole = arithmetic.intrinsic(fn, name, whole, i32(bound))
            return fn.resize(fn.select(fn.compare("fcmp uno", real, real), i32(0), whole), "i8")
        if isinstance(node, Apply) and node.op in _ROUNDINGS and node.dtype is DType.FLOAT32:
            self.analysis.include([spelled_out := _ROUNDINGS[node.op](*node.operands)])
            return self.value(spelled_out, point)
        return super()._compute(node, point)


class _Scalars(TileEmitter):
    evaluation = _ScalarEvaluation

    def spatial(self, loops: Sequence[TileLoop], points: list[Point]) -> Values:
        if not loops or loops[0].kind is not LoopKind.SERIAL:
            return super().spatial(loops, points)
        fn, axis = self.fn, loops[0].axis

        def repeat(start: Value, trips: Value, count: int) -> None:
            def body(trip: Value, _: Values) -> None:
                first = Symbol("first", versions.capacity(axis))
                self.frame.values[first] = fn.binary("add", start, fn.binary("mul", trip, i32(count)))
                copies = versions.fixed(count, None, first)
                self.spatial(loops[1:], [point.at(axis, *copy) for point in points for copy in copies])

            fn.loop(i32(0), trips, body)

        together = max(1, _INTERLEAVED // len(points))
        extent = arithmetic.intrinsic(fn, "smax", self.frame.dim(axis.extent), i32(0))
        repeat(i32(0), fn.binary("udiv", extent, i32(together)), together)
        if axis.extent % together != 0:
            rest = fn.binary("urem", extent, i32(together))
            repeat(fn.binary("sub", extent, rest), rest, 1)
        return ()

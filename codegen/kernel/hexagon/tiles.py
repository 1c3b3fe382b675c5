"""A tile runs on HVX in bytes if it can, else in words, and else on the scalar unit."""

from __future__ import annotations

from dataclasses import replace

from tracetune.base.dtypes import DType
from tracetune.codegen.kernel import lanes
from tracetune.codegen.kernel.expressions import Evaluation, Point
from tracetune.codegen.kernel.frame import Frame
from tracetune.codegen.kernel.hexagon import hvx
from tracetune.codegen.kernel.hexagon.evaluation import ByteEvaluation, WordEvaluation
from tracetune.codegen.kernel.hexagon.hvx import VECTOR_BYTES, WORD_LANES, Unsupported
from tracetune.codegen.kernel.hexagon.scalars import emit_scalar_tile
from tracetune.codegen.kernel.tiles import TileEmitter
from tracetune.codegen.llvm.builder import Value, Values, i32
from tracetune.ir.loop.expr import Apply
from tracetune.ir.loop.stmt import LoopKind
from tracetune.schedules.lowering.tile import Tile, TileLoop


def emit_hexagon_tile(frame: Frame, tile: Tile) -> None:
    tile = replace(tile, fetches=())  # The prefetch instruction fills a cache that HVX does not read.
    loop = next((loop for loop in tile.spatial + tile.reduction if loop.kind is LoopKind.VECTORIZED), None)
    for emitter in _emitters(frame, tile, loop) if loop else ():
        with frame.fn.tentatively(Unsupported):
            return emitter(frame, tile, emitter.width).emit()
    emit_scalar_tile(frame, tile)


class _Bytes(TileEmitter):
    evaluation: type[Evaluation] = ByteEvaluation
    width = VECTOR_BYTES


class _Words(_Bytes):
    evaluation = WordEvaluation
    width = WORD_LANES


class _SumOfBytes(_Bytes):
    """Each word of a sum takes four bytes at a time, as a product with ones."""

    def __init__(self, frame: Frame, tile: Tile, width: int) -> None:
        super().__init__(frame, tile, width)
        self.sum_lanes = WORD_LANES

    def _add_term(
        self, code: Evaluation, point: Point, counts: Value | None, old: Values, by_intrinsic: bool
    ) -> Values:
        (source,) = self.tile.values[0].children
        terms = lanes.splat(self.fn, code.value(source, point), self.width)
        if counts:
            terms = self.fn.select(counts, terms, Value(terms.type, "zeroinitializer"))
        ones, terms = i32(0x01010101), hvx.words(self.fn, terms)
        if source.dtype.is_signed:
            return [hvx.instruction(self.fn, "vrmpybv.acc", old[0], terms, hvx.words(self.fn, ones))]
        return [hvx.instruction(self.fn, "vrmpyub.acc", old[0], terms, ones)]

    def _combine(self, left: Values, right: Values) -> Values:
        return [self.fn.binary("add", left[0], right[0])]


def _emitters(frame: Frame, tile: Tile, loop: TileLoop) -> list[type[_Bytes]]:
    dtypes = [target.dtype for target in tile.targets]
    if any(map(frame.fn.module.target.is_scalar, dtypes)):
        return []
    if tile.intrinsic:
        return [_Words] if tile.intrinsic.lanes == WORD_LANES else []
    match tile.values:
        case (Apply("cast", (source,), DType.INT32),) if source.dtype in (DType.INT8, DType.UINT8):
            if loop in tile.reduction and tile.reducer and tile.reducer.name == "sum":
                return [_SumOfBytes, _Words]
    return [_Bytes, _Words] if all(dtype.bytes == 1 for dtype in dtypes) else [_Words]

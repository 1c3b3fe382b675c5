"""How much a static kernel computes and moves."""

from __future__ import annotations

import math

from tracetune.ir.loop import expr
from tracetune.ir.loop.evaluate import static_shape
from tracetune.ir.loop.expr import Apply, Buffer
from tracetune.ir.loop.grid import extent_of
from tracetune.ir.loop.kernel import Kernel, Stage

_FREE = frozenset({"cast", "bitcast", "select", "guard", "and", "or", "not"}) | expr.COMPARISONS


def bytes_of(buffer: Buffer) -> int:
    return math.prod(static_shape(buffer)) * buffer.dtype.bytes


def operations(stage: Stage) -> int:
    """Arithmetic operations, with a multiply-add as two."""
    roots = stage.values + (stage.reducer.results if stage.reducer else ())
    each = sum(isinstance(node, Apply) and node.op not in _FREE for node in expr.walk(*roots))
    return each * math.prod(map(extent_of, stage.axes + stage.reduce_axes))


def looked_up(kernel: Kernel) -> set[Buffer]:
    """The tables of which a call reads only the parts that its data points to."""
    return {load.buffer for stage in kernel.stages for load in stage.loads if load.children}


def streamed_weights(kernel: Kernel) -> list[Buffer]:
    """The weights that every call reads whole."""
    tables = looked_up(kernel)
    return [buffer for buffer in kernel.inputs if buffer.constant and buffer not in tables]

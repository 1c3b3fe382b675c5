"""Ordering elements."""

from __future__ import annotations

from collections.abc import Callable

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import require
from tracetune.ir.loop.expr import Buffer, Expr, Operand
from tracetune.ir.ops.loops import Loops, written
from tracetune.ir.ops.scalars import is_nan, select
from tracetune.ir.ops.sizes import axis_in, replaced, require_sizes
from tracetune.ir.symbolic import Dim


def below(a: Expr, b: Expr) -> Expr:
    """`a < b` in a total order, in which NaN is above every number."""
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype.is_float else a < b


def stably(comes_first: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """An order of indices that breaks the ties of `comes_first` by index."""
    return lambda i, j: comes_first(i, j) | (~comes_first(j, i) & (i < j))


class Heap:
    """Loops that hand out the indices below `count`, in the strict order `precedes`.

    Building it takes linear time, so the first few of many are cheap. `precedes` may write statements.
    """

    def __init__(self, loops: Loops, count: Dim, precedes: Callable[[Expr, Expr], Expr]) -> None:
        self._loops, self._precedes = loops, precedes
        self._slots = loops.array("heap", (count,))
        self.size = loops.variable("size", count)
        loops.fill(self._slots, lambda i: i)
        with loops.each(count // 2) as n:
            self._sink(count // 2 - 1 - n)

    def pop(self) -> Expr:
        """The next index. The heap must not be empty."""
        first = self._loops.variable("first", self._slots[0])
        self._loops.set(self.size, self.size - 1)
        self._loops.set(self._slots[0], self._slots[self.size])
        self._sink(0)
        return first

    def _sink(self, start: Operand) -> None:
        loops, slots = self._loops, self._slots
        hole = loops.variable("hole", start)
        item, child = loops.variable("item", slots[hole]), loops.variable("child", hole * 2 + 1)
        with loops.repeat_while(child < self.size):
            with loops.when(child + 1 < self.size):
                loops.set(child, select(self._precedes(slots[child + 1], slots[child]), child + 1, child))
            rises = loops.variable("rises", self._precedes(slots[child], item))
            with loops.when(rises):
                loops.set(slots[hole], slots[child])
                loops.set(hole, child)
            loops.set(child, select(rises, hole * 2 + 1, self.size))
        loops.set(slots[hole], item)


@operator
def top_k(x: Buffer, *, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Buffer, Buffer]:
    """The `k` best values in order, and their indices. Among equals the lower index comes first."""
    axis = axis_in(axis, x.rank)
    require_sizes([k])
    require(k, "<=", x.shape[axis], "k is larger than the dimension")
    shape, others = replaced(x.shape, axis, k), replaced(x.shape, axis)
    values, indices = Buffer("values", shape, x.dtype), Buffer("indices", shape, DType.INT64)
    with (
        written("top_k", values, indices) as loops,
        loops.each(symbolic.product(others), parallel=True) as row,
    ):
        outer = symbolic.unflatten(row, others)

        def at(index: Dim | Expr) -> tuple[Dim | Expr, ...]:
            return (*outer[:axis], index, *outer[axis:])

        def is_better(i: Expr, j: Expr) -> Expr:
            return below(x[at(j)], x[at(i)]) if largest else below(x[at(i)], x[at(j)])

        heap = Heap(loops, x.shape[axis], stably(is_better))
        with loops.each(k) as rank:
            index = heap.pop()
            loops.set(values[at(rank)], x[at(index)])
            loops.set(indices[at(rank)], index)
    return values, indices

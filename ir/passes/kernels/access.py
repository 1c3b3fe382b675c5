"""What the stages of a kernel do, read from their expressions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.define import free_symbols, live_stages
from tracetune.ir.loop.expr import Apply, Expr, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.symbolic import Axis, Compound, Dim, Symbol, SymInt


def symbols_used(*roots: Expr) -> frozenset[Symbol]:
    return symbolic.symbols_of(*expr.dims_in(*roots))


def proper_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The axes that may have more than one value."""
    return [axis for axis in axes if axis.extent != 1]


def without_casts(value: Expr) -> Expr:
    while isinstance(value, Apply) and value.op == "cast":
        value = value.operands[0]
    return value


def reduces_by(stage: Stage | LoopStage, op: str) -> bool:
    """Whether `stage` combines single values with just the scalar operation `op`."""
    if not isinstance(stage, Stage) or stage.reducer is None:
        return False
    match stage.reducer.results:
        case [Apply(name, operands)]:
            return name == op and set(operands) == {*stage.reducer.left, *stage.reducer.right}
    return False


def contraction_factors(stage: Stage | LoopStage) -> tuple[Expr, Expr] | None:
    """The two factors of a sum of products in which elements of one meet several of the other."""
    if not (isinstance(stage, Stage) and reduces_by(stage, "add")):
        return None
    match stage.values[0]:
        case Apply("mul", (left, right)) if expr.loads_in(left) and expr.loads_in(right):
            used = symbols_used(left), symbols_used(right)
            summed = all(axes.intersection(stage.reduce_axes) for axes in used)
            if summed and (used[0] ^ used[1]).intersection(stage.axes):
                return left, right
    return None


def is_affine(index: Dim | Expr) -> bool:
    """Whether an index neither depends on data nor divides or clamps an axis."""
    if not isinstance(index, SymInt):
        return not isinstance(index, Expr)
    compounds = (atom for monomial in index.terms for atom in monomial if isinstance(atom, Compound))
    return not any(isinstance(symbol, Axis) for atom in compounds for symbol in atom.symbols)


def copied_load(stage: Stage | LoopStage) -> Load | None:
    """The load of a stage that does nothing but copy elements to places known beforehand."""
    if isinstance(stage, Stage) and stage.reducer is None and len(stage.values) == 1:
        (value,) = stage.values
        if isinstance(value, Load) and not value.children:
            return value
    return None


def with_stages(kernel: Kernel, stages: Sequence[Stage | LoopStage]) -> Kernel:
    """`kernel` with those of `stages` that it needs, and only the inputs and symbols that they use."""
    live = live_stages(stages, kernel.outputs)
    written = {output for stage in live for output in stage.outputs}
    reads = dict.fromkeys(buffer for stage in live for buffer in stage.reads)
    inputs = tuple(buffer for buffer in reads if buffer not in written)
    symbols = free_symbols(inputs, live, kernel.requirements)
    return replace(kernel, inputs=inputs, symbols=symbols, stages=live)

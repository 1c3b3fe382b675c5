"""Division as multiplication by a reciprocal, where that costs no more than a rounding."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import COMPARISONS, Apply, Buffer, Const, Expr, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.kernels.access import reduces_by, with_stages
from tracetune.ir.passes.kernels.simplify import simplify
from tracetune.ir.symbolic import Dim, Symbol

_WIDE_FLOATS = (DType.FLOAT32, DType.FLOAT64)
_APPROXIMATED = ("exp", "erf", "tanh")
_STEPS = COMPARISONS | {"floor", "ceil", "round", "floordiv", "mod", "rem", "bitcast"}


def multiply_by_constants(kernel: Kernel) -> Kernel:
    """`x / c` becomes `x * (1 / c)` if that is exact, or if the quotient only feeds exp, erf or tanh.

    Any other quotient may be rounded down later, in this kernel or the next, and `49 * (1 / 49)` is below 1.
    """
    exposed = set(kernel.outputs)
    stages: list[Stage | LoopStage] = []

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("div", (x, Const(divisor) as given), dtype) if dtype in _WIDE_FLOATS and divisor:
                limits = np.finfo(dtype.numpy)
                is_normal = float(limits.smallest_normal) <= abs(1 / divisor) <= float(limits.max)
                if is_normal and (given not in visible or abs(math.frexp(divisor)[0]) == 0.5):
                    return x * (1 / divisor)
        return node

    for stage in reversed(kernel.stages):
        if isinstance(stage, LoopStage):
            exposed.update(stage.reads)
            stages.append(stage)
            continue
        visible = set(stage.values) if exposed.intersection(stage.outputs) else set()
        for node in reversed(list(expr.walk(*stage.values))):
            if node in visible and not (isinstance(node, Apply) and node.op in _APPROXIMATED):
                visible.update(node.children)
        exposed.update(node.buffer for node in visible if isinstance(node, Load))
        stages.append(replace(stage, values=expr.rewrite(stage.values, rule)))
    return replace(kernel, stages=tuple(reversed(stages)))


def multiply_by_rows(kernel: Kernel) -> Kernel:
    """Divides once, in a new stage, by a value that many elements are divided by.

    The reciprocal of a tiny divisor overflows and that of a huge one loses digits, so this is done
    only for divisors that are neither. With 0, infinity and NaN both forms agree.
    """
    writers = {stage.outputs[0]: stage for stage in kernel.stages if isinstance(stage, Stage)}
    names = UniqueNames(buffer.name for buffer in kernel.buffers)
    stepped = _feeding_steps(kernel)
    reciprocals: dict[Buffer, Buffer] = {}
    stages: list[Stage | LoopStage] = []

    def reciprocal_of(divisor: Buffer) -> Buffer:
        if divisor not in reciprocals:
            axes = writers[divisor].substitute({}, {}).axes
            reciprocals[divisor] = output = replace(divisor, name=names.fresh("reciprocal"))
            stages.append(Stage(output.name, (output,), axes, (1.0 / divisor[axes],)))
        return reciprocals[divisor]

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("div", (x, Load(divisor, indices)), dtype) if dtype in _WIDE_FLOATS:
                is_shared = not symbolic.at_most(stage.outputs[0].size, divisor.size)
                if is_shared and divisor in writers and _is_moderate(writers[divisor], writers):
                    return x * Load(reciprocal_of(divisor), indices)
        return node

    for stage in kernel.stages:
        if isinstance(stage, Stage) and stage not in stepped:
            stages.append(replace(stage, values=expr.rewrite(stage.values, rule)))
        else:
            stages.append(stage)
    return with_stages(kernel, stages) if reciprocals else kernel


def _feeding_steps(kernel: Kernel) -> set[Stage | LoopStage]:
    """The stages whose last digit may decide a whole step, as in `floor(49 / 49)`."""

    def is_step(node: Expr) -> bool:
        if not (isinstance(node, Apply) and node.operands[0].dtype.is_float):
            return False
        return node.op in _STEPS or (node.op == "cast" and not node.dtype.is_float)

    found: set[Stage | LoopStage] = set()
    needed: set[Buffer] = set()
    for stage in reversed(kernel.stages):
        has_steps = isinstance(stage, LoopStage) or any(map(is_step, expr.walk(*stage.values)))
        if has_steps or needed.intersection(stage.outputs):
            found.add(stage)
            needed.update(stage.reads)
    return found


def _is_moderate(stage: Stage, writers: dict[Buffer, Stage]) -> bool:
    """A square root has half the range of exponents. A sum of `exp(x - max(x))` is from 1 to its length."""
    term = stage.values[0]
    if stage.reducer is None:
        return isinstance(term, Apply) and term.op == "sqrt"
    if not reduces_by(stage, "add"):
        return False
    if isinstance(term, Load) and (source := writers.get(term.buffer)) and source.reducer is None:
        (term,) = source.inline_into(stage).values
    match term:
        case Apply("exp", (Apply("sub", (x, Load(buffer, row))),)) if buffer in writers:
            return _is_maximum_of(writers[buffer], row, x, stage)
    return False


def _is_maximum_of(peak: Stage, row: tuple[Dim | Expr, ...], x: Expr, total: Stage) -> bool:
    """Whether `peak` at `row` is the largest `x` over the axes that `total` sums over."""
    extents = [[axis.extent for axis in stage.reduce_axes] for stage in (peak, total)]
    is_fixed = all(isinstance(index, int) or index in total.axes for index in row)
    if not (reduces_by(peak, "max") and is_fixed and extents[0] == extents[1]):
        return False
    position: dict[Symbol, Dim | Expr] = dict(
        zip(peak.axes + peak.reduce_axes, row + total.reduce_axes, strict=True)
    )
    first, second = simplify([x, *expr.substitute(peak.values, position)])
    return first is second

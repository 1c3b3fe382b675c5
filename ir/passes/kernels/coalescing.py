"""Fewer dimensions for the same memory: unit ones go, and neighbours that go together become one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import pairwise

from tracetune.ir import symbolic
from tracetune.ir.loop import expr
from tracetune.ir.loop.expr import Buffer, Expr, Index, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.symbolic import Axis, Dim, Symbol

# For each buffer its runs of dimensions, and for each stage its runs of spatial and of reduction axes.
# A run becomes one dimension; what is in no run is dropped.
Runs = list[list[int]]


def drop_unit_dims(kernel: Kernel) -> Kernel:
    fixed = _fixed_buffers(kernel)
    # An index that depends on data may hold a check, which must stay.
    loads = (load for stage in kernel.stages for load in stage.loads)
    checked = {(x.buffer, n) for x in loads for n, index in enumerate(x.indices) if isinstance(index, Expr)}

    def runs(buffers: Sequence[Buffer]) -> Runs:
        dims = enumerate(buffers[0].shape)
        return [[n] for n, dim in dims if dim != 1 or any(b in fixed or (b, n) in checked for b in buffers)]

    buffers = {buffer: runs([buffer]) for buffer in kernel.inputs}
    reductions: dict[Stage, Runs] = {}
    for stage in kernel.stages:
        if isinstance(stage, LoopStage):
            buffers |= {output: runs([output]) for output in stage.outputs}
            continue
        buffers |= dict.fromkeys(stage.outputs, runs(stage.outputs))
        if stage.reduce_axes:
            reductions[stage] = [[n] for n, axis in enumerate(stage.reduce_axes) if axis.extent != 1] or [[0]]
    return _regroup(kernel, buffers, reductions)


def coalesce(kernel: Kernel) -> Kernel:
    """A seam lies between two neighbouring dimensions or axes. It closes if all that it meets close."""
    links: dict[Hashable, list[Hashable]] = defaultdict(list)
    open_seams: list[Hashable] = [(b, n) for b in _fixed_buffers(kernel) for n in range(b.rank)]
    for stage in kernel.stages:
        if isinstance(stage, Stage):
            open_seams += _link_seams(stage, links)
    stays_open = set(open_seams)
    while open_seams:
        reached = [seam for seam in links.pop(open_seams.pop(), ()) if seam not in stays_open]
        stays_open.update(reached)
        open_seams += reached

    def runs(seams_after: Sequence[Hashable]) -> Runs:
        found: Runs = []
        for n in range(len(seams_after)):
            if n == 0 or seams_after[n - 1] in stays_open:
                found.append([])
            found[-1].append(n)
        return found

    buffers = {buffer: runs([(buffer, n) for n in range(buffer.rank)]) for buffer in kernel.buffers}
    return _regroup(kernel, buffers, {s: runs(s.reduce_axes) for s in kernel.stages if isinstance(s, Stage)})


def _link_seams(stage: Stage, links: dict[Hashable, list[Hashable]]) -> list[Hashable]:
    """Links the seams that must close together, and returns those that cannot close.

    The seam after an axis is named by that axis, the one after a dimension by buffer and position.
    """
    pairs = [pair for axes in (stage.axes, stage.reduce_axes) for pair in pairwise(axes)]
    blocked: list[Hashable] = []
    as_values = symbolic.symbols_of(*(x.value for x in expr.walk(*stage.values) if isinstance(x, Index)))
    blocked += [first for first, second in pairs if first in as_values or second in as_values]
    for load in (*stage.loads, *(Load(output, stage.axes) for output in stage.outputs)):
        indices = load.indices
        uses = [frozenset() if isinstance(index, Expr) else symbolic.symbols_of(index) for index in indices]
        matched = set()
        for first, second in pairs:
            places = [n for n, used in enumerate(uses) if first in used or second in used]
            together = len(places) == 2 and indices[places[0] : places[0] + 2] == (first, second)
            if together and load.buffer.shape[places[1]] == second.extent:
                matched.add(places[0])
                links[first].append((load.buffer, places[0]))
                links[load.buffer, places[0]].append(first)
            elif places:
                blocked.append(first)
        blocked += [(load.buffer, n) for n in range(len(indices)) if n not in matched]
    return blocked


def _fixed_buffers(kernel: Kernel) -> set[Buffer]:
    """The buffers of written loops, which keep their shapes."""
    loops = [stage for stage in kernel.stages if isinstance(stage, LoopStage)]
    return {buffer for stage in loops for buffer in (*stage.outputs, *stage.reads)}


def _regroup(kernel: Kernel, runs: dict[Buffer, Runs], reductions: dict[Stage, Runs]) -> Kernel:
    """The last axis of a run comes to stand for all of it, and the others for 0."""
    new = {
        buffer: replace(buffer, shape=tuple(symbolic.product(buffer.shape[n] for n in run) for run in found))
        for buffer, found in runs.items()
        if len(found) != buffer.rank
    }

    def regrouped(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in new:
            return Load(new[node.buffer], tuple(node.indices[run[-1]] for run in runs[node.buffer]))
        return node

    def rebuilt(stage: Stage) -> Stage:
        values: dict[Symbol, Dim | Expr] = dict.fromkeys(stage.axes + stage.reduce_axes, 0)

        def merged(prefix: str, axes: tuple[Axis, ...], found: Runs) -> tuple[Axis, ...]:
            extents = (symbolic.product(axes[n].extent for n in run) for run in found)
            fresh = tuple(Axis(f"{prefix}{n}", extent) for n, extent in enumerate(extents))
            values.update({axes[run[-1]]: axis for run, axis in zip(found, fresh, strict=True)})
            return fresh

        axes = merged("i", stage.axes, runs[stage.outputs[0]])
        reduce_axes = merged("k", stage.reduce_axes, reductions.get(stage, []))
        outputs = tuple(new.get(output, output) for output in stage.outputs)
        body = expr.substitute(expr.rewrite(stage.values, regrouped), values)
        return Stage(stage.name, outputs, axes, body, reduce_axes, stage.reducer)

    return replace(
        kernel,
        inputs=tuple(new.get(buffer, buffer) for buffer in kernel.inputs),
        outputs=tuple(new.get(buffer, buffer) for buffer in kernel.outputs),
        stages=tuple(rebuilt(stage) if isinstance(stage, Stage) else stage for stage in kernel.stages),
    )

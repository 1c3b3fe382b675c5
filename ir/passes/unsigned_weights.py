"""Making 8-bit weights unsigned for Hexagon, whose dot product is twice as fast with such a vector.

`sum(a * w)` is `sum(a * (w + 128)) - 128 * sum(a)`, and the last sum serves every column.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tracetune.base.dtypes import DType
from tracetune.base.target import Target
from tracetune.ir import symbolic
from tracetune.ir.graph import infer
from tracetune.ir.graph.nodes import Function, KernelCall, Module, Value, Var
from tracetune.ir.loop import expr
from tracetune.ir.loop.define import compute, define
from tracetune.ir.loop.expr import Buffer, Load
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.naming import UniqueNames
from tracetune.ir.passes.kernels.access import contraction_factors, symbols_used, with_stages, without_casts
from tracetune.ir.passes.kernels.calls import call_instead
from tracetune.ir.passes.kernels.inlining import inline_stages
from tracetune.ir.passes.kinds import Pass, function_pass
from tracetune.ir.passes.knobs import choose
from tracetune.ir.passes.weights import WeightMutator
from tracetune.ir.symbolic import Axis

_OFFSET = 128
# In packets: for each vector that the sum of a row reads, and for adding up its lanes.
_SUM_STEP, _SUM_END = 2, 8


def unsign_weights(target: Target) -> Pass:
    """Offers the knob `weights.sign`. It comes before packing, and folding removes the calls it adds."""

    @function_pass(name="unsign_weights", level=2)
    def unsign(function: Function, module: Module) -> Function:
        return _Unsigner(target).function(function) if target.is_hexagon else function

    return unsign


class _Unsigner(WeightMutator):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._rewritten: dict[Kernel, tuple[Kernel, dict[Buffer, Buffer]]] = {}
        self._shifters: dict[object, Kernel] = {}

    def rewrite(self, value: Value, var: Var) -> Value:
        if not isinstance(value, KernelCall):
            return value
        if value.kernel not in self._rewritten:
            self._rewritten[value.kernel] = _with_unsigned_weights(value.kernel, self._target)
        kernel, sources = self._rewritten[value.kernel]
        if not sources or choose("weights.sign", ("unsigned", "signed")) == "signed":
            return value
        args = dict(zip(value.kernel.inputs, value.args, strict=True))
        return call_instead(
            value, kernel, {new: self._shifted(args[old], old) for new, old in sources.items()}
        )

    def _shifted(self, weight: Value, like: Buffer) -> Value:
        def shift(weight: Buffer) -> Buffer:
            return compute(weight.shape, lambda *i: weight[i].astype(DType.UINT8) ^ _OFFSET, "unsigned")

        if like.shape not in self._shifters:
            self._shifters[like.shape] = define(shift, [replace(like, name="weight")])
        name = f"{getattr(weight, 'name', '') or 'weight'}_unsigned"
        return self.builder.emit(infer.kernel_call(self._shifters[like.shape], weight), name)


def _with_unsigned_weights(kernel: Kernel, target: Target) -> tuple[Kernel, dict[Buffer, Buffer]]:
    """The new kernel, and the weight that each of its new inputs is made from."""
    names = UniqueNames(buffer.name for buffer in kernel.buffers)
    sources: dict[Buffer, Buffer] = {}
    stages: list[Stage | LoopStage] = []
    for stage in kernel.stages:
        factors = [without_casts(factor) for factor in contraction_factors(stage) or ()]
        loads = sorted((x for x in factors if isinstance(x, Load)), key=lambda load: load.buffer.constant)
        if isinstance(stage, Stage) and len(loads) == 2 and _gains(stage, loads[0], loads[1], target):
            data, weight = loads
            unsigned = replace(
                weight.buffer, name=names.fresh(f"{weight.buffer.name}_unsigned"), dtype=DType.UINT8
            )
            sources[unsigned] = weight.buffer
            stages += _corrected(stage, data, Load(unsigned, weight.indices), names)
        else:
            stages.append(stage)
    return (inline_stages(with_stages(kernel, stages)) if sources else kernel), sources


def _gains(stage: Stage, data: Load, weight: Load, target: Target) -> bool:
    """Whether the weight will be the vector, and a row of results then saves more than its sum costs."""
    match stage.values[0].children:
        case [expr.Apply("cast", (Load(),), DType.INT32), expr.Apply("cast", (Load(),))] if stage.axes:
            columns = stage.axes[-1]
        case _:
            return False
    if not (
        weight.buffer.constant and weight.dtype is DType.INT8 and data.dtype in (DType.INT8, DType.UINT8)
    ):
        return False
    if columns in symbols_used(data) or symbolic.symbols_of(*weight.buffer.shape):
        return False
    sizes = [axis.extent for axis in (columns, *stage.reduce_axes)]
    width, *extents = (size if isinstance(size, int) else 0 for size in sizes)
    if not (terms := math.prod(extents)):
        return False
    saved = terms / 4 * (math.ceil(width / target.lanes(DType.INT32)) + 1) / 2
    return saved > terms / extents[-1] * math.ceil(extents[-1] / target.vector_bytes) * _SUM_STEP + _SUM_END


def _corrected(stage: Stage, data: Load, weight: Load, names: UniqueNames) -> list[Stage]:
    def summing(name: str, axes: tuple[Axis, ...], value: expr.Expr) -> Stage:
        fresh = {axis: Axis(axis.name, axis.extent) for axis in axes + stage.reduce_axes}
        output = Buffer(names.fresh(name), tuple(axis.extent for axis in axes), DType.INT32)
        own, reduced = (tuple(fresh[axis] for axis in part) for part in (axes, stage.reduce_axes))
        return Stage(
            output.name, (output,), own, expr.substitute([value], dict(fresh.items())), reduced, stage.reducer
        )

    rows = tuple(axis for axis in stage.axes if axis in symbols_used(data))
    wide = data.astype(DType.INT32)
    sums = summing("row_sums", rows, wide)
    products = summing("products", stage.axes, wide * weight.astype(DType.INT32))
    value = products.outputs[0][stage.axes] - expr.apply(
        "shl", sums.outputs[0][rows], _OFFSET.bit_length() - 1
    )
    return [sums, products, Stage(stage.name, stage.outputs, stage.axes, (value,))]

"""Reshape as a view."""

from __future__ import annotations

from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.graph.nodes import Function, KernelCall, Module, Value, Var, View
from tracetune.ir.graph.operands import use_counts
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import TensorType
from tracetune.ir.loop.kernel import Stage
from tracetune.ir.ops.markers import stops_lifting
from tracetune.ir.passes.dead_code import live_part
from tracetune.ir.passes.kernels.access import copied_load, is_affine, with_stages
from tracetune.ir.passes.kernels.calls import in_callers_sizes
from tracetune.ir.passes.kernels.flat_order import flat_source
from tracetune.ir.passes.kinds import function_pass
from tracetune.ir.symbolic import Axis


def as_view(call: KernelCall) -> View | None:
    """The view that equals `call`, if it keeps the order and provably the number of the elements."""
    last = call.kernel.stages[-1]
    if stops_lifting(call) or (isinstance(last, Stage) and not copied_load(last)):
        return None
    kernel = in_callers_sizes(call)
    position = flat_source(kernel)
    if position is None or not all(requirement.verdict for requirement in kernel.requirements):
        return None
    source, result = call.args[position], call.type
    if not (isinstance(source.type, TensorType) and isinstance(result, TensorType)):
        return None
    if source.type.shape is None or result.shape is None or source.type.dtype != result.dtype:
        return None
    return (
        View(source, result)
        if symbolic.product(source.type.shape) == symbolic.product(result.shape)
        else None
    )


class _Viewer(Mutator):
    def rewrite(self, value: Value, var: Var) -> Value:
        if not self.builder.in_dataflow or var in self.block_outputs:
            return value
        view = as_view(value) if isinstance(value, KernelCall) else value
        if not isinstance(view, View):
            return value
        inner = self.builder.lookup(view.source)
        source = inner.source if isinstance(inner, View) else view.source
        return source if source.type == view.type else View(source, view.type)


@function_pass(level=1)
def reshape_as_view(function: Function, module: Module) -> Function:
    """A block's outputs and calls outside dataflow blocks stay copies, since effects may follow them."""
    return _Viewer().function(function)


class _Absorber(Mutator):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._uses = use_counts(function)

    def rewrite(self, value: Value, var: Var) -> Value:
        if not (isinstance(value, View) and isinstance(value.source, Var) and self._uses[value.source] == 1):
            return value
        call = self.builder.lookup(value.source)
        if not isinstance(call, KernelCall) or stops_lifting(call) or value.type.shape is None:
            return value
        if len(call.kernel.stages) > 1 or not copied_load(call.kernel.stages[0]):
            return value
        kernel = in_callers_sizes(call)
        (stage,), (old,) = kernel.stages, kernel.outputs
        assert isinstance(stage, Stage)
        output = replace(old, shape=value.type.shape)
        axes = tuple(Axis(f"i{n}", extent) for n, extent in enumerate(output.shape))
        place = symbolic.unflatten(symbolic.flat_index(axes, output.shape), old.shape)
        stage = stage.inline_into(Stage(stage.name, (output,), axes, (old[place],)))
        if not all(map(is_affine, stage.loads[0].indices)):
            return value
        args = dict(zip(kernel.inputs, call.args, strict=True))
        kernel = with_stages(replace(kernel, outputs=(output,)), [stage])
        return KernelCall(kernel, tuple(args[x] for x in kernel.inputs), kernel.symbols, value.type)


@function_pass(level=1)
def absorb_views(function: Function, module: Module) -> Function:
    """A slice or permutation whose result is only split into more dimensions yields that shape itself.

    With no view in between, it can then fuse with its readers.
    """
    function = _Absorber(function).function(function)
    return replace(function, body=live_part(function.body))

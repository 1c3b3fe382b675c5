"""Reshape as a view."""

from __future__ import annotations

from tracetune.ir import symbolic
from tracetune.ir.graph.nodes import Function, KernelCall, Module, Value, Var, View
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import TensorType
from tracetune.ir.loop.kernel import Stage
from tracetune.ir.ops.markers import stops_lifting
from tracetune.ir.passes.kernels.access import copied_load
from tracetune.ir.passes.kernels.calls import in_callers_sizes
from tracetune.ir.passes.kernels.flat_order import flat_source
from tracetune.ir.passes.kinds import function_pass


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

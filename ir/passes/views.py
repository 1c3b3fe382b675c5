"""Reshape as a view."""

from __future__ import annotations

from dataclasses import replace

from tracetune.ir import symbolic
from tracetune.ir.graph.nodes import Block, Function, KernelCall, Module, Value, Var, View
from tracetune.ir.graph.operands import operands, use_counts
from tracetune.ir.graph.traverse import Mutator
from tracetune.ir.graph.types import TensorType
from tracetune.ir.loop.kernel import Stage
from tracetune.ir.ops.markers import stops_lifting
from tracetune.ir.passes.dead_code import live_part
from tracetune.ir.passes.kernels.access import copied_load, is_affine
from tracetune.ir.passes.kernels.calls import call_with_stages, in_callers_sizes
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
        self._read_once: set[Value] = set()

    def block(self, block: Block) -> None:
        own = block.bindings if block.dataflow else ()
        self._read_once = {binding.var for binding in own if self._uses[binding.var] == 1}
        super().block(block)
        self._read_once = set()

    def rewrite(self, value: Value, var: Var) -> Value:
        if not self._read_once.intersection(operands(value)):
            return value
        view = as_view(value) if isinstance(value, KernelCall) else value
        if not (isinstance(view, View) and view.source in self._read_once):
            return value
        producer = self.builder.lookup(view.source)
        if not isinstance(producer, KernelCall):
            return value
        if view is value:
            return _copy_in_shape(producer, view.type) or value
        # Kernels see flat memory, so the producer can write the block's output itself.
        return replace(producer, type=view.type)


def _copy_in_shape(call: KernelCall, type: TensorType) -> KernelCall | None:
    """A copying call with loops over the dimensions of `type`, if its indices then stay affine."""
    first, *others = call.kernel.stages
    if others or not copied_load(first) or stops_lifting(call) or type.shape is None:
        return None
    kernel = in_callers_sizes(call)
    (stage,), (old,) = kernel.stages, kernel.outputs
    assert isinstance(stage, Stage)
    output = replace(old, shape=type.shape)
    axes = tuple(Axis(f"i{n}", extent) for n, extent in enumerate(output.shape))
    place = symbolic.unflatten(symbolic.flat_index(axes, output.shape), old.shape)
    stage = stage.inline_into(Stage(stage.name, (output,), axes, (old[place],)))
    if not all(map(is_affine, stage.loads[0].indices)):
        return None
    return call_with_stages(
        KernelCall(replace(kernel, outputs=(output,)), call.args, kernel.symbols, type), [stage]
    )


@function_pass(level=1)
def absorb_views(function: Function, module: Module) -> Function:
    """Has a kernel yield its result in the shape that its only reader, a reshape, gives it.

    A slice or permutation can then fuse across a view that splits dimensions, and a block's output
    needs no copy.
    """
    function = _Absorber(function).function(function)
    return replace(function, body=live_part(function.body))

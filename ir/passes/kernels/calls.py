"""Changing the kernel of a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tracetune.ir import symbolic
from tracetune.ir.graph.nodes import KernelCall, Value
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.loop.kernel import Kernel, LoopStage, Stage
from tracetune.ir.passes.kernels.access import with_stages


def in_callers_sizes(call: KernelCall) -> Kernel:
    """The kernel of `call` in the symbols of the function around it."""
    if call.sizes == call.kernel.symbols:
        return call.kernel
    sizes = call.size_of_symbol
    return call.kernel.substitute(sizes, symbolic.in_order(symbolic.symbols_of(*call.sizes)))


def call_instead(call: KernelCall, kernel: Kernel, more: Mapping[Buffer, Value] | None = None) -> KernelCall:
    """A call of `kernel`, whose inputs and symbols are among those of the old kernel and `more`."""
    args = dict(zip(call.kernel.inputs, call.args, strict=True)) | dict(more or {})
    sizes = call.size_of_symbol
    return KernelCall(
        kernel, tuple(args[x] for x in kernel.inputs), tuple(sizes[x] for x in kernel.symbols), call.type
    )


def call_with_stages(
    call: KernelCall, stages: Sequence[Stage | LoopStage], more: Mapping[Buffer, Value] | None = None
) -> KernelCall:
    return call_instead(call, with_stages(call.kernel, stages), more)

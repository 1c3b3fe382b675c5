"""How an operator is defined. Its computation is the one source of its shape rule and its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracetune.base.errors import IRError
from tracetune.ir.graph.nodes import KernelCall, OpCall, Value
from tracetune.ir.graph.types import TensorType, TupleType, Type
from tracetune.ir.loop.define import define
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.loop.kernel import Kernel

if TYPE_CHECKING:
    from tracetune.ir.graph.builder import Builder

Definition = Callable[..., Buffer | Sequence[Buffer]]

OPERATORS: dict[str, Operator] = {}


@dataclass(frozen=True, eq=False)
class Operator:
    """Calling an operator makes an `OpCall` with its type inferred: `matmul(a, b)`.

    `legalize` returns the value of a call in terms of kernels or simpler operators.
    """

    name: str
    infer: Callable[[tuple[Type, ...], Mapping[str, Any]], Type]
    legalize: Callable[[Builder, OpCall], Value]

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def __call__(self, *args: Value, **attrs: Any) -> OpCall:
        try:
            return OpCall(self, args, attrs, self.infer(tuple(arg.type for arg in args), attrs))
        except IRError as error:
            raise IRError(f"{self.name}: {error}") from None


def operator(definition: Definition) -> Operator:
    """Decorates a compute definition that takes buffers by position and attributes by keyword."""
    name = definition.__name__.rstrip("_")

    @functools.lru_cache(maxsize=1024)
    def kernel_for(types: tuple[Type, ...], attrs: tuple[tuple[str, Any], ...]) -> Kernel:
        inputs = []
        for position, type in enumerate(types):
            if not isinstance(type, TensorType) or type.shape is None or type.dtype is None:
                raise IRError(f"operand {position} must be a tensor of known shape and dtype")
            inputs.append(Buffer(f"x{position}", type.shape, type.dtype))
        return define(functools.partial(definition, **dict(attrs)), inputs, name)

    def infer(types: tuple[Type, ...], attrs: Mapping[str, Any]) -> Type:
        return result_type(kernel_for(types, tuple(attrs.items())))

    def legalize(builder: Builder, call: OpCall) -> Value:
        kernel = kernel_for(tuple(arg.type for arg in call.args), tuple(call.attrs.items()))
        return KernelCall(kernel, call.args, kernel.symbols, result_type(kernel))

    return Operator(name, infer, legalize)


def result_type(kernel: Kernel) -> Type:
    types = tuple(TensorType(output.shape, output.dtype) for output in kernel.outputs)
    return types[0] if len(types) == 1 else TupleType(types)

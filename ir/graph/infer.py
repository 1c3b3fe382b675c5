"""Makers of nodes that infer their descriptions. Operators infer their own."""

from __future__ import annotations

from collections.abc import Iterable

from tracetune.base.errors import IRError
from tracetune.ir import symbolic
from tracetune.ir.graph import relations
from tracetune.ir.graph.nodes import Call, GlobalRef, KernelCall, MatchCast, ShapeOf, TupleItem, Value
from tracetune.ir.graph.types import ObjectType, ShapeType, TensorType, TupleType, Type
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.symbolic import Dim


def item(source: Value, index: int) -> TupleItem:
    if isinstance(source.type, ObjectType):
        return TupleItem(source, index, source.type)
    if not isinstance(source.type, TupleType):
        raise IRError(f"only a tuple has items, not {source.type}")
    if not 0 <= index < len(source.type.fields):
        raise IRError(f"a tuple of {len(source.type.fields)} has no item {index}")
    return TupleItem(source, index, source.type.fields[index])


def call(callee: Value, *args: Value) -> Call:
    types = tuple(arg.type for arg in args)
    return Call(callee, args, relations.call_type(callee.type, types, closed=isinstance(callee, GlobalRef)))


def match_cast(source: Value, type: Type) -> MatchCast:
    if relations.conflicts(source.type, type):
        raise IRError(f"match_cast can never succeed: {source.type} is not {type}")
    return MatchCast(source, type)


def shape_of(source: Value, contents: bool = False) -> ShapeOf:
    if not isinstance(source.type, (TensorType, ObjectType)):
        raise IRError(f"only a tensor has a shape, not {source.type}")
    tensor = source.type if isinstance(source.type, TensorType) else TensorType()
    if not contents:
        return ShapeOf(source, ShapeType(tensor.shape, tensor.rank))
    length = tensor.shape[0] if tensor.shape else None
    return ShapeOf(source, ShapeType(rank=length if isinstance(length, int) else None), contents)


def kernel_call(kernel: Kernel, *args: Value, sizes: Iterable[Dim] | None = None) -> KernelCall:
    """Without `sizes`, the kernel's symbols are read off the arguments' shapes."""
    if len(args) != len(kernel.inputs):
        raise IRError(f"{kernel.name} takes {len(kernel.inputs)} arguments, not {len(args)}")
    if sizes is None:
        expected = (TensorType(buffer.shape) for buffer in kernel.inputs)
        found = relations.match_symbols(expected, (arg.type for arg in args))
        if missing := [symbol.name for symbol in kernel.symbols if symbol not in found]:
            raise IRError(f"the arguments of {kernel.name} do not tell {', '.join(missing)}; pass sizes")
        sizes = (found[symbol] for symbol in kernel.symbols)
    sizes = tuple(sizes)
    if len(sizes) != len(kernel.symbols):
        raise IRError(f"{kernel.name} takes {len(kernel.symbols)} sizes, not {len(sizes)}")
    values = dict(zip(kernel.symbols, sizes, strict=True))
    for buffer, arg in zip(kernel.inputs, args, strict=True):
        count, shape = symbolic.substitute(buffer.size, values), relations.dims_of(arg.type)
        miscounted = shape is not None and relations.conflicts(
            ShapeType((count,)), ShapeType((symbolic.product(shape),))
        )
        if miscounted or relations.conflicts(TensorType(dtype=buffer.dtype), arg.type):
            raise IRError(f"{buffer.name} of {kernel.name} is {count} of {buffer.dtype}, not {arg.type}")
    return KernelCall(kernel, args, sizes, relations.substitute_type(result_type(kernel), values))


def result_type(kernel: Kernel) -> Type:
    """What a call returns, in the kernel's own symbols."""
    types = tuple(TensorType(output.shape, output.dtype) for output in kernel.outputs)
    return types[0] if len(types) == 1 else TupleType(types)

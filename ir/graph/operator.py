"""How an operator is defined. Its computation is the one source of its shape rule and its kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir.graph import relations
from tracetune.ir.graph.infer import result_type
from tracetune.ir.graph.nodes import KernelCall, OpCall, Value
from tracetune.ir.graph.types import ObjectType, TensorType, TupleType, Type
from tracetune.ir.loop.define import define
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.loop.kernel import Kernel
from tracetune.ir.symbolic import Symbol

if TYPE_CHECKING:
    from tracetune.ir.graph.builder import Builder

Definition = Callable[..., Buffer | Sequence[Buffer]]

OPERATORS: dict[str, Operator] = {}

_EXAMPLE_DTYPES = (DType.FLOAT32, DType.FLOAT64, DType.INT64, DType.UINT8, DType.INT8, DType.BOOL)
_MAX_EXAMPLE_RANK = 5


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
    def kernel_for(types: tuple[Type, ...], attrs: Attributes) -> Kernel:
        inputs = []
        for position, type in enumerate(types):
            if not isinstance(type, TensorType) or type.shape is None or type.dtype is None:
                raise IRError(
                    f"operand {position} must be a tensor of known rank and dtype, not {type}; "
                    "match_cast can tell them"
                )
            inputs.append(Buffer(f"x{position}", type.shape, type.dtype))
        return define(functools.partial(definition, **attrs.values), inputs, name)

    @functools.lru_cache(maxsize=1024)
    def type_for(types: tuple[Type, ...], attrs: Attributes) -> Type:
        return infer_by_example(lambda known: result_type(kernel_for(known, attrs)), types)

    def legalize(builder: Builder, call: OpCall) -> Value:
        kernel = kernel_for(tuple(arg.type for arg in call.args), Attributes(call.attrs))
        return KernelCall(kernel, call.args, kernel.symbols, result_type(kernel))

    return Operator(name, lambda types, attrs: type_for(types, Attributes(attrs)), legalize)


@dataclass(init=False, unsafe_hash=True)
class Attributes:
    """Attributes as a key. Python holds 1, 1.0 and True equal, and 0.0 and -0.0; this does not."""

    key: Hashable
    values: Mapping[str, Any] = field(compare=False)

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.key = tuple((name, exact_key(values[name])) for name in sorted(values))


def exact_key(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(exact_key, value))
    if not isinstance(value, Hashable):
        raise IRError(f"an attribute cannot be a {type(value).__name__}; use a tuple")
    return type(value), repr(value) if isinstance(value, (float, np.floating)) else value


def infer_by_example(infer: Callable[[tuple[Type, ...]], Type], types: tuple[Type, ...]) -> Type:
    """Extends a rule for fully described tensors to operands of unknown dtype, rank or sizes.

    The rule is tried on examples of what is unknown, and the result is what they all agree on.
    """
    tensors = {
        position: type if isinstance(type, TensorType) else TensorType()
        for position, type in enumerate(types)
        if isinstance(type, ObjectType) or (isinstance(type, TensorType) and None in (type.shape, type.dtype))
    }
    if not tensors:
        return infer(types)
    untyped = [position for position, tensor in tensors.items() if tensor.dtype is None]
    unranked = [position for position, tensor in tensors.items() if tensor.rank is None]
    known_dtypes = [type.dtype for type in types if isinstance(type, TensorType) and type.dtype]
    results: list[Type] = []
    refusals: list[IRError] = []
    for dtypes in _examples(untyped, list(dict.fromkeys([*known_dtypes, *_EXAMPLE_DTYPES]))):
        for ranks in _examples(unranked, range(_MAX_EXAMPLE_RANK + 1)):
            example, fresh = list(types), set[Symbol]()
            for position, tensor in tensors.items():
                sizes = tuple(Symbol("unknown") for _ in range(tensor.rank or ranks.get(position, 0)))
                fresh.update(sizes)
                shape = sizes if tensor.shape is None else tensor.shape
                example[position] = TensorType(shape, dtypes.get(position, tensor.dtype))
            try:
                results.append(relations.erase(infer(tuple(example)), fresh))
                break
            except IRError as error:
                refusals.append(error)
    if not results and not unranked:
        raise refusals[0]
    joined = functools.reduce(relations.join, results) if results else ObjectType()
    return _without_rank(joined) if unranked else joined


def _examples(positions: list[int], options: Sequence[Any]) -> Iterator[dict[int, Any]]:
    """Options for each position. Past the third, positions go together, which bounds the work."""
    for chosen in itertools.product(options, repeat=min(len(positions), 3)):
        yield {position: chosen[min(n, 2)] for n, position in enumerate(positions)}


def _without_rank(type: Type) -> Type:
    if isinstance(type, TupleType):
        return TupleType(tuple(map(_without_rank, type.fields)))
    return TensorType(dtype=type.dtype) if isinstance(type, TensorType) else type

"""A node as its converter sees it, and the table of converters."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tracetune.base.errors import ModelError
from tracetune.frontends.onnx import converters
from tracetune.frontends.onnx.sequences import TensorSequence
from tracetune.frontends.writer import Tensor, Writer
from tracetune.ir.symbolic import Dim

MICROSOFT = "com.microsoft"

Converter: TypeAlias = "Callable[[Node], Tensor | TensorSequence | Sequence[Tensor | None]]"

C = TypeVar("C", bound=Converter)

_CONVERTERS: dict[tuple[str, str], Converter] = {}


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it writes its nodes, which see the values around them."""

    op_types: tuple[str, ...]
    output_count: int
    write: Callable[[Sequence[Tensor]], list[Tensor]]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.write(inputs)


@dataclass(frozen=True)
class Node:
    """`attrs` includes the specification's defaults; lists are tuples, and tensors are arrays."""

    op_type: str
    opset: int
    inputs: tuple[Tensor | TensorSequence | None, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[str, ...]
    writer: Writer

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, TensorSequence):
            raise ModelError(f"input {position} is a sequence, which is unsupported here")
        return value

    @property
    def sequence(self) -> TensorSequence:
        if not isinstance(value := self.inputs[0], TensorSequence):
            raise ModelError("input 0 must be a sequence")
        return value

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in map(self.optional, range(len(self.inputs))) if tensor is not None]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output] != ""

    def attr(self, name: str) -> Any:
        if name not in self.attrs:
            raise ModelError(f"the attribute {name} is missing")
        return self.attrs[name]

    def choice(self, name: str, options: Sequence[Any], default: Any = None) -> Any:
        value = self.attrs.get(name, default)
        if value not in options:
            raise ModelError(f"{name}={value!r} is not supported; it may be {', '.join(map(str, options))}")
        return value

    def sizes(self, position: int, name: str = "") -> tuple[Dim, ...] | None:
        """Integers that come as an input or, in older opsets, as the attribute `name`."""
        if name in self.attrs:
            value = self.attrs[name]
            return value if isinstance(value, tuple) else (value,)
        tensor = self.optional(position)
        return None if tensor is None else self.writer.sizes(tensor)

    def required_sizes(self, position: int, name: str = "") -> tuple[Dim, ...]:
        sizes = self.sizes(position, name)
        return self.writer.sizes(self[position]) if sizes is None else sizes

    def size(self, position: int, name: str = "") -> Dim:
        sizes = self.required_sizes(position, name)
        if len(sizes) != 1:
            raise ModelError(f"input {position} must hold one value, not {len(sizes)}")
        return sizes[0]

    def refuse_inputs(self, **positions: int) -> None:
        for name, position in positions.items():
            if self.optional(position) is not None:
                raise ModelError(f"the input {name} is not supported")


def converts(*op_types: str, domain: str = "") -> Callable[[C], C]:
    def register(converter: C) -> C:
        _CONVERTERS.update({(domain, op_type): converter for op_type in op_types})
        return converter

    return register


@functools.cache
def all_converters() -> Mapping[tuple[str, str], Converter]:
    """The converters by domain and operator."""
    for module in pkgutil.iter_modules(converters.__path__):
        importlib.import_module(f"{converters.__name__}.{module.name}")
    return _CONVERTERS

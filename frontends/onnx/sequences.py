"""Sequences of tensors. They exist only while a model is imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracetune.base.errors import ModelError
from tracetune.frontends.writer import Tensor
from tracetune.ir.symbolic import Dim


@dataclass(frozen=True)
class TensorSequence:
    """`item` writes the tensor at a position from 0 to below `length`."""

    length: Dim
    item: Callable[[Dim], Tensor]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> TensorSequence:
        return TensorSequence(len(tensors), lambda position: tensors[fixed(position, "position")])

    def items(self) -> list[Tensor]:
        return [self.item(position) for position in range(fixed(self.length, "length"))]


def fixed(number: Dim, what: str) -> int:
    if not isinstance(number, int):
        raise ModelError(f"a sequence whose {what} is known only at run time is unsupported here")
    return number

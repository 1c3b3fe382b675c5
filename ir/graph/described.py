"""The shape and dtype of a tensor whose type tells both."""

from __future__ import annotations

from tracetune.base.dtypes import DType
from tracetune.ir.graph.nodes import Value
from tracetune.ir.graph.types import TensorType
from tracetune.ir.symbolic import Dim


def shape_of(x: Value) -> tuple[Dim, ...]:
    assert isinstance(x.type, TensorType) and x.type.shape is not None
    return x.type.shape


def dtype_of(x: Value) -> DType:
    assert isinstance(x.type, TensorType) and x.type.dtype is not None
    return x.type.dtype


def is_described(x: Value) -> bool:
    """Whether `shape_of` and `dtype_of` apply."""
    return isinstance(x.type, TensorType) and x.type.shape is not None and x.type.dtype is not None

"""Structural information: what is known of a value. `None` stands for unknown, and is not checked."""

from __future__ import annotations

from dataclasses import dataclass

from tracetune.base.dtypes import DType
from tracetune.ir.symbolic import Dim


class Type:
    """Base class of the descriptions."""

    def __str__(self) -> str:
        from tracetune.ir.script.spelling import show_type

        return show_type(self)


@dataclass(frozen=True)
class ObjectType(Type):
    """Anything at all."""


@dataclass(frozen=True)
class TensorType(Type):
    """`rank` follows from `shape` where that is known."""

    shape: tuple[Dim, ...] | None = None
    dtype: DType | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
            object.__setattr__(self, "rank", len(self.shape))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", DType.of(self.dtype))


@dataclass(frozen=True)
class ShapeType(Type):
    """A list of sizes. `rank` follows from `dims` where those are known."""

    dims: tuple[Dim, ...] | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.dims is not None:
            object.__setattr__(self, "dims", tuple(self.dims))
            object.__setattr__(self, "rank", len(self.dims))


@dataclass(frozen=True)
class ScalarType(Type):
    """A number. An integer may have a symbolic `value`."""

    dtype: DType | None = None
    value: Dim | None = None


@dataclass(frozen=True)
class TupleType(Type):
    fields: tuple[Type, ...]


@dataclass(frozen=True)
class FunctionType(Type):
    params: tuple[Type, ...] | None = None
    result: Type = ObjectType()
    pure: bool = True

"""A function's code while it is being lowered, and what is known of its values."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from tracetune.base.dtypes import DType
from tracetune.codegen.program.memory import Launch, Run
from tracetune.codegen.program.sizes import Sizes
from tracetune.ir import symbolic
from tracetune.ir.graph.types import ObjectType, ScalarType, ShapeType, TensorType, Type
from tracetune.ir.symbolic import Dim
from tracetune.runtime import instructions as vm
from tracetune.runtime.values import scalar_word


@dataclass(frozen=True)
class Known:
    """A value. Its `type` is proved or checked, never just declared.

    It is in a `register` unless the rest says all: then it gets one only if something needs that.
    `elements` is where a constant or a view has its elements.
    """

    type: Type
    register: vm.Register | None = None
    elements: vm.Register | vm.Weight | None = None
    items: tuple[Known, ...] | None = None
    number: float | None = None


class Draft:
    """Kernel calls are held back while the sizes and checks of later ones move ahead of them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sizes = Sizes(name)
        self.code: list[vm.Instruction | Run] = []
        self.launches: list[Launch] = []
        self._registers = itertools.count()
        self._labels = itertools.count()

    def register(self) -> vm.Register:
        return vm.Register(next(self._registers))

    def label(self) -> int:
        return next(self._labels)

    def unknown(self) -> Known:
        return Known(ObjectType(), self.register())

    def emit(self, instruction: vm.Instruction) -> None:
        self.code += self.sizes.take()
        if self.launches:
            self.code.append(Run(tuple(self.launches)))
            self.launches = []
        self.code.append(instruction)

    def box(self, value: Known) -> vm.Register:
        """A register that holds `value`."""
        if value.register is not None:
            return value.register
        target, sizes = self.register(), self.sizes
        match value.type:
            case _ if value.items is not None:
                self.emit(vm.MakeTuple(target, tuple(map(self.box, value.items))))
            case TensorType(tuple(shape), dtype) if value.elements is not None:
                count = sizes.of(symbolic.product(shape))
                self.emit(
                    vm.MakeView(target, value.elements, dtype and dtype.value, sizes.all_of(shape), count)
                )
            case ShapeType(tuple(dims)):
                self.emit(vm.MakeShape(target, sizes.all_of(dims)))
            case ScalarType(DType() as dtype, dim):
                self.emit(vm.MakeScalar(target, dtype.value, self._word(dtype, dim, value.number)))
            case _:
                raise AssertionError(f"too little is known of {value}")
        return target

    def _word(self, dtype: DType, dim: Dim | None, number: float | None) -> vm.Size:
        if dim is None:
            return scalar_word(np.asarray(number).astype(dtype.numpy).flat[0])
        low, high = map(int, dtype.limits)
        if dtype is not DType.INT64:
            self.sizes.require(dim, ">=", low, f"a scalar of {dtype}")
        if dtype.bits < 64:
            self.sizes.require(dim, "<=", high, f"a scalar of {dtype}")
        return self.sizes.of(dim - 2**64 if isinstance(dim, int) and dim > vm.SIZE_RANGE[-1] else dim)

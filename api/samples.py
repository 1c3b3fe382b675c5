"""Example inputs of a model, on which builds are compared."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tracetune.base.errors import InputError
from tracetune.ir.graph import relations
from tracetune.ir.graph.nodes import Module
from tracetune.ir.symbolic import Symbol
from tracetune.npz import read_npz
from tracetune.runtime.arguments import in_order
from tracetune.runtime.model import Model

SampleSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Samples:
    """From an `.npz` file, arrays by name, or a list of those. One more leading axis also makes a list.

    `sizes` are those of the model's symbolic axes in the first sample.
    """

    def __init__(self, source: SampleSource, module: Module) -> None:
        given = read_npz(source) if isinstance(source, (str, os.PathLike)) else source
        groups = [given] if isinstance(given, Mapping) else given
        if not isinstance(groups, Sequence) or not all(isinstance(group, Mapping) for group in groups):
            raise InputError("the inputs must be an .npz file, a dict of arrays by name, or a list of dicts")
        names = [param.name for param in module.main.params]
        shapes = [relations.dims_of(param.type) or () for param in module.main.params]
        self._calls: list[Sequence[Any]] = []
        for group in groups:
            arrays = in_order("the model", names, (), group)
            is_stacked = all(np.ndim(x) == len(shape) + 1 for x, shape in zip(arrays, shapes, strict=True))
            if is_stacked and len(set(map(len, arrays))) > 1:
                raise InputError("the inputs hold different numbers of samples")
            self._calls += zip(*arrays, strict=True) if is_stacked and arrays else [arrays]
        if not self._calls:
            raise InputError("the inputs hold no sample")
        self.sizes = {
            dim: size
            for shape, array in zip(shapes, self._calls[0], strict=True)
            for dim, size in zip(shape, np.shape(array), strict=False)
            if isinstance(dim, Symbol)
        }

    def run(self, model: Model, *more: np.ndarray) -> list[np.ndarray]:
        """Every output for every sample."""
        results = (model(*arrays, *more) for arrays in self._calls)
        return [
            np.asarray(x) for result in results for x in (result if isinstance(result, tuple) else [result])
        ]

"""What is benchmarked: an ONNX file and the inputs to time it on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Prepared:
    path: Path
    # Each set of inputs is a row of the table, under its label. One artifact serves them all.
    inputs: Mapping[str, Arrays]
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The right outputs, where ONNX Runtime's cannot be taken on trust.
    expected: Callable[[Arrays], list[np.ndarray]] | None = None
    # The largest error allowed, as a share of the largest output.
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Case:
    name: str
    # Is given a temporary folder.
    prepare: Callable[[Path], Prepared]

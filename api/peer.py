"""ONNX Runtime, as something to compare with. Nothing that tracetune builds depends on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracetune.base.errors import UsageError
from tracetune.base.target import host


def onnxruntime_session(model: str | os.PathLike[str] | bytes, threads: int) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UsageError("the comparison needs ONNX Runtime: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if not host().features & {"avx512vnni", "avxvnni"}:
        # Without VNNI, its default product of uint8 and int8 saturates.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference as a share of the largest expected value; infinite if shapes or NaNs differ."""
    if [np.shape(array) for array in outputs] != [np.shape(array) for array in expected]:
        return np.inf
    worst = 0.0
    for arrays in zip(outputs, expected, strict=True):
        ours, theirs = (np.asarray(array, np.float64) for array in arrays)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return np.inf
        scale = np.abs(theirs[finite]).max(initial=0) or 1
        worst = max(worst, float(np.abs(ours[finite] - theirs[finite]).max(initial=0) / scale))
    return worst

"""PyTorch's tensors and element types as NumPy's and ours, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracetune.base.dtypes import DType
from tracetune.base.errors import ModelError

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise ModelError(f"the element type {dtype} is not supported")
    return _DTYPES[dtype]


def as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Shares the memory of a dense tensor on the CPU."""
    if tensor.is_meta or tensor.layout is not torch.strided:
        raise ModelError("a tensor must be dense and hold data")
    dtype = dtype_of(tensor.dtype)
    if dtype is DType.BFLOAT16:
        return tensor.detach().view(torch.uint16).numpy(force=True).view(dtype.numpy)
    return tensor.numpy(force=True)


def as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    if array.dtype.name == DType.BFLOAT16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)

"""Calling `torch.export`, and remembering the names of the symbolic sizes, which it forgets."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch.export import Dim, ExportedProgram
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.fx.experimental import _config
from torch.utils import _pytree as pytree

from tracetune.base.errors import UsageError

# For the position of an input among all, the names of its axes.
AxisNames: TypeAlias = dict[int, dict[int, str]]


@contextmanager
def keeping_sizes_symbolic() -> Iterator[None]:
    """PyTorch would otherwise fix an example's size of 1, and the length of a recurrent layer's input."""
    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        register_lstm_while_loop_decomposition(),
        register_gru_while_loop_decomposition(),
    ):
        yield


def export(module: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> tuple[ExportedProgram, AxisNames]:
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, (tuple, list, Mapping)):
        raise UsageError(
            f"example_inputs must be a tensor, a tuple or a dict of arguments, not {type(inputs).__name__}"
        )
    given = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    # One tensor in two places would be traced as a single input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().contiguous().clone(), given)
    specs = pytree.tree_map_only(str, lambda _: Dim.DYNAMIC, dynamic_shapes)
    with keeping_sizes_symbolic():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=specs)
    named = inspect.signature(module.forward).bind(*args, **kwargs).arguments | kwargs
    found: dict[int, dict[int, str]] = {}
    _find_names(named if isinstance(dynamic_shapes, Mapping) else list(named.values()), dynamic_shapes, found)
    leaves = pytree.tree_leaves((args, kwargs))
    return program, {position: found[id(x)] for position, x in enumerate(leaves) if id(x) in found}


def _find_names(value: Any, spec: Any, found: dict[int, dict[int, str]]) -> None:
    """Walks an argument and its description, which `torch.export` has found to agree."""
    if isinstance(value, torch.Tensor):
        dims = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
        names = {axis: dim if isinstance(dim, str) else getattr(dim, "__name__", "") for axis, dim in dims}
        found[id(value)] = {axis: name for axis, name in names.items() if name.isidentifier()}
    elif isinstance(spec, Mapping) and isinstance(value, Mapping):
        for key in spec.keys() & value.keys():
            _find_names(value[key], spec[key], found)
    elif isinstance(spec, Sequence) and not isinstance(spec, str):
        parts, _ = pytree.tree_flatten(value, is_leaf=lambda part: part is not value)
        for part, own in zip(parts, spec, strict=False):
            _find_names(part, own, found)

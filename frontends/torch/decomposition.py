"""Which operators PyTorch is asked to write in terms of others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from tracetune.frontends.torch.node import converter_for


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    core = torch.export.default_decompositions().materialize()
    # Outside the core set PyTorch also has rules in terms of its primitives, some of which we convert.
    others = {
        op: rule
        for op, rule in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable and op not in core
    }
    return {op: rule for op, rule in (others | core).items() if not converter_for(op)}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A rule for every operator that has one and no converter. Whole layers fuse best left whole."""
    return dict(_table())

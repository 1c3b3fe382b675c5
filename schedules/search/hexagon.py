"""Where Hexagon's costs differ from those of the generic core. A cycle stands for a packet."""

from __future__ import annotations

from tracetune.base.dtypes import DType
from tracetune.base.target import Target
from tracetune.schedules.records import Block
from tracetune.schedules.search.profile import Access, Profile

# Taking a vector of float multipliers apart for fixed-point arithmetic, and a division for an address.
_MULTIPLIERS, _BLOCKED_ADDRESS = 20, 5


def operation_price(block: Block, facts: Profile, target: Target) -> float:
    """How many instructions' worth one of the stage's vector operations is."""
    if block.intrinsic:
        # With signed bytes in the vector, a dot product takes both multipliers.
        return 2 if block.intrinsic.description.inputs[-1].dtype is DType.INT8 else 1
    reads_floats = any(
        target.is_scalar(access.buffer.dtype) and not access.buffer.constant and access.buffer.size != 1
        for access in facts.reads
    )
    return facts.lanes if reads_floats or target.is_scalar(facts.write.buffer.dtype) else 1


def vector_price(access: Access, facts: Profile, target: Target) -> float:
    """In loads, for a vector of neighbouring elements."""
    if target.is_scalar(facts.write.buffer.dtype):
        return facts.lanes / 2
    return _MULTIPLIERS if target.is_scalar(access.buffer.dtype) else 1


def scalar_price(access: Access, facts: Profile, rows_axis: int | None, rows: float) -> float:
    """In loads, for one row's element. Rows that straddle the blocks of a packed weight are dear."""
    is_blocked = sum(rows_axis in dict(terms) for terms in access.dims) > 1
    return _BLOCKED_ADDRESS if is_blocked and facts.lanes % rows else 1

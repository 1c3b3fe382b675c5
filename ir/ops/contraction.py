"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from tracetune.base.dtypes import DType
from tracetune.base.errors import IRError
from tracetune.ir.graph.operator import operator
from tracetune.ir.loop.define import compute, reduce, require
from tracetune.ir.loop.expr import Buffer, Expr
from tracetune.ir.ops.broadcast import broadcast_indices, broadcast_shapes
from tracetune.ir.ops.scalars import converted, wide_type
from tracetune.ir.ops.sizes import require_rank, require_shape
from tracetune.ir.symbolic import Axis


@operator
def matmul(a: Buffer, b: Buffer) -> Buffer:
    """As in NumPy: leading dimensions broadcast, and a vector stands for a row or a column."""
    dtype = common_type([a, b])
    return converted(matrix_product(a, b, wide_type(dtype)), dtype)


@operator
def add_short_product(y: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """`y + a @ b` for a matrix `b` of a few rows. The sum is written out, so it can be an epilogue."""
    require_rank(y.shape, 1)
    if b.rank != 2 or not isinstance(terms := b.shape[0], int):
        raise IRError(f"the right operand must be a matrix with a fixed number of rows, not {b.shape}")
    require_shape((*a.shape, b.shape[1]), (*y.shape[:-1], terms, y.shape[-1]), "the product")
    return compute(y.shape, lambda *i: sum((a[*i[:-1], k] * b[k, i[-1]] for k in range(terms)), y[i]), "sum")


def matrix_product(a: Buffer, b: Buffer, accumulator: DType) -> Buffer:
    require_rank(a.shape, 1, "the left operand")
    require_rank(b.shape, 1, "the right operand")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    depth = b.shape[-2:][0]
    require(a.shape[-1], "==", depth, "the inner sizes of a matrix product differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def term(*indices: Axis) -> Expr:
        outer, (*inner, k) = indices[: len(batch)], indices[len(batch) :]
        left = a[*broadcast_indices(a.shape[:-2], outer), *inner[: len(rows)], k]
        right = b[*broadcast_indices(b.shape[:-2], outer), k, *inner[len(rows) :]]
        return left.astype(accumulator) * right.astype(accumulator)

    extent = depth if isinstance(depth, int) else a.shape[-1]
    return reduce("sum", (*batch, *rows, *columns), (extent,), term, "matmul")


def common_type(operands: Sequence[Buffer]) -> DType:
    dtypes = dict.fromkeys(operand.dtype for operand in operands)
    if len(dtypes) != 1:
        raise IRError(f"the operands must have one type, not {' and '.join(dtypes)}")
    return operands[0].dtype

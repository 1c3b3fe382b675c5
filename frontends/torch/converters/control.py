"""`torch.cond` and `torch.while_loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tracetune.base.dtypes import DType
from tracetune.frontends.control import Step, branch, iterate
from tracetune.frontends.torch.node import Node, converts
from tracetune.frontends.writer import Operand, Tensor
from tracetune.ir.ops.sizes import ENDLESS

Subgraph: TypeAlias = Callable[[Sequence[Any]], list[Tensor]]


@converts("cond")
def _conditional(
    node: Node, condition: Operand, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]
) -> list[Tensor]:
    return branch(node.tensor(condition, DType.BOOL), lambda: then(operands), lambda: otherwise(operands))


@converts("while_loop")
def _while(
    node: Node, test: Subgraph, body: Subgraph, carried: Sequence[Operand], others: Sequence[Any]
) -> list[Tensor]:
    initial = [x if isinstance(x, Tensor) else node.tensor(x, DType.INT64) for x in carried]

    def step(_: Tensor, state: Sequence[Tensor]) -> Step:
        new = body([*state, *others])
        return Step(new, proceed=test([*new, *others])[0])

    def loop() -> list[Tensor]:
        return iterate(node.writer, ENDLESS, initial, step)[0]

    return branch(test([*initial, *others])[0], loop, lambda: initial)

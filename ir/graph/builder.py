"""Building function bodies in normal form."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracetune.ir.graph.nodes import Binding, Block, Body, Value, Var


class Builder:
    """Collects the bindings of one body."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._bindings: list[Binding] = []
        self._outputs: list[Var] = []

    def emit(self, value: Value, name: str = "v") -> Var:
        var = Var(name, value.type)
        self._bindings.append(Binding(var, value))
        return var

    def output(self, *variables: Var) -> None:
        """Makes variables of the open dataflow block visible after it."""
        self._outputs += variables

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        self._close_block(dataflow=False)
        yield
        self._close_block(dataflow=True)

    def finish(self, result: Value) -> Body:
        self._close_block(dataflow=False)
        return Body(tuple(self._blocks), result)

    def _close_block(self, dataflow: bool) -> None:
        if self._bindings:
            self._blocks.append(Block(tuple(self._bindings), dataflow, tuple(self._outputs)))
        self._bindings, self._outputs = [], []

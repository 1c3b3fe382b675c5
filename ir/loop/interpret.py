"""Runs explicit loops one statement at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tracetune.base.errors import IRError
from tracetune.ir.loop import expr, stmt
from tracetune.ir.loop.arithmetic import Array, compute_nodes, dim_value
from tracetune.ir.loop.expr import Buffer, Expr, Load
from tracetune.ir.loop.grid import gather
from tracetune.ir.symbolic import Symbol


class TooManySteps(Exception):
    """Explicit loops took more steps than the caller was willing to wait for."""


class Interpreter:
    """Reads and writes the arrays in `memory`. All sizes must be constants."""

    def __init__(self, memory: Mapping[Buffer, Array], most_steps: float = math.inf) -> None:
        self._steps_left = most_steps
        self._memory = dict(memory)
        self._symbols: dict[Symbol, int] = {}
        self._nodes: dict[Expr, list[Expr]] = {}

    def run(self, body: stmt.Body) -> None:
        for statement in body:
            self._steps_left -= 1
            if self._steps_left < 0:
                raise TooManySteps
            match statement:
                case stmt.Store(target, value):
                    self._store(target, self._value(value))
                case stmt.For(axis, inner):
                    for step in range(dim_value(axis.extent, self._symbols)):
                        self._symbols[axis] = step
                        self.run(inner)
                case stmt.While(condition, inner):
                    while self._value(condition):
                        self.run(inner)
                case stmt.If(condition, inner, otherwise):
                    self.run(inner if self._value(condition) else otherwise)
                case stmt.Let(symbol, value, inner):
                    self._symbols[symbol] = int(self._value(value))
                    self.run(inner)
                case stmt.Allocate(buffer, inner):
                    shape = [dim_value(dim, self._symbols) for dim in buffer.shape]
                    self._memory[buffer] = np.zeros(shape, buffer.dtype.numpy)
                    self.run(inner)
                case _:
                    raise IRError(f"cannot evaluate a {type(statement).__name__} statement")

    def _store(self, target: Load, value: Array) -> None:
        data = self._memory[target.buffer]
        position = tuple(
            int(self._value(index) if isinstance(index, Expr) else dim_value(index, self._symbols))
            for index in target.indices
        )
        if not all(0 <= index < extent for index, extent in zip(position, data.shape, strict=True)):
            raise IRError(
                f"a store to {target.buffer.name}{list(position)} is outside its shape {data.shape}"
            )
        data[position] = value

    def _value(self, root: Expr) -> Any:
        if root not in self._nodes:
            self._nodes[root] = list(expr.walk(root))
        return compute_nodes(self._nodes[root], [root], self._symbols, self._load)[0]

    def _load(self, load: Load, values: Mapping[Expr, Array]) -> Array:
        return gather(self._memory[load.buffer], load, self._symbols, values)

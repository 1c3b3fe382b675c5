"""Instruments that time passes, show their results and check them."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from tracetune.ir.graph.nodes import Module
from tracetune.ir.passes.context import Instrument


@dataclass
class Timer(Instrument):
    """`times` lists each pass that has run with its seconds. `str()` makes a table of them."""

    times: list[tuple[str, float]] = field(default_factory=list)
    _starts: list[float] = field(default_factory=list, repr=False)

    def before(self, name: str, module: Module) -> None:
        self._starts.append(time.perf_counter())

    def after(self, name: str, module: Module) -> None:
        self.times.append((name, time.perf_counter() - self._starts.pop()))

    def __str__(self) -> str:
        return "\n".join(f"{seconds * 1e3:9.1f} ms  {name}" for name, seconds in self.times)

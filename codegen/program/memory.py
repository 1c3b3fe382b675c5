"""The memory plan: tensors that live only between kernels share one workspace.

Placing is done once, by best fit at typical sizes. What is kept of it is which block lies above
which, so the offsets that shape functions work out from that are right for all sizes.

Within a budget, a block that falls free is kept for the next tensor of its size. Each thread then
writes the lines that it wrote before, rather than taking them from another core's cache.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Container
from dataclasses import dataclass, field, replace

from tracetune.codegen.program.sizes import Sizes
from tracetune.runtime import instructions as vm
from tracetune.runtime.native import ALIGNMENT

# What is kept: at most so many bytes, and so many times the largest tensor.
_KEPT_BYTES, _KEPT_TENSORS = 16 << 20, 4


@dataclass(frozen=True, eq=False)
class Need:
    """Memory for a tensor or for scratch. `bytes` is a multiple of the alignment."""

    bytes: vm.Size
    typical_bytes: int
    allocation: vm.Allocate | None = None


@dataclass(frozen=True)
class Launch:
    """A kernel call whose outputs are still registers."""

    call: vm.CallKernel
    outputs: tuple[Need, ...]
    scratch: Need
    scratch_per_thread: vm.Size


@dataclass(frozen=True)
class Run:
    """Launches in a row. Every size that they need is known before the first."""

    launches: tuple[Launch, ...]


def plan(run: Run, escaping: Container[vm.Register], sizes: Sizes) -> list[vm.Instruction]:
    """The code for `run`. Registers that are used outside it get memory of their own."""
    last_use = {
        operand.place: number
        for number, launch in enumerate(run.launches)
        for operand in launch.call.outputs + launch.call.inputs
    }
    largest = max((need.typical_bytes for launch in run.launches for need in launch.outputs), default=0)
    arena = _Arena(min(_KEPT_BYTES, _KEPT_TENSORS * largest))
    blocks: dict[object, _Block] = {}
    for number, launch in enumerate(run.launches):
        for operand, need in zip(launch.call.outputs, launch.outputs, strict=True):
            if operand.place not in escaping:
                blocks[operand.place] = arena.place(need)
        if launch.scratch_per_thread != 0 or launch.scratch.bytes != 0:
            # The thread count is not known yet, so scratch that depends on it must be free to grow.
            blocks[launch.scratch] = arena.place(launch.scratch, on_top=launch.scratch_per_thread != 0)
            arena.release(blocks[launch.scratch])
        for place in dict.fromkeys(operand.place for operand in launch.call.outputs + launch.call.inputs):
            if place in blocks and last_use[place] == number:
                arena.free(blocks[place])

    shared = arena.resolve(sizes)
    per_thread = _largest(sizes, [launch.scratch_per_thread for launch in run.launches])
    code = [*sizes.take(), *([vm.Reserve(shared, per_thread)] if blocks else [])]

    def placed(operands: tuple[vm.Operand, ...]) -> tuple[vm.Operand, ...]:
        return tuple(replace(o, place=blocks[o.place].place) if o.place in blocks else o for o in operands)

    for launch in run.launches:
        call = launch.call
        code += [n.allocation for n in launch.outputs if n.allocation and n.allocation.target in escaping]
        scratch = blocks[launch.scratch].place if launch.scratch in blocks else None
        code.append(replace(call, inputs=placed(call.inputs), outputs=placed(call.outputs), scratch=scratch))
    return code


@dataclass(eq=False)
class _Block:
    bytes: vm.Size
    start: int
    stop: int
    # Its neighbours among the live blocks, and every block that has been directly below it.
    lower: _Block | None = None
    upper: _Block | None = None
    rests_on: list[_Block] = field(default_factory=list)
    place: vm.Workspace = field(default_factory=lambda: vm.Workspace(0))

    @property
    def length(self) -> int:
        return self.stop - self.start


class _Arena:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._kept: dict[vm.Size, list[_Block]] = {}  # by size, the longest unused size first
        self._top = _Block(0, 0, 0)
        self._blocks: list[_Block] = []
        self._gaps: list[tuple[int, int]] = []  # (length, start), sorted
        self._below_gap: dict[int, _Block] = {}

    def place(self, need: Need, on_top: bool = False) -> _Block:
        if not on_top and (same := self._kept.get(need.bytes)):
            self._budget += same[-1].length
            return same.pop()
        length = max(need.typical_bytes, ALIGNMENT)
        fit = bisect.bisect_left(self._gaps, (length, 0))
        lower = self._top if on_top or fit == len(self._gaps) else self._below_gap[self._gaps[fit][1]]
        upper = lower.upper
        block = _Block(need.bytes, lower.stop, lower.stop + length, rests_on=[lower])
        self._unlink(lower)
        self._link(lower, block)
        self._link(block, upper)
        if upper:
            upper.rests_on.append(block)
        self._blocks.append(block)
        return block

    def free(self, block: _Block) -> None:
        self._kept[block.bytes] = [*self._kept.pop(block.bytes, ()), block]
        self._budget -= block.length
        while self._budget < 0:
            for unused in self._kept.pop(next(iter(self._kept))):
                self._budget += unused.length
                self.release(unused)

    def release(self, block: _Block) -> None:
        lower, upper = block.lower, block.upper
        assert lower is not None
        self._unlink(lower)
        self._unlink(block)
        self._link(lower, upper)

    def resolve(self, sizes: Sizes) -> vm.Size:
        """Gives each block its place, and returns the size of the whole."""
        ends: dict[_Block, vm.Size] = {}
        for block in sorted(self._blocks, key=lambda block: block.start):
            offset = _largest(sizes, [ends.get(lower, 0) for lower in block.rests_on])
            block.place = vm.Workspace(offset)
            ends[block] = sizes.apply("+", offset, block.bytes)
        covered = set(itertools.chain.from_iterable(block.rests_on for block in self._blocks))
        return _largest(sizes, [end for block, end in ends.items() if block not in covered])

    def _link(self, lower: _Block, upper: _Block | None) -> None:
        lower.upper = upper
        if upper is None:
            self._top = lower
            return
        upper.lower = lower
        if upper.start > lower.stop:
            bisect.insort(self._gaps, (upper.start - lower.stop, lower.stop))
            self._below_gap[lower.stop] = lower

    def _unlink(self, lower: _Block) -> None:
        if lower.upper and lower.upper.start > lower.stop:
            del self._gaps[bisect.bisect_left(self._gaps, (lower.upper.start - lower.stop, lower.stop))]


def _largest(sizes: Sizes, candidates: list[vm.Size]) -> vm.Size:
    result: vm.Size = max((size for size in candidates if isinstance(size, int)), default=0)
    for slot in dict.fromkeys(size for size in candidates if not isinstance(size, int)):
        result = slot if result == 0 else sizes.apply("max", result, slot)
    return result

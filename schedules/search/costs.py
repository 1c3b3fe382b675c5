"""An analytic model of what each block of a static schedule costs. It reads records, and lowers nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracetune.ir import symbolic
from tracetune.ir.loop.expr import Buffer, Expr
from tracetune.ir.loop.kernel import Stage
from tracetune.ir.loop.stmt import LoopKind
from tracetune.schedules.records import Block, Layout, Loop
from tracetune.schedules.search import hexagon
from tracetune.schedules.search.profile import Access, Profile, profile
from tracetune.schedules.state import ScheduleState

Dims = tuple[tuple[tuple[int, int], ...], ...]

# A generic core, in cycles and in bytes a cycle.
_PORTS = 2
_LATENCY = 5  # with one to spare: loads are never quite on time
_GATHER, _TRANSPOSED_LOAD, _STRIDED_LOAD = 40, 6, 3
_TILE_ENTRY, _ACROSS_LANES, _TASK_ENTRY, _FORK_AND_JOIN = 10, 10, 20, 3000
_L2_BANDWIDTH, _L3_BANDWIDTH, _MEMORY_BANDWIDTH = 32, 10, 6
_CORE_TO_CORE_BANDWIDTH = 4
_USABLE_CACHE = 0.8


class Level(NamedTuple):
    """A loop around a block: its iterations, all iterations down to it, and what one of them covers."""

    loop: Loop | None
    trips: float
    runs: float
    cover: list[float]


@dataclass(slots=True)
class BlockCost:
    """Cycles and bytes are totals over all threads. `speedup` is what the threads divide them by."""

    facts: Profile
    levels: list[Level]
    footprints: list[float]
    rows: float
    vectors: float
    unroll: float
    steps: float
    across_lanes: bool
    prefetches: bool
    tasks: float
    speedup: float
    compute: float
    from_l2: float
    from_l3: float
    weights: float
    crossing: float

    @property
    def cycles(self) -> float:
        transfers = self.from_l2 / _L2_BANDWIDTH, self.from_l3 / _L3_BANDWIDTH
        streamed = self.weights / _MEMORY_BANDWIDTH
        busy = max(self.compute, *transfers, streamed) + 0.15 * transfers[0] + 0.4 * transfers[1]
        waiting = streamed * (0.1 if self.prefetches else 0.6) + self.crossing / _CORE_TO_CORE_BANDWIDTH
        return (busy + waiting) / self.speedup


class Costs(NamedTuple):
    blocks: list[BlockCost]
    overhead: float

    @property
    def cycles(self) -> float:
        return sum(block.cycles for block in self.blocks) + self.overhead


def costs(schedule: ScheduleState, threads: int) -> Costs:
    return _costs(schedule, len(schedule.calls), threads)


@functools.lru_cache(maxsize=1)
def _costs(schedule: ScheduleState, version: int, threads: int) -> Costs:
    model = _Model(schedule, threads)
    blocks = [model.cost(block) for block in schedule.blocks if isinstance(block.stage, Stage)]
    return Costs(blocks, _TILE_ENTRY + sum(model.forks.values()))


class _Model:
    def __init__(self, schedule: ScheduleState, threads: int) -> None:
        self.schedule, self.threads = schedule, threads
        self.sites = schedule.sites()
        self.forks: dict[Loop, float] = {}
        self.producers = {output: block for block in schedule.blocks for output in block.stage.outputs}
        self._levels: dict[Block, list[Level]] = {}

    def facts(self, block: Block) -> Profile:
        assert isinstance(block.stage, Stage)
        return profile(block.stage, self.schedule.target)

    def levels(self, block: Block) -> list[Level]:
        """The whole kernel, then each loop around the block's expression."""
        if block in self._levels:
            return self._levels[block]
        levels = self._outer_levels(block)
        _, _, count, cover = levels[-1]
        for loop in block.loops:
            inner, trips, share = cover, 1.0, 1.0
            for axis, step in loop.steps:
                if cover[axis] > step:
                    inner = list(cover) if inner is cover else inner
                    inner[axis] = step
                    trips *= math.ceil(cover[axis] / step)
                    share *= cover[axis] / step
            if trips > 1 or loop in self.sites:
                count, cover = count * share, inner
                levels.append(Level(loop, trips, count, cover))
        self._levels[block] = levels
        return levels

    def _outer_levels(self, block: Block) -> list[Level]:
        if block.site is None:
            return [Level(None, 1, 1, list(self.facts(block).extents))]
        source, follow = self._source(block)
        levels = []
        for loop, trips, count, cover in self.levels(source):
            levels.append(Level(loop, trips, count, follow(cover)))
            if loop is block.site:
                break
        return levels

    def _source(self, block: Block) -> tuple[Block, Callable[[list[float]], list[float]]]:
        """The block that a placed block works for, and what it covers when that one covers so much."""
        assert block.site is not None
        extents = self.facts(block).extents
        if block.trails:
            source = block.site.block
            access = next(a for a in self.facts(block).reads if a.buffer in source.stage.outputs)
            dims = tuple(((access.bare.index(axis), 1),) for axis in range(len(access.bare)))
            return source, functools.partial(_needed, dims, (0,) * len(dims), extents)
        source = self.schedule.consumers(block)[0]
        dims, spreads = _reach(self.facts(source), block.stage.outputs)
        return source, functools.partial(_needed, dims, spreads, extents)

    def _share(self, block: Block, parallel: Loop) -> list[float]:
        """What one thread covers: each takes a contiguous run of the parallel loop."""
        if parallel.block is not block:
            source, follow = self._source(block)
            return follow(self._share(source, parallel))
        cover: list[float] = list(self.facts(block).extents)
        left: float = self.threads
        for axis, step in parallel.steps:
            parts = min(left, math.ceil(cover[axis] / step))
            cover[axis], left = cover[axis] / parts, left / parts
        return cover

    def _exchange(self, block: Block, levels: list[Level]) -> tuple[float, float]:
        """The bytes of weights that the threads stream, and those of activations that change cores.

        Between kernels, each thread is taken to hold its own run of every tensor's leading dimension.
        """
        facts = self.facts(block)
        parallel = next((lv.loop for lv in levels if lv.loop and lv.loop.kind is LoopKind.PARALLEL), None)
        share, threads = (self._share(block, parallel), self.threads) if parallel else (levels[0].cover, 1)
        weights = crossing = 0.0
        for access in (*facts.reads, facts.write):
            touched = access.elements(share) * access.buffer.dtype.bytes * threads
            producer = self.producers.get(access.buffer)
            if access.buffer.constant:
                weights += touched
            elif threads > 1 and (producer is None or producer.site is None):
                crossing += touched * max(0, 1 - 1 / (threads * access.leading_share(share)))
        return weights, crossing / facts.copies

    def cost(self, block: Block) -> BlockCost:
        facts, levels = self.facts(block), self.levels(block)
        in_tile = block.loops[block.tile_start(self.sites) :]
        outer = [level for level in levels if level.loop not in in_tile]
        lanes = facts.lanes
        cover = outer[-1].cover
        vector = rows_axis = unrolled_axis = None
        width = rows = unroll = 1.0
        for loop in in_tile:
            if loop.kind is LoopKind.VECTORIZED:
                vector = loop.steps[-1][0]
                width = min(loop.factor or math.inf, cover[vector])
            elif loop.kind is LoopKind.UNROLLED:
                axis = loop.steps[-1][0]
                copies = min(loop.factor or math.inf, cover[axis])
                unroll, rows = (unroll * copies, rows) if loop.reduces else (unroll, rows * copies)
                rows_axis, unrolled_axis = (rows_axis, axis) if loop.reduces else (axis, unrolled_axis)
        across = vector is not None and vector >= facts.spatial
        steps = math.prod(cover[facts.spatial :]) / (block.intrinsic.group if block.intrinsic else 1)
        steps = math.ceil(steps / width) if across else steps
        loads = [self._load_cost(block, access, vector, rows_axis) for access in facts.reads]
        store = self._load_cost(block, facts.write, vector, None)[1] or 1
        operations = facts.operations * (5 if block.intrinsic and len(block.intrinsic.code) > 4 else 1)
        target = self.schedule.target
        if target.is_hexagon:
            operations *= hexagon.operation_price(block, facts, target)
        # Where a window slides along the rows, its unrolled steps share loads, which then stay in registers.
        sliding = unroll > 1 and any(
            len(terms) > 1 and {rows_axis, unrolled_axis} <= dict(terms).keys()
            for access in facts.reads
            for terms in access.dims
        )

        def tile_cycles(rows: float, vectors: float) -> float:
            results = rows * vectors
            fetching = (
                sum([(rows if by_row else 1) * (vectors * price or 1) for by_row, price in loads]) / _PORTS
            )
            step = max(operations * results / _PORTS, fetching, _LATENCY * facts.reduces) + 0.15 * fetching
            live = results + (rows + vectors if sliding else min(rows, vectors) + 1)
            step += max(0, live - facts.registers) * facts.reduces
            ending = rows * _ACROSS_LANES if across else results * store
            return steps * (step + 0.4 / unroll) + ending + (_TILE_ENTRY if facts.reduces else 1)

        row_mix = _mix(levels, rows_axis, rows)
        width_mix = [(1.0, width)] if across else _mix(levels, vector, width)
        tile = sum([a * b * tile_cycles(r, math.ceil(w / lanes)) for a, r in row_mix for b, w in width_mix])
        tiles = outer[-1].runs * math.prod(cover[: facts.spatial]) / rows / (1 if across else width)
        tasks, speedup, overhead = self._sharing(outer)

        accesses = [*facts.reads, facts.write]
        sizes = [[a.elements(level.cover) * a.buffer.dtype.bytes for a in accesses] for level in outer]
        footprints = [sum(row) for row in sizes]
        for number, access in enumerate(facts.reads if facts.is_contraction else ()):
            if access.buffer not in self.producers and not access.buffer.constant:
                for depth, level in enumerate(outer):
                    footprints[depth] += sizes[depth][number] * (access.crowding(level.cover) - 1)
        return BlockCost(
            facts, outer, footprints, rows, math.ceil(width / lanes), unroll, steps, across,
            bool(block.prefetches), tasks, speedup, tile * tiles + overhead,
            self._traffic(accesses, outer, sizes, footprints, target.l1_bytes),
            self._traffic(accesses, outer, sizes, footprints, target.l2_bytes),
            *self._exchange(block, outer),
        )  # fmt: skip

    def _load_cost(
        self, block: Block, access: Access, vector: int | None, rows: int | None
    ) -> tuple[bool, float]:
        """Whether each row of the tile has its own load, and the price of a vector (0 for a broadcast)."""
        by_row = rows is not None and access.strides[rows] != 0
        if vector is None or access.strides[vector] == 0:
            return by_row, 0
        layout = self.schedule.layouts.get(access.buffer)
        stride = _stride(access, layout, vector)
        if stride == 1 or (block.intrinsic and stride == block.intrinsic.group):
            target = self.schedule.target
            return by_row, hexagon.vector_price(access, self.facts(block), target) if target.is_hexagon else 1
        if rows is not None and _stride(access, layout, rows) == 1:
            return by_row, _TRANSPOSED_LOAD
        return by_row, _STRIDED_LOAD if stride in (2, 3) else _GATHER

    def _sharing(self, levels: list[Level]) -> tuple[float, float, float]:
        """The number of tasks, the gain from threads, and the cycles that entering the tasks costs."""
        for above, level in zip(levels, levels[1:], strict=False):  # noqa: RUF007
            if level.loop is not None and level.loop.kind is LoopKind.PARALLEL:
                self.forks[level.loop] = above.runs * _FORK_AND_JOIN
                whole_tasks = level.runs / above.runs
                longest = min(whole_tasks, math.ceil(level.trips / self.threads))
                return level.trips, max(1, whole_tasks / longest), level.trips * _TASK_ENTRY
        return 1, 1, 0

    def _traffic(
        self,
        accesses: list[Access],
        levels: list[Level],
        sizes: list[list[float]],
        totals: list[float],
        capacity: int,
    ) -> float:
        """Bytes that miss a cache: nothing is reused between the iterations of a loop that overflows it."""
        depth = max([n for n, total in enumerate(totals) if total > capacity * _USABLE_CACHE], default=0)
        inside = {level.loop for level in levels[depth + 1 :]}
        parallel = next(
            (n for n, lv in enumerate(levels) if lv.loop and lv.loop.kind is LoopKind.PARALLEL), 0
        )
        moved = 0.0
        for number, access in enumerate(accesses):
            producer = self.producers.get(access.buffer)
            if producer is None or producer.trails or producer.site not in inside:
                size = sizes[depth][number] * levels[depth].runs
                if depth < parallel:  # each thread fetches its own copy of what they share
                    size = max(
                        size, min(size * self.threads, sizes[parallel][number] * levels[parallel].runs)
                    )
                moved += size
        return moved


@functools.lru_cache(maxsize=1024)
def _reach(reader: Profile, buffers: tuple[Buffer, ...]) -> tuple[Dims, tuple[int, ...]]:
    """What moves each dimension of a producer's results, and how far apart the reader's loads lie in it."""
    accesses = [access for access in reader.reads if access.buffer in buffers]
    shifts = [
        [0 if isinstance(index, Expr) else symbolic.terms_of(index).get((), 0) for index in indices]
        for indices in zip(*(access.load.indices for access in accesses), strict=True)
    ]
    return accesses[0].dims, tuple(max(along) - min(along) for along in shifts)


def _needed(dims: Dims, spreads: Sequence[int], extents: Sequence[int], cover: list[float]) -> list[float]:
    sizes = [
        1 + spread + sum([step * (cover[axis] - 1) for axis, step in terms])
        for terms, spread in zip(dims, spreads, strict=True)
    ]
    return [*map(min, sizes, extents), *extents[len(dims) :]]


def _stride(access: Access, layout: Layout | None, axis: int) -> int | None:
    if layout is None:
        return access.strides[axis]
    stride = 1
    for dim, size in (*reversed(layout.blocks), (layout.order[-1], 0)):
        if step := dict(access.dims[dim]).get(axis):
            return stride * step
        stride *= size
    return None


def _mix(levels: list[Level], axis: int | None, size: float) -> list[tuple[float, float]]:
    """The full tile and the tail along an axis, each with how often it runs for one tile's worth."""
    if axis is None:
        return [(1.0, size)]
    span = next(
        (
            level.cover[axis]
            for level in reversed(levels)
            if level.cover[axis] % size and level.cover[axis] > size
        ),
        size,
    )
    whole, rest = divmod(span, size)
    return [(whole * size / span, size), (size / span, rest)] if rest else [(1.0, size)]

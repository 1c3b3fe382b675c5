"""The rules that schedule any kernel, from its structure alone.

Each group of stages is tiled on three levels: tasks for the threads, tiles within a task, and
register tiles within those. Producers are computed for the whole kernel, for a task or for a tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracetune.base.target import Target
from tracetune.ir.loop.expr import Buffer
from tracetune.ir.loop.kernel import Kernel, Stage
from tracetune.schedules.primitives.padding import is_einsum
from tracetune.schedules.records import Block, Loop
from tracetune.schedules.schedule import Schedule
from tracetune.schedules.search.groups import Group, find_groups
from tracetune.schedules.search.profile import Profile, profile
from tracetune.schedules.search.registers import (
    Ask,
    Form,
    RegisterTile,
    apply_tile,
    choose_tile,
    forms,
    nearest,
)

LEVELS = ("kernel", "task", "tile")
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096)
_ALL = 1 << 30
_PARALLEL_WORK = 1 << 16  # operations below which waking a thread costs more than it saves
_TASK_WORK = 1 << 13
_TUNED_SHARE = 0.03


def _keep_default(name: str, options: Sequence[Any], default: Any) -> Any:
    return nearest(options, default)


@dataclass(slots=True)
class _Member:
    """A block with what was decided for it."""

    block: Block
    tile: RegisterTile | None
    level: int = 2
    prefetched: Sequence[Buffer] = ()
    padding: Sequence[int] = ()


class Rules:
    """`apply` asks for the same decisions whatever the answers, so they form a fixed space."""

    def __init__(self, kernel: Kernel, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        start = Schedule(kernel, target)
        self._split_long_reductions(start)
        self.profiles = [self._profile(b.stage) if isinstance(b.stage, Stage) else None for b in start.blocks]
        self.groups = find_groups(start, self.profiles)
        self.work = sum(facts.work for facts in self.profiles if facts)
        self.heaviest = max(self.groups, key=self._work_of, default=None)

    def apply(self, sch: Schedule, ask: Ask) -> None:
        self._split_long_reductions(sch)
        blocks = [sch.get_block(position) for position in range(len(sch.blocks))]
        for group in self.groups:
            self._schedule_group(sch, group, blocks, ask)

    def _profile(self, stage: Any) -> Profile:
        return profile(stage, self.target.lanes(stage.outputs[0].dtype))

    def _work_of(self, group: Group) -> float:
        return sum(facts.work for position in group.shared if (facts := self.profiles[position]))

    def _split_long_reductions(self, sch: Schedule) -> None:
        """A reduction with too few results to share among the threads shares its terms instead."""
        for block in list(sch.blocks):
            if not isinstance(block.stage, Stage) or not block.stage.reduce_axes:
                continue
            facts = self._profile(block.stage)
            if math.prod(facts.extents[: facts.spatial]) < self.threads and facts.work >= 8 * _PARALLEL_WORK:
                axis = max(range(facts.spatial, len(facts.extents)), key=facts.extents.__getitem__)
                loop = sch.get_loops(sch.get_block(sch.blocks.index(block)))[axis]
                sch.rfactor(sch.split(loop, (None, -(-facts.extents[axis] // (4 * self.threads))))[0])

    def _schedule_group(self, sch: Schedule, group: Group, blocks: list[Block], ask: Ask) -> None:
        def asker(position: int) -> Ask:
            """The heaviest stage's decisions have plain names, which lets similar kernels share them."""
            prefix = "" if group is self.heaviest and position == group.main else f"stage{position}."
            return lambda name, options, default: ask(prefix + name, options, default)

        members: dict[int, _Member] = {}
        for position in group.shared:
            stage, facts = blocks[position].stage, self.profiles[position]
            assert isinstance(stage, Stage) and facts is not None
            tuned = facts.work >= self.work * _TUNED_SHARE
            members[position] = _Member(
                blocks[position], choose_tile(stage, self.target, asker(position) if tuned else _keep_default)
            )
        root, main = members[group.root], members[group.main]
        others = [member for member in members.values() if member is not root]
        inlined = []
        for position, member in members.items():
            facts = self.profiles[position]
            assert facts is not None
            if not group.follows_tiles(position):
                choice = asker(position)("level", LEVELS + ("inline",) * (not facts.reduces), "kernel")
                member.level = LEVELS.index(choice) if choice in LEVELS else 0
                inlined += [member] * (choice == "inline")
            if member.tile is not None and facts.reduces:
                others += self._prepare_operands(sch, member, facts, asker(position))
                if copy := self._prepare_result(sch, member, facts):
                    others.append(root)
                    root = copy
        for member in inlined:
            sch.compute_inline(member.block)
            others.remove(member)

        tiling = _Tiling(self, sch, group, root, main, asker(group.main))
        levels = {root.block: 2}
        for member in sorted(others, key=lambda member: -sch.blocks.index(member.block)):
            level = levels[member.block] = min(
                member.level, *(levels[c] for c in sch.consumers(member.block))
            )
            if (site := tiling.sites[level]) is not None:
                sch.compute_at(member.block, site)
        for member in (root, *others):
            self._schedule_inside(sch, member, tiling, tiling.inner if member is root else None)

    def _prepare_operands(self, sch: Schedule, member: _Member, facts: Profile, ask: Ask) -> list[_Member]:
        """Packs, pads and prefetches. Returns the blocks that this adds."""
        block, stage, tile = member.block, member.block.stage, member.tile
        assert isinstance(stage, Stage) and tile is not None
        form, every_form = tile.form, forms(stage, self.target)
        lanes = self.target.lanes(stage.outputs[0].dtype)
        packing = "none"
        if any(other.packable for other in every_form):
            packing = ask("pack", ("none", *LEVELS), "task" if every_form[0].strided else "none")
        amounts = self._padding(facts, form, lanes)
        may_pad = is_einsum(stage) and any(any(self._padding(facts, other, lanes)) for other in every_form)
        if not (may_pad and ask("pad", (False, True), bool(form.group_axis and amounts[form.group_axis]))):
            amounts = [0] * len(amounts)
        weights = [access.buffer for access in facts.reads if access.buffer.constant]
        if facts.is_contraction and weights and ask("prefetch", (False, True), True):
            member.prefetched = weights

        copies = []
        for access in facts.reads:
            packs = access in form.packable and (packing != "none" or access in form.strided)
            if packs or any(axis is not None and amounts[axis] for axis in access.bare):
                copy = sch.cache_read(block, block.stage.reads.index(access.buffer))
                level = LEVELS.index(packing) if packs and packing != "none" else 1
                copies.append((copy, level, access.bare.index(form.vector) if packs else None))
        if any(amounts):
            member.padding = amounts
        added = []
        for copy, level, dim in copies:
            if dim is not None:
                rest = [other for other in range(copy.stage.outputs[0].rank) if other != dim]
                sch.transform_layout(copy, (*rest[:-1], dim, *rest[-1:]), ((dim, tile.width),))
            added.append(_Member(copy, self._copy_tile(copy, dim, tile.width), level))
        return added

    def _padding(self, facts: Profile, form: Form, lanes: int) -> list[int]:
        """What each axis lacks to fill the intrinsic."""
        sizes = {form.vector: lanes, form.group_axis: form.intrinsic.group} if form.intrinsic else {}
        return [-extent % sizes.get(axis, 1) for axis, extent in enumerate(facts.extents)]

    def _copy_tile(self, copy: Block, packed: int | None, width: int) -> RegisterTile | None:
        assert isinstance(copy.stage, Stage)
        if packed is None:
            return choose_tile(copy.stage, self.target, _keep_default)
        last = len(copy.stage.axes) - 1
        return RegisterTile(Form(packed, ()), width, *(() if packed == last else (last, 4)))

    def _prepare_result(self, sch: Schedule, member: _Member, facts: Profile) -> _Member | None:
        """Stores the results with the vector axis innermost. Returns the copy that an output then needs."""
        assert member.tile is not None
        block, vector = member.block, member.tile.form.vector
        transposed = vector < facts.spatial and facts.write.strides[vector] != 1
        amounts, copy = member.padding, None
        if (transposed or any(amounts[: facts.spatial])) and sch.writes_output(block):
            copy = sch.cache_write(block)
        if amounts:
            sch.pad_einsum(block, amounts)
        if transposed:
            sch.transform_layout(block, (*(axis for axis in range(facts.spatial) if axis != vector), vector))
        if copy is None:
            return None
        assert isinstance(copy.stage, Stage)
        return _Member(copy, choose_tile(copy.stage, self.target, _keep_default))

    def _schedule_inside(
        self, sch: Schedule, member: _Member, tiling: _Tiling, loops: Sequence[Loop | None] | None
    ) -> None:
        block, tile = member.block, member.tile
        if tile is None:
            return
        facts = self._profile(block.stage)
        if not facts.reduces and tile.rows_axis is None:
            # Reading a result that was stored transposed goes best four rows at a time.
            for access in facts.reads:
                layout = sch.layouts.get(access.buffer)
                axis = access.bare[layout.order[-1]] if layout and not layout.blocks else None
                if axis is not None and axis != tile.form.vector:
                    tile.rows_axis, tile.rows = axis, 4
        outside = apply_tile(sch, block, sch.get_loops(block) if loops is None else loops, tile)
        if (
            loops is None
            and block.site is None
            and outside
            and tiling.parallel
            and facts.work >= _PARALLEL_WORK
        ):
            shared = (
                outside[:-1]
                if math.prod(int(str(loop.extent())) for loop in outside[:-1]) >= 4 * self.threads
                else outside
            )
            sch.parallel(sch.fuse(*shared) if len(shared) > 1 else shared[0])
        for buffer in member.prefetched:
            if buffer in block.stage.reads and (loop := tiling.advancing(block, buffer)):
                sch.prefetch(block, block.stage.reads.index(buffer), loop)


class _Tiling:
    """The task and tile loops of a group's root. `sites` has the loop for each of `LEVELS`."""

    def __init__(
        self, rules: Rules, sch: Schedule, group: Group, root: _Member, main: _Member, ask: Ask
    ) -> None:
        facts, main_facts = rules.profiles[group.root], rules.profiles[group.main]
        assert facts is not None and main_facts is not None
        work = rules._work_of(group)
        self.parallel = rules.threads > 1 and ask("parallel", (False, True), work >= _PARALLEL_WORK)
        self._main, self._main_facts, self._shared = main, main_facts, group.shared[group.main]
        self.inner: list[Loop | None] = list(sch.get_loops(root.block))
        axes = list(group.tile_axes)
        vector = next(
            (axis for axis in axes if main.tile and self._shared[axis] == main.tile.form.vector), None
        )
        if (
            main_facts.is_contraction
            and len(axes) > 1
            and ask("vector_outside", (False, True), True)
            and vector
        ):
            # Axes that both operands move with, such as a batch, stay outside.
            batch = [
                a
                for a in axes
                if a != vector and all(r.strides[self._shared[a]] != 0 for r in main_facts.reads)
            ]
            axes = [*batch, vector, *(axis for axis in axes if axis != vector and axis not in batch)]

        tasks: list[Loop] = []
        self._tiles: list[tuple[int, Loop]] = []
        task_count, tile_work = 1, work
        units = {axis: main.tile.unit(self._shared[axis]) if main.tile else 1 for axis in axes}
        for axis in axes:
            tile_work *= min(1, units[axis] / facts.extents[axis])
        for axis in axes:
            loop, extent, unit = self.inner[axis], facts.extents[axis], units[axis]
            assert loop is not None
            size, span = unit, 1
            if extent > 1:
                counts = tuple(count for count in _COUNTS if count < extent)
                small = axis == axes[-1] and tile_work < _TASK_WORK and not main_facts.is_contraction
                own_vector = root.tile is not None and axis == root.tile.form.vector and axis != vector
                usual = _ALL if own_vector else _TASK_WORK / tile_work if small else 1
                size *= min(ask(f"tile{axis}", (*counts, _ALL), usual), -(-extent // unit))
                tiles = -(-extent // size)
                inmost = axis == axes[-1] and main_facts.is_contraction
                wanted = (
                    rules.threads // math.gcd(task_count, rules.threads)
                    if task_count < 8 * rules.threads
                    else 1
                )
                span = -(-tiles // ask(f"tasks{axis}", (*counts, _ALL), wanted if inmost else _ALL))
                task_count *= -(-tiles // span)
            factors = [factor for factor in (span, size) if factor > 1]
            pieces = sch.split(loop, (None, *factors)) if factors else [loop]
            tasks.append(pieces[0])
            self._tiles += [(axis, pieces[1])] if span > 1 else []
            self.inner[axis] = pieces[-1] if size > 1 else None

        order = [*tasks, *(loop for _, loop in self._tiles), *filter(None, self.inner)]
        if order != root.block.loops:
            sch.reorder(*order)
        task = sch.fuse(*tasks) if len(tasks) > 1 else tasks[0] if tasks else None
        if task is not None and self.parallel:
            sch.parallel(task)
        self.sites = [None, task, self._tiles[-1][1] if self._tiles else task]

    def advancing(self, block: Block, buffer: Buffer) -> Loop | None:
        """The innermost of these loops that moves on to another part of the main block's operand."""
        if block is not self._main.block or (block.site is None and self.sites[1] not in block.loops):
            return None
        access = next(access for access in self._main_facts.reads if access.buffer is buffer)
        moving = [loop for axis, loop in self._tiles if access.strides[self._shared[axis]] != 0]
        return moving[-1] if moving and block.site in (None, self.sites[2]) else self.sites[1]

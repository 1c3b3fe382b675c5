"""Which stages of a kernel can be computed together, tile by tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracetune.ir.loop.kernel import Stage
from tracetune.schedules.search.profile import Profile
from tracetune.schedules.state import ScheduleState

_HEAVY_SHARE = 1 / 8


@dataclass
class Group:
    """A root stage and the stages that only it needs, all by their position in the kernel.

    `shared[stage]` maps each axis of the root to the axis of that stage which moves with it.
    Tiling `tile_axes` repeats no work in the heavy stages, the heaviest of which is `main`.
    """

    root: int
    shared: dict[int, dict[int, int]]
    tile_axes: list[int] = field(default_factory=list)
    main: int = 0

    def follows_tiles(self, stage: int) -> bool:
        return all(axis in self.shared[stage] for axis in self.tile_axes)


def find_groups(schedule: ScheduleState, profiles: Sequence[Profile | None]) -> list[Group]:
    groups: dict[int, Group] = {}
    for position, block in reversed(list(enumerate(schedule.blocks))):
        if (own := profiles[position]) is None:
            continue
        consumers = [schedule.blocks.index(consumer) for consumer in schedule.consumers(block)]
        homes = [groups.get(consumer) for consumer in consumers]
        home = homes[0] if homes else None
        if home is None or schedule.writes_output(block) or any(other is not home for other in homes):
            groups[position] = Group(position, {position: {axis: axis for axis in range(own.spatial)}})
            continue
        assert isinstance(block.stage, Stage)
        mappings = [
            {
                root: access.bare.index(axis)
                for root, axis in home.shared[consumer].items()
                if axis in access.bare
            }
            for consumer in consumers
            for access in _profile(profiles, consumer).reads
            if access.buffer in block.stage.outputs
        ]
        home.shared[position] = {a: b for a, b in mappings[0].items() if all(m.get(a) == b for m in mappings)}
        groups[position] = home
    roots = [group for position, group in groups.items() if group.root == position]
    for group in roots:
        _choose_tile_axes(group, profiles)
    return roots


def _choose_tile_axes(group: Group, profiles: Sequence[Profile | None]) -> None:
    stages = {position: _profile(profiles, position) for position in group.shared}
    reductions = [position for position, stage in stages.items() if stage.reduces]
    reductions.sort(key=lambda position: (not stages[position].is_contraction, -stages[position].work))
    group.main = reductions[0] if reductions else group.root
    group.tile_axes = sorted(group.shared[group.main])
    for position in reductions[1:]:
        kept = [axis for axis in group.tile_axes if axis in group.shared[position]]
        if kept and stages[position].work >= stages[group.main].work * _HEAVY_SHARE:
            group.tile_axes = kept
    if not group.tile_axes:
        group.main, group.tile_axes = group.root, sorted(group.shared[group.root])


def _profile(profiles: Sequence[Profile | None], position: int) -> Profile:
    found = profiles[position]
    assert found is not None
    return found
